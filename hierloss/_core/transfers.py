"""Copies between the CPU and an accelerator, with as few waits for the accelerator as can be."""

from collections.abc import Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")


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
