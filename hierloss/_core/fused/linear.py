"""`F.linear`, a block of columns at a time."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from hierloss._core.checks import check_width
from hierloss._core.hierarchy import Hierarchy

# Scores in a block: few enough for a CPU's cache, and enough to keep an accelerator busy.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**20, 2**26


class Linear(NamedTuple):
    """The operands of `F.linear`. Scores are computed in the type of `features`."""

    features: Tensor  # [rows, d]
    weight: Tensor  # [c, d]
    bias: Tensor  # [c]

    @classmethod
    def checked(cls, features: Tensor, weight: Tensor, bias: Tensor | None, tree: Hierarchy) -> Self:
        """Refuse what `F.linear` would, flatten the rows, and cast them as autocast would."""
        if weight.ndim != 2 or len(weight) != tree.num_scores:
            raise ValueError(
                f"weight needs the shape [{tree.num_scores}, in_features], a row for each of "
                f"tree.num_scores, got {list(weight.shape)}"
            )
        check_width(features, weight.shape[1], "the width of weight")
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"bias needs the shape [{len(weight)}], or to be None, got {list(bias.shape)}")
        kinds = [(_product_type(tensor), tensor.device) for tensor in (features, weight, bias)]
        if len(set(kinds)) > 1:
            found = ", ".join(f"{dtype} on {device}" for dtype, device in kinds)
            raise ValueError(f"features, weight and bias need one type and one device, got {found}")
        return cls(features.reshape(-1, weight.shape[1]).to(_product_type(features)), weight, bias)

    @property
    def block_width(self) -> int:
        """How many columns to take at once."""
        return max(
            (_CPU_BLOCK if self.features.is_cpu else _ACCELERATOR_BLOCK) // max(self.features.shape), 1
        )

    def spans(self, start: int, end: int) -> list[slice]:
        """The columns `start` to `end` in blocks."""
        return [slice(at, min(at + self.block_width, end)) for at in range(start, end, self.block_width)]

    def select(self, columns: Tensor | slice) -> "Linear":
        """The same features with only these columns, all in the type of the product."""
        dtype = self.features.dtype
        return Linear(self.features, self.weight[columns].to(dtype), self.bias[columns].to(dtype))

    def by_column(self) -> Tensor:
        """The scores transposed, `[c, rows]`, so that a column is contiguous."""
        return torch.addmm(self.bias[:, None], self.weight, self.features.T)


def _product_type(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype
