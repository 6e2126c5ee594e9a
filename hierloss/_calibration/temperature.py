"""Temperature scaling, of one model's logits or of several models' together."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_LOGITS = 2**25  # that are held at once; one number is fitted as well on a part of the rows


@torch.no_grad()
def fit_logit_scale(
    classes: Tensor, logits_of: Callable[[Tensor], Tensor], batches: Sequence[tuple[Tensor, ...]]
) -> float:
    """The factor on `logits_of(inputs)` with the least cross-entropy on `(inputs, target)` batches.

    `classes` is the node of each logit; a row whose target is none of them does not count. The targets are
    smoothed by one row's worth, which keeps the factor finite where every row is right.
    """
    from scipy.optimize import minimize_scalar  # here, so that training with a method loads torch alone

    known = (torch.isin(target.cpu(), classes) for _, target in batches)
    counted = [(inputs[mask], target[mask]) for (inputs, target), mask in zip(batches, known, strict=True)]
    if not (rows := sum(len(target) for _, target in counted)):
        raise ValueError("there are no rows to fit a temperature on: no target is one of the classes")
    step = math.ceil(rows * len(classes) / _MOST_LOGITS)
    logits = torch.cat([logits_of(inputs[::step]).float() for inputs, _ in counted])
    nodes, order = classes.sort()
    target = torch.cat([target[::step] for _, target in counted]).long().cpu()
    columns = order[torch.searchsorted(nodes, target)].to(logits.device)
    if not (spread := float(logits.std(1, correction=0).mean())) > 0:
        return 1.0

    def loss(log_scale: float) -> float:
        scaled = logits * (math.exp(log_scale) / spread)
        return float(F.cross_entropy(scaled, columns, label_smoothing=1 / (len(columns) + 2)))

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), options={"xatol": 1e-3}).x) / spread


def fit_logit_weights(labels: Tensor, logits: Tensor, target: Tensor) -> Tensor:
    """A weight for each model, so that the sum of logits `[models, rows, labels]` has least cross-entropy.

    It runs on the CPU. Where the rows are few, the weights are drawn toward each other.
    """
    from scipy.optimize import minimize

    known = torch.isin(target, labels)
    logits, columns = logits[:, known], torch.searchsorted(labels, target[known].long())
    if not (spread := float(logits.std(2, correction=0).mean())) > 0:
        return torch.ones(len(logits))
    logits, rows = (logits - logits.mean(2, keepdim=True)) / spread, len(columns)
    truths = logits[:, torch.arange(rows), columns].sum(1) * (1 - 1 / (rows + 2))  # smoothed, as above

    def loss_and_slope(values: Any) -> tuple[float, Any]:
        logs = torch.from_numpy(values).float()
        factors, apart = logs.exp(), logs - logs.mean()
        pooled = torch.tensordot(factors, logits, 1)
        loss = pooled.logsumexp(1).sum() - factors @ truths + apart.square().sum()
        slope = factors * (torch.tensordot(logits, pooled.softmax(1)) - truths) + 2 * apart
        return float(loss) / rows, slope.double().numpy() / rows

    start, bounds = [0.0] * len(logits), [(-7, 7)] * len(logits)
    found = minimize(loss_and_slope, start, jac=True, bounds=bounds, tol=1e-4)
    return torch.from_numpy(found.x).float().exp() / spread
