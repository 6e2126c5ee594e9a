"""An affine layer for scores that do not belong to nodes, as a `CascadeHead`'s do."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.checks import check_width
from hierloss._core.head import center_rows_
from hierloss._core.hierarchy import Hierarchy, tables_of


class Affine(nn.Module):
    """Maps centred features to float32 scores. It starts at zero."""

    center: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.register_buffer("center", torch.zeros(in_features))

    def reset_parameters(self) -> None:
        for tensor in (self.weight, self.bias, self.center):
            nn.init.zeros_(tensor)

    def forward(self, features: Tensor) -> Tensor:
        check_width(features, len(self.center), "in_features")
        return F.linear(features - self.center, self.weight, self.bias).float()

    @torch.no_grad()
    def randomize(self, start: int, length: float) -> None:
        """Give each score a random vector of this length in the features from `start` on."""
        self.weight[:, start:] = length * F.normalize(torch.randn(self.weight[:, start:].shape)).to(
            self.weight
        )

    def center_on(self, features: Tensor, target: Tensor, tree: Hierarchy) -> tuple[Tensor, Tensor, Tensor]:
        """Centre on these rows; give their sum and count per label, and their root-mean-square length."""
        tables = tables_of(tree, self.center.device)
        rows, labels, length = center_rows_(self.center, features, target, tree)
        truth, size = torch.searchsorted(tables.labels, labels), len(tables.labels)
        sums = rows.new_zeros(size, rows.shape[1]).index_add_(0, truth, rows)
        return sums, truth.bincount(minlength=size), length
