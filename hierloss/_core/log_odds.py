"""Label logits into the log-odds of every score column's set of labels under their softmax.

The labels outside a set weigh the total less the set's own weight. That difference cancels badly only
for the sets that hold the top label, one per level. For these it is instead the sum over the level's
other columns, which partition the remaining labels.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hierloss._core.checks import at_least_float32
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.sums import sum_downward_, sum_upward_
from hierloss._core.tables import Tables
from hierloss._core.tree_module import TreeModule

_CERTAIN = 30.0  # the score of a set that holds every label; one that holds none gets its negative
_NOTHING = -1e30  # log 0, but with finite gradients
_LINEAR_RANGE = 70.0  # logits this close together can be exponentiated and divided in float32


class LogOdds(TreeModule):
    """Maps logits `[rows, labels]` to log-odds divided by `margin`, `[rows, tree.num_scores]`."""

    _certain_columns: Tensor
    _certain_scores: Tensor
    _level_columns: Tensor

    def __init__(self, tree: Hierarchy, margin: float) -> None:
        super().__init__(tree)
        self.margin = margin
        tables = tree._tables
        ones = torch.ones(1, len(tables.labels), dtype=torch.float64, device="cpu")
        sizes = _set_sums(ones, tables, tree._starts)[0]
        certain = ((sizes == 0) | (sizes == len(tables.labels))).nonzero()[:, 0]
        self.register_buffer("_certain_columns", certain, persistent=False)
        self.register_buffer("_certain_scores", torch.where(sizes[certain] > 0, _CERTAIN, -_CERTAIN), False)
        self.register_buffer("_level_columns", tables.membership.T.nonzero()[:, 1], persistent=False)
        self._level_sizes = tables.membership.sum(0).tolist()

    def forward(self, logits: Tensor) -> Tensor:
        tables = self._tables(logits.device)
        with torch.autocast("cpu", enabled=False):
            logits = logits.to(at_least_float32(logits.dtype))
            peak, top = logits.detach().max(1, keepdim=True)
            path = tables.target_columns[tables.labels[top[:, 0]]]
            on_cpu = logits.device.type == "cpu" and not torch.compiler.is_compiling()
            if on_cpu and (peak - logits.detach().amin(1, keepdim=True) < _LINEAR_RANGE).all():
                return _LinearSpace.apply(logits, peak, path, tables, self)
            scores = self._in_log_space(logits.log_softmax(1), path, tables) / self.margin
            return scores.index_copy(1, self._certain_columns, self._certain(scores))

    def _certain(self, scores: Tensor) -> Tensor:
        return self._certain_scores.to(scores.dtype).expand(scores.shape[0], -1)

    def _in_log_space(self, log_p: Tensor, path: Tensor, tables: Tables) -> Tensor:
        """Right for logits of any range, on any device, and traceable."""
        rows, n, starts = log_p.shape[0], len(self.tree), self.tree._starts
        own = log_p.new_full((rows, n), _NOTHING).index_copy(1, tables.labels, log_p)
        levels = list(own.split([end - start for start, end in pairwise(starts)], 1))
        for j in range(self.tree.height, 1, -1):
            parents = (tables.parents[starts[j] : starts[j + 1]] - starts[j - 1]).expand(rows, -1)
            peak = levels[j - 1].detach().scatter_reduce(1, parents, levels[j].detach(), "amax")
            children = (levels[j] - peak.gather(1, parents)).exp()
            levels[j - 1] = peak + (levels[j - 1] - peak).exp().scatter_add(1, parents, children).log()
        inside = torch.cat([*levels, own.index_select(1, tables.column_nodes[n:])], 1)

        others = inside.scatter(1, path, torch.full_like(path, _NOTHING, dtype=inside.dtype))
        outside = (1 - others.exp()).clamp_min(0.5 / log_p.shape[1]).log()
        by_level = others.index_select(1, self._level_columns).split(self._level_sizes, 1)
        outside_path = torch.stack([level.logsumexp(1) for level in by_level], 1)
        return inside - outside.scatter_add(1, path, outside_path * _is_new(path))


def _is_new(path: Tensor) -> Tensor:
    """False where a path repeats its column, as that of a shallow label does."""
    return path != torch.nn.functional.pad(path[:, :-1], (1, 0), value=-1)


def _set_sums(weights: Tensor, tables: Tables, starts: tuple[int, ...]) -> Tensor:
    """Each column's sum of the `weights` `[rows, labels]` of its labels."""
    n = starts[-1]
    sums = weights.new_zeros(len(weights), len(tables.column_nodes))
    sums.scatter_(1, tables.labels.expand_as(weights), weights)
    sums[:, n:] = sums[:, tables.column_nodes[n:]]
    sum_upward_(sums, tables.parents, starts[1:])
    return sums


class _LinearSpace(torch.autograd.Function):
    """The same from one `exp` and one `log`, several times faster, for logits of a moderate range."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, peak: Tensor, path: Tensor, tables: Tables, odds: LogOdds
    ) -> Tensor:
        weights = (logits - peak).exp_()
        inside = _set_sums(weights, tables, odds.tree._starts)
        inside_path = inside.gather(1, path)
        membership = tables.membership.to(inside.dtype)
        outside_path = inside.scatter_(1, path, 0.0) @ membership
        outside = (weights.sum(1, keepdim=True) - inside).clamp_min_(1).scatter_(1, path, outside_path)
        inside.scatter_(1, path, inside_path).index_fill_(1, odds._certain_columns, 1)
        outside.index_fill_(1, odds._certain_columns, 1)
        ctx.save_for_backward(weights, inside, outside, path, membership)
        ctx.tables, ctx.odds = tables, odds
        scores = (inside / outside).log_().mul_(1 / odds.margin)
        return scores.index_copy_(1, odds._certain_columns, odds._certain(scores))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weights, inside, outside, path, membership = ctx.saved_tensors
        tables, odds, n = ctx.tables, ctx.odds, len(ctx.odds.tree)
        grad_sets = (grad / outside).index_fill_(1, odds._certain_columns, 0)
        grad_path = grad_sets.gather(1, path) * _is_new(path)
        grad_total = grad_sets.scatter_(1, path, 0.0).sum(1, True)
        with torch.autocast("cpu", enabled=False):
            grad_sets.addmm_(grad_path, membership.T, alpha=-1).scatter_(1, path, 0.0)
        grad_sets.addcdiv_(grad, inside)
        grad_sets.index_copy_(1, odds._certain_columns, torch.zeros_like(odds._certain(grad)))
        sum_downward_(grad_sets, tables.parents, odds.tree._starts[1:])
        grad_sets[:, tables.column_nodes[n:]] += grad_sets[:, n:]
        grad_weights = grad_sets.gather(1, tables.labels.expand_as(weights)).sub_(grad_total)
        return grad_weights.mul_(weights).mul_(1 / odds.margin), None, None, None, None
