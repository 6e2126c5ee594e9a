"""Quick passes over wide tensors on the CPU. Accelerators and compilers get the plain operation."""

import numpy as np
import torch
from torch import Tensor

_BLOCK = 2**19  # elements: a few such tensors fit in the cache, and each gives several threads work
_HUGE = 2**25  # bytes from which malloc always maps fresh pages
_RUN = 128  # columns over which `amax` reaches its full speed
_FEW = 2**15  # elements, below which the number of operations costs more than their arithmetic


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
