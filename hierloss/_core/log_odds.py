"""Label logits into the log-odds of every score column's set of labels under their softmax.

The labels outside a set weigh the total less the set's own weight. That difference cancels badly only
for the sets that hold the top label, one per level. For these it is instead the sum over the level's
other columns, which partition the remaining labels.
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.checks import at_least_float32
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.sums import sum_downward_, sum_upward_
from hierloss._core.tables import Tables
from hierloss._core.targets import Labels, Shares
from hierloss._core.tree_module import Constant, TreeModule
from hierloss._core.wide import is_eager_cpu, row_blocks, row_max

_CERTAIN = 30.0  # the score of a set that holds every label; one that holds none gets its negative
_NOTHING = -1e30  # log 0, but with finite gradients
_LINEAR_RANGE = 60.0  # logits this close together can be exponentiated and divided in float32
_LOG2_E = 1 / math.log(2)  # exp2 takes half the time of exp


class LogOdds(TreeModule):
    """Maps logits `[rows, labels]` to log-odds divided by `margin`, `[rows, tree.num_scores]`."""

    def __init__(self, tree: Hierarchy, margin: float) -> None:
        super().__init__(tree)
        self.margin = margin
        tables = tables_of(tree)
        ones = torch.ones(1, len(tables.labels), dtype=torch.float64, device="cpu")
        sizes = _set_sums(ones, tables, tree.level_starts)[0]
        certain = ((sizes == 0) | (sizes == len(tables.labels))).nonzero()[:, 0]
        self.certain_columns = Constant(certain)  # those of the sets that hold every label or none
        self._certain_scores = Constant((2.0 * (sizes[certain] > 0) - 1) * _CERTAIN)
        self._level_columns = Constant(tables.membership.T.nonzero()[:, 1])
        self.level_masks = tables.membership.T.float().contiguous()  # [h, columns], for the CPU
        self._label_columns = tables.label_columns[tables.labels]
        above, starts = tables.homes, tree.level_starts
        spans = [(len(tree), tree.num_scores), *reversed(list(pairwise(starts[2:])))]
        self._levels_upward = [(above[start:end], slice(start, end)) for start, end in spans if start < end]
        self._level_sizes = tables.membership.sum(0).tolist()

    def forward(self, logits: Tensor) -> Tensor:
        tables = self._tables(logits.device)
        if (
            is_eager_cpu(logits)
            and len(logits) == 1
            and not logits.requires_grad
            and (found := self._of_one_row(logits)) is not None
        ):
            return found
        with torch.autocast("cpu", enabled=False):
            logits = logits.to(at_least_float32(logits.dtype))
            peak, top = row_max(logits)
            path = tables.target_columns[tables.labels[top]]
            if is_eager_cpu(logits) and (peak - logits.detach().amin(1) < _LINEAR_RANGE).all():
                return _LinearSpace.apply(logits, peak, path, tables, self)
            return self.in_log_space(logits, path)

    def _of_one_row(self, logits: Tensor) -> Tensor | None:
        """The scores in few operations, as those are what one row costs. None if float64 is too coarse."""
        p, columns = logits[0].softmax(0, dtype=torch.float64), self.certain_columns.cpu
        inside = p.new_zeros(self.tree.num_scores).index_copy_(0, self._label_columns, p)
        for parents, level in self._levels_upward:
            inside.scatter_add_(0, parents, inside[level].clone())
        odds = inside.index_fill_(0, columns, 0.5).div_(1 - inside).to(at_least_float32(logits.dtype))
        least, most = map(float, odds.aminmax())
        if not 1e-35 < least <= most < 1e8:
            return None
        return (
            odds.log_()
            .div_(self.margin)
            .index_copy_(0, columns, self._certain_scores.cpu.to(odds.dtype))[None]
        )

    def in_log_space(self, logits: Tensor, path: Tensor) -> Tensor:
        """The scores by sums in log space, which suit any range of logits, any device and a compiler."""
        scores = self._log_odds(logits.log_softmax(1), path, self._tables(logits.device)) / self.margin
        return scores.index_copy(1, self.certain_columns.on(logits.device), self.certain(scores))

    def certain(self, scores: Tensor) -> Tensor:
        """The fixed scores of the sets that hold every label or none, for each row of `scores`."""
        return self._certain_scores.on(scores.device).to(scores.dtype).expand(scores.shape[0], -1)

    def _log_odds(self, log_p: Tensor, path: Tensor, tables: Tables) -> Tensor:
        rows, n, starts = log_p.shape[0], len(self.tree), self.tree.level_starts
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
        by_level = others.index_select(1, self._level_columns.on(log_p.device)).split(self._level_sizes, 1)
        outside_path = torch.stack([level.logsumexp(1) for level in by_level], 1)
        return inside - outside.scatter_add(1, path, outside_path * _is_new(path))


def cross_entropy_of(scores: Tensor, margin: float, truth: Labels | Shares, tree: Hierarchy) -> Tensor:
    """Each row's weighted −log P(target), from a coupled head's scores. A partial label is its subtree."""
    tables = tables_of(tree, scores.device)
    if isinstance(truth, Labels):
        own = scores.gather(1, tables.label_columns[truth.nodes][:, None])[:, 0]
        return torch.where(truth.weights > 0, -F.logsigmoid(margin * own), 0) * truth.weights
    surprise = -F.logsigmoid(margin * scores)
    exactly = truth.exactly[:, tables.labels] * surprise[:, tables.label_columns[tables.labels]]
    return exactly.sum(1) + (truth.within[:, 1:] * surprise[:, 1 : len(tree)]).sum(1)


def _is_new(path: Tensor) -> Tensor:
    """False where a path repeats its column, as that of a shallow label does."""
    return path != F.pad(path[:, :-1], (1, 0), value=-1)


def _set_sums(weights: Tensor, tables: Tables, starts: tuple[int, ...]) -> Tensor:
    """Each column's sum of the `weights` `[rows, labels]` of its labels."""
    n, deepest = starts[-1], starts[-1] - starts[-2]
    sums = weights.new_empty(len(weights), len(tables.column_nodes))
    sums[:, : n - deepest] = 0
    sums[:, n - deepest : n] = weights[:, -deepest:]  # the deepest level is all labels, so it needs no index
    sums.scatter_(1, tables.labels[:-deepest].expand(len(weights), -1), weights[:, :-deepest])
    sums[:, n:] = sums[:, tables.column_nodes[n:]]
    sum_upward_(sums, tables.parents, starts[1:])
    return sums


class _LinearSpace(torch.autograd.Function):
    """The log-odds from one `exp` and one `log`: several times faster, for logits of a moderate range.

    As softmax does, it keeps only its result for the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, peaks: Tensor, paths: Tensor, tables: Tables, odds: LogOdds
    ) -> Tensor:
        scores = logits.new_empty(len(logits), odds.tree.num_scores)
        levels = odds.level_masks.to(logits.dtype)
        for out, block, peak, path in row_blocks(scores, logits, peaks, paths):
            weights = (block - peak[:, None]).mul_(_LOG2_E).exp2_()
            inside = _set_sums(weights, tables, odds.tree.level_starts)
            inside_path = inside.gather(1, path)
            outside_path = (levels @ inside.scatter_(1, path, 0.0).T).T
            outside = torch.sub(weights.sum(1, keepdim=True), inside, out=out).clamp_min_(1)
            torch.div(inside, outside, out=out).scatter_(1, path, inside_path / outside_path)
            out.index_fill_(1, odds.certain_columns.cpu, 1).log_().mul_(1 / odds.margin)
        ctx.save_for_backward(scores.index_copy_(1, odds.certain_columns.cpu, odds.certain(scores)), paths)
        ctx.tables, ctx.odds = tables, odds
        return scores

    @staticmethod
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        # The log-odds of a set of probability p have the slope q / p in the logit of a label of
        # probability q that the set holds, and −q / (1 − p) in that of any other.
        scores, paths = ctx.saved_tensors
        tables, odds, n = ctx.tables, ctx.odds, len(ctx.odds.tree)
        if torch.is_grad_enabled():  # this is to be differentiated again
            logits = F.logsigmoid(odds.margin * scores[:, tables.label_columns[tables.labels]])
            again = torch.autograd.grad(
                odds.in_log_space(logits, paths), logits, grad_scores, create_graph=True
            )
            return again[0], None, None, None, None
        grad_logits = scores.new_empty(len(scores), len(tables.labels))
        levels, deepest = odds.level_masks.to(scores.dtype), n - odds.tree.level_starts[-2]
        above = tables.label_columns[tables.labels[:-deepest]]
        for block, grad, path, out in row_blocks(scores, grad_scores, paths, grad_logits):
            ratio = (block * (odds.margin * _LOG2_E)).index_fill_(1, odds.certain_columns.cpu, 0).exp2_()
            grad = (grad * (1 / odds.margin)).index_fill_(1, odds.certain_columns.cpu, 0)
            sets = torch.addcmul(grad, grad, ratio)  # grad / (1 − p)
            on_path = sets.gather(1, path) * _is_new(path)
            total = sets.scatter_(1, path, 0.0).sum(1, keepdim=True)
            sets.addmm_(on_path, levels, alpha=-1).scatter_(1, path, 0.0)
            inverse_p = ratio.reciprocal_().add_(1)
            sum_downward_(sets.addcmul_(grad, inverse_p), tables.parents, odds.tree.level_starts[1:])
            sets[:, n:] += sets[:, tables.column_nodes[n:]]
            sets.sub_(total).div_(inverse_p)
            torch.cat([sets.gather(1, above.expand(len(sets), -1)), sets[:, n - deepest : n]], 1, out=out)
        return grad_logits, None, None, None, None
