"""Copies between the CPU and an accelerator, with as few waits for the accelerator as can be."""

from collections.abc import Sequence

import torch
from torch import Tensor


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, without a wait where that is safe.

    CUDA stages a CPU tensor before the call returns. MPS reads it later, when it may have been freed.
    """
    return values.to(device, non_blocking=values.is_cpu and device.type != "mps")


def to_cpu(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors of one device, on the CPU. They travel as one run of bytes, since every copy is a wait."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    runs = [tensor.new_empty(tensor.numel()).copy_(tensor.flatten()).view(torch.uint8) for tensor in tensors]
    copies = torch.cat(runs).cpu().split([len(run) for run in runs])
    return [copy.clone().view(x.dtype).view(x.shape) for copy, x in zip(copies, tensors, strict=True)]
