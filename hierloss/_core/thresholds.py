"""The cascade's decision rule, and the thresholds for it: Theorem 6's, or tuned on labelled rows."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.checks import check_rows
from hierloss._core.classes import checked_target
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.sums import sum_downward_
from hierloss._core.tables import common_level


class Proposals(NamedTuple):
    """What each level would answer, and how sure it is; both `[..., h]`."""

    confidence: Tensor
    nodes: Tensor


def decide(proposals: Proposals, thresholds: Tensor, root: int) -> Tensor:
    """The node of the deepest level whose confidence is above its threshold, else the root."""
    return deepest(proposals.confidence > thresholds, F.pad(proposals.nodes, (1, 0), value=root))


def deepest(confident: Tensor, values: Tensor) -> Tensor:
    """Each row's value at its deepest confident level. `values` has one more, for the root."""
    levels = torch.arange(values.shape[-1], device=values.device)
    chosen = (F.pad(confident.long(), (1, 0)) * levels).amax(-1, keepdim=True)
    return values.gather(-1, chosen).squeeze(-1)


def theorem6_thresholds(tree: Hierarchy) -> Tensor:
    """τ_j = (α_j − β_j) / (α_j + β_j).

    α_j is the diameter of the tree cut at level j, and β_j the longest edge into level j. The paper
    takes α_j over the nodes at level j alone, which breaks its bound on uneven trees.
    """
    tables, thresholds = tables_of(tree), []
    lengths = tables.lengths.double()
    depths = sum_downward_(lengths[None].clone(), tables)[0]
    for level in range(1, tree.height + 1):
        nodes = tables.down_to(level)
        farthest = nodes[depths[nodes].argmax()]  # from the root, and so one end of a longest path
        forks = tables.ancestors[nodes, common_level(tables.ancestors, tables.levels, nodes, farthest)]
        α = (depths[farthest] + depths[nodes] - 2 * depths[forks]).max()
        β = lengths[tables.at(level)].max()
        thresholds.append(float((α - β) / (α + β)))
    return torch.tensor(thresholds, dtype=torch.float32, device="cpu")


def labelled(
    proposals: Proposals, target: Tensor, tree: Hierarchy, ignore_index: int
) -> tuple[Proposals, Tensor]:
    """The rows that count, with their checked targets."""
    nodes, counted = checked_target(target, tree, ignore_index, any_node=True)
    check_rows(proposals.confidence, target)
    return Proposals(proposals.confidence[counted], proposals.nodes[counted]), nodes[counted]


def tune_thresholds(tree: Hierarchy, batches: Iterable[tuple[Proposals, Tensor]], default: Tensor) -> Tensor:
    """Thresholds with a low tree distance on `(proposals, target)` batches, never above `default`'s.

    Only a confidence and a cost per row and level are kept. The search starts from the best threshold
    that all levels share, and from `default`, and moves one level at a time to its exact optimum.
    """
    confidences, costs = [], []
    for (confidence, nodes), target in batches:
        answers = F.pad(nodes, (1, 0), value=tree.root)
        confidences.append(confidence.detach().float().nan_to_num(-torch.inf, 1e30, -torch.inf).cpu())
        costs.append(tree.distance(answers, target[:, None]).cpu().double())
    if not sum(map(len, costs)):
        raise ValueError("there are no rows to tune the thresholds on")
    confidence, cost = torch.cat(confidences), torch.cat(costs)
    default = default.float().cpu()
    starts = [_best_shared(confidence, cost, default), default]
    found = [_descend(confidence, cost, start) for start in starts]
    return min(found, key=lambda thresholds: float(deepest(confidence > thresholds, cost).sum()))


def _best_shared(confidence: Tensor, cost: Tensor, default: Tensor) -> Tensor:
    # Under one threshold, level j or a deeper one answers wherever the best of them clears it.
    best_below = confidence.flip(1).cummax(1).values.flip(1)
    shared = _best_cut(best_below.flatten(), cost.diff().flatten(), default.mean())
    return shared.repeat(len(default))


def _descend(confidence: Tensor, cost: Tensor, thresholds: Tensor) -> Tensor:
    thresholds = thresholds.clone()
    while True:
        before = thresholds.clone()
        for j in reversed(range(len(thresholds))):
            confident = confidence > thresholds
            rows = ~confident[:, j + 1 :].any(1)
            otherwise = deepest(confident[rows, :j], cost[rows, : j + 1])
            thresholds[j] = _best_cut(confidence[rows, j], cost[rows, j + 1] - otherwise, thresholds[j])
        if torch.equal(before, thresholds):
            return thresholds


def _best_cut(confidence: Tensor, extra_cost: Tensor, current: Tensor) -> Tensor:
    """The τ that minimises the sum of `extra_cost` where `confidence > τ`; `current` unless one is better."""
    usable = confidence > -torch.inf
    values, groups = confidence[usable].unique(return_inverse=True)
    if not len(values):
        return current
    sums = extra_cost.new_zeros(len(values) + 1).index_add_(0, groups, extra_cost[usable])
    totals = sums.flip(0).cumsum(0).flip(0)  # totals[k]: the cost of answering from values[k] upward
    below = torch.cat([values[:1] - 1 - values[:1].abs(), values])
    above = torch.cat([values, values[-1:]])
    middle = (below + above) / 2
    cuts = torch.where(middle < above, middle, below)
    best = totals <= totals.min() + 1e-9 * extra_cost.abs().max()
    if best[(values <= current).sum()]:
        return current
    return cuts[best][(cuts[best] - current).abs().argmin()]
