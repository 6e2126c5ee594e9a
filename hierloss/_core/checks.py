"""Checks of tensor arguments. None of them waits for an accelerator."""

import torch
from torch import Tensor

from hierloss._core.wide import is_eager_cpu, is_transformed

_USE_ENCODE = "give class indices on a tree from from_classes, or else tree.encode(labels)"
_LONGEST_ASSERTION = 249  # bytes, and ours are ASCII. MPS refuses more whatever the condition, and CUDA 255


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
