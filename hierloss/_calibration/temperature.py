"""Temperature scaling, of one model's logits or of several models' together.

scipy is imported where it is used, so that training with a method loads torch alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.shortlist import Scored

Batches = Sequence[tuple[Tensor, ...]]  # of a model's inputs and their target
_MOST_LOGITS = 2**25  # that are held at once; one number is fitted as well on a part of the rows
NO_NEAR = -30.0  # a `near` that adds no mass
_MOST_NEAR = math.log(256)  # without this bound, a few misses on sure rows would swamp the unsure
_USUAL_WEIGHT = 4.0  # of a cosine beside logits, as a standard deviation


@torch.no_grad()
def fit_logit_scale(classes: Tensor, logits_of: Callable[[Tensor], Tensor], batches: Batches) -> float:
    """The factor on `logits_of(inputs)` with the least cross-entropy on `(inputs, target)` batches.

    `classes` is the node of each logit; a row whose target is none of them does not count.
    """
    parts = _listed(classes, lambda inputs: Scored.whole(logits_of(inputs)), batches, len(classes))
    return _best_scale(*parts)


@torch.no_grad()
def fit_method_scale(method: Any, batches: Batches) -> float:
    """The same for the logits that a method has `scored`, on the rows whose target is among those."""
    logits, places = _listed(method.tree.labels, method.scored, batches, width := method.scored_labels)
    is_listed = places < width
    return _best_scale(logits[is_listed, :width], places[is_listed]) if is_listed.any() else 1.0


@torch.no_grad()
def fit_near(method: Any, batches: Batches, scale: float) -> float:
    """The `near` of `Search.with_estimated_rest` that makes the rest as likely as the lists are to miss.

    The method's own `near` must be `NO_NEAR` so far.
    """
    from scipy.optimize import brentq

    logits, places = _listed(method.tree.labels, method.scored, batches, method.scored_labels)
    logits = scale * logits.cpu().double()
    least, spread = (logits[:, -2:] - logits[:, :-1].logsumexp(1, keepdim=True)).T
    missed = (int((places == logits.shape[1] - 1).sum()) + 0.5) / (len(places) + 1)

    def excess(near: float) -> float:
        return float(spread.logaddexp(least + near).sigmoid().mean()) - missed

    low, high = NO_NEAR, _MOST_NEAR
    return low if excess(low) >= 0 else high if excess(high) <= 0 else brentq(excess, low, high)


def _listed(
    classes: Tensor, score: Callable[[Tensor], Scored], batches: Batches, width: int
) -> tuple[Tensor, Tensor]:
    """The logits of the rows whose target is a class, or of a part of them, and the place of that class."""
    known = (torch.isin(target.cpu(), classes) for _, target in batches)
    counted = [(inputs[mask], target[mask]) for (inputs, target), mask in zip(batches, known, strict=True)]
    if not (rows := sum(len(target) for _, target in counted)):
        raise ValueError("there are no rows to fit a temperature on: no target is one of the classes")
    step, (nodes, order) = math.ceil(rows * width / _MOST_LOGITS), classes.sort()
    logits, places = [], []
    for inputs, target in counted:
        logits.append((listed := score(inputs[::step])).with_rest)
        columns = order[torch.searchsorted(nodes, target[::step].long().cpu().contiguous())]
        places.append(listed.places(columns.to(listed.logits.device)))
    return torch.cat(logits), torch.cat(places)


def _best_scale(logits: Tensor, places: Tensor) -> float:
    """The targets are smoothed by one row's worth, which keeps the factor finite where every row is right."""
    from scipy.optimize import minimize_scalar

    if not (spread := float(logits.std(1, correction=0).mean())) > 0:
        return 1.0
    logits = (logits - logits.amax(1, keepdim=True)) / spread
    truth = float(logits.gather(1, places[:, None]).mean().lerp(logits.mean(), 1 / (len(places) + 2)))

    def loss(log_scale: float) -> float:
        scale = math.exp(log_scale)
        return float((logits * scale).clamp_min_(-80).exp_().sum(1).log().mean()) - scale * truth

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), options={"xatol": 1e-3}).x) / spread


def fit_logit_weights(logits: Tensor, truth: Tensor, cosines: int = 0) -> Tensor:
    """A weight for each model, so that the sum of logits `[models, rows, labels]` fits the truth best.

    `truth` is each row's place among the labels, for a softmax, or a mask `[rows, labels]`, for log-odds.
    The last few models may be `cosines`, whose weights have either sign. Where the rows are few, those are
    drawn toward 0, and the others toward each other. It runs on the CPU.
    """
    from scipy.optimize import minimize

    models, rows, is_softmax = len(logits) - cosines, len(truth), truth.ndim == 1
    spread = float(logits[:models].std(2, correction=0).mean()) if is_softmax and rows else models
    if not (rows and spread > 0):
        return F.pad(torch.ones(models), (0, cosines))
    units = torch.tensor([1 / spread] * models + [_USUAL_WEIGHT] * cosines)
    logits = logits * units[:, None, None]
    if is_softmax:
        logits -= logits.mean(2, keepdim=True)
        truths = logits[:, torch.arange(rows), truth].sum(1) * (1 - 1 / (rows + 2))  # smoothed, as above
    else:
        logits = F.pad(logits, (0, 0, 0, 0, 0, 1), value=1)  # an intercept, which is not given back
        truths = logits[:, truth].sum(1)

    def factors_of(values: Any) -> Tensor:
        return torch.cat([torch.tensor(values[:models]).exp(), torch.tensor(values[models:])]).float()

    def loss_and_slope(values: Any) -> tuple[float, Any]:
        factors, apart = factors_of(values), torch.tensor(values)
        apart[:models] -= apart[:models].mean()
        apart[models + cosines :] = 0
        pooled = torch.tensordot(factors, logits, 1)
        if is_softmax:
            p = pooled.softmax(1)
            total = (pooled.amax(1) - p.amax(1).log()).sum()
        else:
            p, total = pooled.sigmoid(), F.softplus(pooled).sum()
        slope = torch.tensordot(logits, p) - truths
        slope[:models] *= factors[:models]
        return float(total - factors @ truths + apart.square().sum()) / rows, (
            slope + 2 * apart
        ).numpy() / rows

    start, bounds = [0.0] * len(logits), [(-7, 7)] * models + [(-50, 50)] * (len(logits) - models)
    found = minimize(loss_and_slope, start, jac=True, bounds=bounds, tol=1e-4)
    return factors_of(found.x)[: len(units)] * units
