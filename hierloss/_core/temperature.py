"""Temperature scaling."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy


@torch.no_grad()
def fit_logit_scale(
    tree: Hierarchy, label_logits: Callable[[Tensor], Tensor], batches: Sequence[tuple[Tensor, Tensor]]
) -> float:
    """The factor on `label_logits(features)` with the least cross-entropy on `(features, target)` batches.

    Newton's method, within a shrinking bracket. Logits are made anew at each step, so only one batch of
    them is ever held. The targets are smoothed by one row's worth, which keeps the factor finite where
    every row is right.
    """
    rows = sum(int((target >= 0).sum()) for _, target in batches)
    if not rows:
        raise ValueError("there are no rows to fit a temperature on")
    scale, low, high = 1.0, 0.0, math.inf
    for _ in range(30):
        slope = curvature = 0.0
        for features, target in batches:
            logits = label_logits(features[target >= 0]).float()
            index = torch.searchsorted(tree._tables_on(target.device).labels, target[target >= 0].long())
            wanted = torch.lerp(logits.gather(1, index[:, None])[:, 0], logits.mean(1), 1 / (rows + 2))
            p = (logits * scale).softmax(1)
            expected = (p * logits).sum(1)
            slope += float((expected - wanted).sum())
            curvature += float((p * (logits - expected[:, None]).square()).sum())
        if not abs(slope) > 1e-3 * scale * curvature:
            break
        low, high = (low, scale) if slope > 0 else (scale, high)
        scale = min(max(scale - slope / max(curvature, 1e-30), scale / 4), scale * 4)
        if not low < scale < high:
            scale = math.sqrt(low * high)
    return scale
