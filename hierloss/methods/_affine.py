"""An affine layer for scores that do not belong to nodes, as a `CascadeHead`'s do."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.checks import check_width
from hierloss._core.hierarchy import Hierarchy
from hierloss.methods._targets import checked_target


class Affine(nn.Module):
    """Maps centred features to float32 scores. It starts at zero."""

    center: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))
        self.register_buffer("center", torch.zeros(in_features))

    def forward(self, features: Tensor) -> Tensor:
        check_width(features, len(self.center), "in_features")
        return F.linear(features - self.center, self.weight, self.bias).float()

    def center_on(self, features: Tensor, target: Tensor, tree: Hierarchy) -> tuple[Tensor, Tensor, Tensor]:
        """Centre on these rows; give their sum and count per label, and their root-mean-square length."""
        check_width(features, len(self.center), "in_features")
        device = self.center.device
        tables = tree._tables_on(device)
        labels, counted = checked_target(features, target.to(device), tables)
        rows = features.to(device)[counted].float()
        if not len(rows) or not rows.isfinite().all():
            raise ValueError("initialize needs at least one row, and features that are all finite")
        rows -= self.center.copy_(rows.mean(0))
        truth, size = torch.searchsorted(tables.labels, labels[counted]), len(tables.labels)
        sums = rows.new_zeros(size, rows.shape[1]).index_add_(0, truth, rows)
        return sums, truth.bincount(minlength=size), rows.square().sum(1).mean().sqrt().clamp_min(1e-12)
