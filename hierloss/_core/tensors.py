"""Handling tensors without waiting for an accelerator: checks of arguments, copies and passes.

On the CPU some passes over wide tensors take a quicker way. Accelerators and compilers get the plain one.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**19  # elements: a few such tensors fit in the cache, and each gives several threads work
_HUGE = 2**25  # bytes from which malloc always maps fresh pages
_RUN = 128  # columns over which `amax` reaches its full speed
_FEW = 2**15  # elements, below which the number of operations costs more than their arithmetic
_USE_ENCODE = "give class indices on a tree from from_classes, or else tree.encode(labels)"
_LONGEST_ASSERTION = 249  # bytes, and ours are ASCII. MPS refuses more whatever the condition, and CUDA 255
CPU = torch.device("cpu")
RowTuple = TypeVar("RowTuple", bound=tuple[Any, ...])
Blocks = Sequence[tuple[slice, slice]]  # rows and columns of some features, outside which they are always 0
ONE_BLOCK: Blocks = ((slice(None), slice(None)),)


def is_eager_cpu(values: Tensor) -> bool:
    """Whether operations on `values` run one by one on the CPU."""
    return values.is_cpu and not torch.compiler.is_compiling() and not is_transformed()


def is_transformed() -> bool:
    """Whether this runs within `torch.func`'s `grad`, `vmap` or the like, which need plain operations."""
    return torch._C._are_functorch_transforms_active()  # noqa: SLF001  (it has no public name)


def empty_rows(like: Tensor, rows: int) -> Tensor:
    """A tensor as wide as `like`. A large one comes from NumPy, whose huge pages Linux fills much sooner."""
    row_bytes = like.shape[1] * like.itemsize
    if like.is_cpu and rows * row_bytes >= _HUGE:
        return torch.from_numpy(np.empty((rows, row_bytes), np.uint8)).view(like.dtype)
    return like.new_empty(rows, like.shape[1])


def row_blocks(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """The same rows of each tensor, a block at a time; the first tensor is the widest, `[rows, columns]`.

    Fresh memory costs more than the arithmetic done in it. A block's temporaries are reused by the next.
    """
    if not is_eager_cpu(tensors[0]):
        return [tensors]
    rows = max(_BLOCK // tensors[0].shape[1], 1)
    return list(zip(*(tensor.split(rows) for tensor in tensors), strict=True))


def row_max(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values.max(-1)`, without gradients.

    Only `amax` is vectorised. So that finds the best run of columns, and `max` searches this run alone.
    """
    values, width = values.detach(), values.shape[-1]
    if not is_eager_cpu(values) or width < 4 * _RUN or values.numel() < _FEW:
        best, index = values.max(-1)
        return best, index
    runs = [values.unfold(-1, _RUN, _RUN).amax(-1), values[..., -_RUN:].amax(-1, keepdim=True)]
    start = (torch.cat(runs, -1).argmax(-1) * _RUN).clamp_max(width - _RUN)
    best, index = values.gather(-1, start[..., None] + torch.arange(_RUN, device="cpu")).max(-1)
    return best, index + start


def require(ok: Tensor, values: Tensor, problem: str) -> None:
    """Refuse `values` unless all are `ok`. Only the CPU can quote the culprit without a wait."""
    if is_eager_cpu(ok):
        if not ok.all():
            raise ValueError(f"{values[~ok][0].item()} {problem}")
    else:
        refuse_unless(ok, f"a value {problem}")


def refuse_unless(ok: Tensor, message: str) -> None:
    """Raise a `ValueError` unless all of `ok` is true; on an accelerator, have the device assert it."""
    if not torch.compiler.is_compiling() and is_transformed():
        ok = torch.func.debug_unwrap(ok)  # that of all the calls that `vmap` stands for
    if ok.device.type != "cpu" or torch.compiler.is_compiling():
        message = message.replace('"', "'")  # Inductor pastes it into C++ as it is
        torch._assert_async(ok.all(), message[:_LONGEST_ASSERTION])  # noqa: SLF001  (it has no public name)
    elif not ok.all():
        raise ValueError(message)


def as_long(ids: Tensor, name: str) -> Tensor:
    """Integer `ids` as int64."""
    if not isinstance(ids, Tensor):
        how = "convert it with torch.as_tensor" if hasattr(ids, "__array__") else _USE_ENCODE
        raise TypeError(f"{name} must be a tensor, not a {type(ids).__name__}: {how}")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {ids.dtype}: {_USE_ENCODE}")
    return ids.long()


def checked_nodes(ids: Tensor, num_nodes: int, name: str = "node ids") -> Tensor:
    """`ids` as int64, refused unless each is a node."""
    ids = as_long(ids, name)
    require((ids >= 0) & (ids < num_nodes), ids, f"is not a node id: they run from 0 to {num_nodes - 1}")
    return ids


def as_tensor(values: object) -> Tensor:
    """`values`, refused unless they are a tensor."""
    if not isinstance(values, Tensor):
        raise TypeError(f"expected a tensor, not a {type(values).__name__}: convert it with torch.as_tensor")
    return values


def check_width(scores: Tensor, width: int, what: str) -> None:
    """Refuse scores whose last dimension is not `width`, which `what` names."""
    if not as_tensor(scores).is_floating_point():
        raise TypeError(f"expected a floating-point tensor, got {scores.dtype}")
    if scores.ndim == 0 or scores.shape[-1] != width:
        raise ValueError(f"expected shape [..., {width}] ({what}), got {list(scores.shape)}")


def check_rows(scores: Tensor, target: Tensor) -> None:
    """Refuse a target that has not one entry for each row of `scores`."""
    if as_tensor(scores).shape[:-1] != as_tensor(target).shape:
        raise ValueError(
            f"a tensor of shape {list(scores.shape)} needs a target of shape {list(scores.shape[:-1])}, "
            f"got {list(target.shape)}"
        )


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """The type in which to add up values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, without a wait where that is safe.

    CUDA stages a CPU tensor before the call returns, unless it is pinned: that must not be changed
    afterwards. MPS reads any tensor later, when it may have been freed.
    """
    return values.to(device, non_blocking=values.is_cpu and device.type != "mps")


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the CPU. Those of an accelerator travel as one run of bytes: each copy is a wait."""
    away = [tensor for tensor in tensors if not tensor.is_cpu]
    if not away:
        return list(tensors)
    runs = [tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8) for tensor in away]
    copies = iter(torch.cat(runs).cpu().split([len(run) for run in runs]))
    return [x if x.is_cpu else next(copies).clone().view(x.dtype).view(x.shape) for x in tensors]


def concatenated(parts: Sequence[RowTuple]) -> RowTuple:
    """The rows of all parts, on the CPU."""
    return type(parts[0])(*to_cpu([torch.cat(column) for column in zip(*parts, strict=True)]))


def taken(columns: RowTuple, rows: Any) -> RowTuple:
    """Some of the rows, by a mask, a slice or their numbers."""
    return type(columns)(*(column[rows] for column in columns))
