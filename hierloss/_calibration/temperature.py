"""Temperature scaling."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of

_MOST_LOGITS = 2**25  # that are held at once; one number is fitted as well on a part of the rows


@torch.no_grad()
def fit_logit_scale(
    tree: Hierarchy, label_logits: Callable[[Tensor], Tensor], batches: Sequence[tuple[Tensor, ...]]
) -> float:
    """The factor on `label_logits(features)` with the least cross-entropy on `(features, target)` batches.

    The targets are smoothed by one row's worth, which keeps the factor finite where every row is right.
    """
    from scipy.optimize import minimize_scalar  # here, so that training with a method loads torch alone

    counted = [(features[target >= 0], target[target >= 0]) for features, target in batches]
    if not (rows := sum(len(target) for _, target in counted)):
        raise ValueError("there are no rows to fit a temperature on")
    step = math.ceil(rows * len(tree.labels) / _MOST_LOGITS)
    logits = torch.cat([label_logits(features[::step]).float() for features, _ in counted])
    target = torch.cat([target[::step] for _, target in counted]).long()
    classes = torch.searchsorted(tables_of(tree, target.device).labels, target)
    if not (spread := float(logits.std(1, correction=0).mean())) > 0:
        return 1.0

    def loss(log_scale: float) -> float:
        scaled = logits * (math.exp(log_scale) / spread)
        return float(F.cross_entropy(scaled, classes, label_smoothing=1 / (len(classes) + 2)))

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), options={"xatol": 1e-3}).x) / spread
