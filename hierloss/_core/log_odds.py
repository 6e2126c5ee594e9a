"""Label logits into the log-odds of every score column's set of labels under their softmax.

The labels outside a set weigh the total less the set's own weight. That difference cancels badly only
for the sets that hold the top label, one per level. For these it is instead a sum over the other labels.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import Tables, sum_downward_, sum_into_columns_, take_columns
from hierloss._core.tensors import at_least_float32, is_eager_cpu, row_blocks, row_max
from hierloss._core.tree_module import Constant, TreeModule

_CERTAIN = 30.0  # the score of a set that holds every label; one that holds none gets its negative
_NOTHING = -1e30  # log 0, but with finite gradients
_TINY = 1e-30  # an empty sum, whose log is finite
_LINEAR_RANGE = 60.0  # logits this close together can be exponentiated and divided in float32
_LOG2_E = 1 / math.log(2)  # exp2 takes half the time of exp


class LogOdds(TreeModule):
    """Maps logits `[..., labels]` to log-odds divided by `margin`, `[..., tree.num_scores]`."""

    def __init__(self, tree: Hierarchy, margin: float) -> None:
        super().__init__(tree)
        self.margin = margin
        tables = tables_of(tree)
        self.label_columns = tables.label_columns[tables.labels]
        ones = torch.ones(1, len(tables.labels), dtype=torch.float64, device="cpu")
        sizes = _set_sums(ones, tables)[0]
        is_certain = (sizes == 0) | (sizes == len(tables.labels))  # a set that holds every label or none
        self.certain_columns = is_certain.nonzero()[:, 0]
        self.certain_scores = (2.0 * (sizes[is_certain] > 0) - 1) * _CERTAIN
        self.level_masks = tables.membership.T.float().contiguous()  # [h, columns]
        self.in_log_space = _LogSpace(tree, margin, self.certain_columns, self.certain_scores)

    def forward(self, logits: Tensor) -> Tensor:
        rows = logits.reshape(-1, logits.shape[-1]).to(at_least_float32(logits.dtype))
        with torch.autocast("cpu", enabled=False):
            scores = self._in_linear_space(rows) if is_eager_cpu(rows) else None
            scores = self.in_log_space(rows) if scores is None else scores
        return scores.reshape(*logits.shape[:-1], self.tree.num_scores)

    def _in_linear_space(self, logits: Tensor) -> Tensor | None:
        """The scores by the CPU's quicker ways; None if the logits lie too far apart for them."""
        tables = tables_of(self.tree)
        if len(logits) == 1 and not logits.requires_grad and (found := self._of_one_row(logits)) is not None:
            return found
        peak, top = row_max(logits)
        if not (peak - logits.detach().amin(1) < _LINEAR_RANGE).all():
            return None
        return _LinearSpace.apply(logits, peak, tables.target_columns[tables.labels[top]], tables, self)

    def _of_one_row(self, logits: Tensor) -> Tensor | None:
        """The scores in few operations, as those are what one row costs. None if float64 is too coarse."""
        inside = _set_sums(logits.softmax(1, dtype=torch.float64), tables_of(self.tree))
        odds = inside.index_fill_(1, self.certain_columns, 0.5).div_(1 - inside).to(logits.dtype)
        least, most = map(float, odds.aminmax())
        if not 1e-35 < least <= most < 1e8:
            return None
        return self.make_certain_(odds.log_().div_(self.margin))

    def make_certain_(self, scores: Tensor) -> Tensor:
        """Give the sets that hold every label or none their fixed scores."""
        fixed = self.certain_scores.to(scores.dtype).expand(len(scores), -1)
        return scores.index_copy_(1, self.certain_columns, fixed)


class _LogSpace(TreeModule):
    """The scores by sums in log space, which suit any range of logits, any device and a compiler.

    It takes as many operations whatever the tree's height, in two rounds. The first sums the labels into
    *groups*: one for those right under each inner node, and one for the top label alone. The second sums the
    groups into *slots*: one for each inner node's subtree, one for what lies outside each of the h sets that
    hold the top label, and a spare one for what is not needed.
    """

    def __init__(self, tree: Hierarchy, margin: float, certain: Tensor, certain_scores: Tensor) -> None:
        super().__init__(tree)
        tables, inner, height = tables_of(tree), len(tables_of(tree).inner), tree.height
        places, columns = tables.inner_places(), tables.label_columns[tables.labels]
        self._top_group, self._spare_slot = inner, inner + height
        with torch.device("cpu"):
            self._homes = Constant(places[tables.homes[columns]])

            # The second round's terms. First each group for each node above it, then the top label for each
            # node above it, and then each group for each level, where it may lie outside the top label's set.
            below, above = places[tables.lineage[:, tables.lineage[1] != tree.root]]
            self._terms = Constant(
                torch.cat([below, torch.full([height], inner), torch.arange(inner).repeat(height)])
            )
            self._above = Constant(above)
            self._outside_slots = Constant(inner + torch.arange(height)[:, None])

            # [h, inner]: the column of the subtree that holds a group on each level; -1 below the group.
            is_below = torch.arange(1, height + 1)[:, None] > tables.levels[tables.inner]
            self._holders = Constant(tables.ancestors[tables.inner, 1:].T.masked_fill(is_below, -1))

            # Each column's place among the slots followed by the labels. A spare column pads short paths.
            sets = F.pad(places, (0, tree.num_scores + 1 - len(tree)), value=self._spare_slot)
            sets[columns] = self._spare_slot + 1 + torch.arange(len(columns))
            self._sets = Constant(torch.cat([sets, inner + torch.arange(height)]))

            # [labels, 2, h]: the columns that hold a label, and the slots of those that are subtrees.
            paths = tables.target_columns[tables.labels]
            paths = paths.masked_fill(~_is_new(paths), tree.num_scores)
            self._paths = Constant(torch.stack([paths, sets[paths].clamp_max(self._spare_slot)], 1))

            zeros = torch.zeros(tree.num_scores, dtype=torch.float32)  # whatever the default dtype
            self._factors = Constant((zeros + 1 / margin).index_fill(0, certain, 0))
            self._offsets = Constant(zeros.index_copy(0, certain, certain_scores.float()))

    def forward(self, logits: Tensor) -> Tensor:
        rows, device, height = logits.shape[0], logits.device, self.tree.height
        log_p = logits.log_softmax(1)
        top = log_p.argmax(1)
        path, slots_of_top = self._paths.on(device)[top].unbind(1)
        no_peaks = log_p.new_full((rows, self._spare_slot + 1), _NOTHING)
        no_sums = torch.full_like(no_peaks, _TINY)

        homes = self._homes.on(device).expand(rows, -1).scatter(1, top[:, None], self._top_group)
        groups = _logsumexp_into(no_peaks, no_sums, homes, log_p)

        is_inside = self._holders.on(device) == path[:, :, None]
        outside_slots = self._outside_slots.on(device).masked_fill(is_inside, self._spare_slot).flatten(1)
        slots = torch.cat([self._above.on(device).expand(rows, -1), slots_of_top, outside_slots], 1)
        sums = _logsumexp_into(no_peaks, no_sums, slots, take_columns(groups, self._terms.on(device)))

        masses = take_columns(torch.cat([sums, log_p], 1), self._sets.on(device))
        inside, outside_path = masses.split([self.tree.num_scores + 1, height], 1)
        least = 0.5 / log_p.shape[1]  # less than the top label has
        outside = F.threshold(1 - inside.exp(), least, least).log().scatter(1, path, outside_path)
        return (inside - outside)[:, :-1] * self._factors.on(device) + self._offsets.on(device)


def _logsumexp_into(no_peaks: Tensor, no_sums: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """For each row and place, the `logsumexp` of the `values` whose `index` is that place.

    The maxima start from `no_peaks` and the sums from `no_sums`, which have the result's shape.
    """
    peaks = no_peaks.scatter_reduce(1, index, values.detach(), "amax")
    return peaks + no_sums.scatter_add(1, index, (values - peaks.gather(1, index)).exp()).log()


def _is_new(path: Tensor) -> Tensor:
    """False where a path repeats its column, as that of a shallow label does."""
    return path != F.pad(path[:, :-1], (1, 0), value=-1)


def _set_sums(weights: Tensor, tables: Tables) -> Tensor:
    """Each column's sum of the `weights` `[rows, labels]` of its labels."""
    sums = weights.new_zeros(len(weights), len(tables.column_nodes))
    return sum_into_columns_(sums.scatter_(1, tables.labels.expand_as(weights), weights), tables)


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
            inside = _set_sums(weights, tables)
            inside_path = inside.gather(1, path)
            outside_path = (levels @ inside.scatter_(1, path, 0.0).T).T
            outside = torch.sub(weights.sum(1, keepdim=True), inside, out=out).clamp_min_(1)
            torch.div(inside, outside, out=out).scatter_(1, path, inside_path / outside_path)
            out.index_fill_(1, odds.certain_columns, 1).log_().mul_(1 / odds.margin)
        ctx.save_for_backward(odds.make_certain_(scores), paths)
        ctx.tables, ctx.odds = tables, odds
        return scores

    @staticmethod
    def backward(ctx: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        # The log-odds of a set of probability p have the slope q / p in the logit of a label of
        # probability q that the set holds, and −q / (1 − p) in that of any other.
        scores, paths = ctx.saved_tensors
        tables, odds, n = ctx.tables, ctx.odds, len(ctx.odds.tree)
        if torch.is_grad_enabled():  # this is to be differentiated again
            logits = F.logsigmoid(odds.margin * scores[:, odds.label_columns])
            again = torch.autograd.grad(odds.in_log_space(logits), logits, grad_scores, create_graph=True)
            return again[0], None, None, None, None
        grad_logits = scores.new_empty(len(scores), len(tables.labels))
        levels = odds.level_masks.to(scores.dtype)
        for block, grad, path, out in row_blocks(scores, grad_scores, paths, grad_logits):
            ratio = (block * (odds.margin * _LOG2_E)).index_fill_(1, odds.certain_columns, 0).exp2_()
            grad = (grad * (1 / odds.margin)).index_fill_(1, odds.certain_columns, 0)
            sets = torch.addcmul(grad, grad, ratio)  # grad / (1 − p)
            on_path = sets.gather(1, path) * _is_new(path)
            total = sets.scatter_(1, path, 0.0).sum(1, keepdim=True)
            sets.addmm_(on_path, levels, alpha=-1).scatter_(1, path, 0.0)
            inverse_p = ratio.reciprocal_().add_(1)
            of_root = sets.addcmul_(grad, inverse_p)[:, tables.root].clone()  # it is above no other column
            sets[:, tables.root] = 0
            sum_downward_(sets[:, :n], tables)
            sets[:, tables.root] = of_root
            sets[:, n:] += take_columns(sets, tables.column_nodes[n:])
            torch.gather(sets.sub_(total).div_(inverse_p), 1, odds.label_columns.expand_as(out), out=out)
        return grad_logits, None, None, None, None
