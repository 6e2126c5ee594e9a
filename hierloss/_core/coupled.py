"""A coupled head with its hinge and cross-entropy in one step, on the CPU, without the scores.

A score is the log-odds of a set of labels. Off the target's path it has a loss only if the set's probability
is above 1 / (1 + e^margin), which few are. So the sets' masses are summed densely, the loss comes from a
short list, and each label's gradient is its mass times the sum of the slopes of the sets that hold it.

The mass outside a set is the total less its own, which cancels badly for the sets that hold the likeliest
label. That label's path is therefore taken out of the sums. It cuts the other labels into *rings*: ring j
holds those that leave the path below level j. Sums of rings then give both masses without a subtraction.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.head import CascadeHead, PathSums, add_rows_
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.targets import Labels
from hierloss._core.tensors import Blocks, empty_rows, row_blocks

_FLOOR = -80.0  # logits further below the peak count as this, which keeps their masses normal numbers
_FARTHEST_TARGET = -60.0  # and so the result is exact unless a target's logit is further down than this


class CoupledStep:
    """Computes `Cascade`'s loss and its gradient.

    Its tables run over a tree's *sets*: first the inner nodes by level, then the labels.
    """

    def __init__(self, tree: Hierarchy, margin: float, ce_share: float) -> None:
        tables, self.margin, self.ce_share = tables_of(tree), margin, ce_share
        self.labels, self.sums = tables.labels, PathSums(tree, columns := tables.label_columns[tables.labels])
        self.inner, self.homes, homes = len(tables.inner), self.sums.homes.cpu, tables.homes[columns]
        # [labels, h + 1]: the sets that hold a label, from the root down; a short path is filled with 0.
        within = torch.arange(tree.height, device="cpu") <= tables.levels[homes, None]
        own = self.inner + torch.arange(len(columns), device="cpu")
        self.paths = torch.cat(
            [tables.inner_places()[tables.ancestors[homes, :-1]] * within, own[:, None]], 1
        )
        levels = tables.membership.sum(1).double()
        self.set_weights = torch.cat([levels[tables.inner], levels[columns]]) * (1 - ce_share) / tree.height
        self.set_weights[0] = 0

    def loss(
        self, x: Tensor, head: CascadeHead, truth: Labels, plain: Callable[..., Tensor], blocks: Blocks
    ) -> Tensor:
        """The sum of the rows' weighted losses. `plain(x, weight, bias)` is the same by autograd."""
        given = _Given(self, head.center, truth, plain, blocks, torch.is_grad_enabled())
        return _Step.apply(x, head.weight, head.bias, given)

    def from_logits_(self, sets: Tensor, truth: Labels) -> Tensor | None:
        """The loss, for `sets` `[sets, rows]` that end in the logits. Those become their gradient.

        None if a target is too improbable for this way of adding up.
        """
        inner, masses = sets[: self.inner], sets[self.inner :]
        rows = torch.arange(sets.shape[1], device="cpu")
        target = self.paths[torch.searchsorted(self.labels, truth.nodes)].T
        peak, most = masses.amax(0), sets.new_empty(len(sets))  # `most` is a set's largest mass in any row
        logit = sets[target[-1], rows] - peak
        if not (logit > _FARTHEST_TARGET).all():
            return None
        for block, out in row_blocks(masses, most[self.inner :]):
            torch.amax(block.sub_(peak).clamp_min_(_FLOOR).mul_(1 / math.log(2)).exp2_(), 1, out=out)
        peaks = (most[self.inner :] == 1).nonzero()[:, 0]  # `argmax` over all the labels would be slow
        top = self.paths[peaks[masses[peaks].argmax(0)]].T
        sets[top[-1], rows] = 0
        rings = self._sum_up_(inner, masses, top)
        total = 1 + rings.sum(0)

        # The sets on the likeliest label's path, below the root.
        on_top = top[1:] == target[1:]
        inside, outside = 1 + _sums_from(rings[1:]), rings.cumsum(0)
        loss, d_inside, d_outside = self._hinge(top[1:], inside, outside, on_top, truth.weights)
        d_rings = F.pad(d_inside.cumsum(0), (0, 0, 1, 0)) + _sums_from(d_outside)

        # The others: those on the target's path, and the probable ones.
        least = total / (1 + math.exp(self.margin))
        torch.amax(inner, 1, out=most[: self.inner])
        among = torch.cat([(most > least.min()).nonzero()[:, 0], target.flatten()]).unique()
        listed = sets[among] > least
        listed[torch.searchsorted(among, target.contiguous()), rows] = target != top
        which, row = (listed & (among > 0)[:, None]).nonzero().T
        which = among[which]
        inside, positive = sets[which, row], (target[:, row] == which).any(0)
        more, d_inside, d_outside = self._hinge(
            which, inside, total[row] - inside, positive, truth.weights[row]
        )
        d_rings += (
            torch.zeros_like(total).index_add_(0, row, d_outside) + self.ce_share * truth.weights / total
        )
        loss = loss + more + self.ce_share * (truth.weights * (total.log() - logit)).sum()

        # Down again. Each label's slope is that of its ring plus those of the listed sets that hold it.
        slope, is_label = d_inside - d_outside, which >= self.inner
        inner.zero_().index_put_((which[~is_label], row[~is_label]), slope[~is_label])
        inner[0] = d_rings[0]
        for level, (start, end) in enumerate(self.sums.spans, 1):
            inner[start:end] += inner.index_select(0, self.sums.parents[start:end])
            on_path = top[level] > 0
            inner[top[level, on_path], rows[on_path]] = d_rings[level, on_path]
        for block, homes in row_blocks(masses, self.homes):
            block *= inner.index_select(0, homes)
        sets.index_put_((which[is_label], row[is_label]), (slope * inside)[is_label], accumulate=True)
        sets[top[-1], rows] = d_rings[-1]
        sets[target[-1], rows] -= self.ce_share * truth.weights
        return loss

    def _sum_up_(self, inner: Tensor, masses: Tensor, top: Tensor) -> Tensor:
        """Fill in the masses of the inner nodes, but leave those on the `top` path at 0; return the rings."""
        rows = torch.arange(inner.shape[1], device="cpu")
        rings = inner.new_zeros(len(top) - 1, len(rows))
        add_rows_(inner.zero_(), self.homes, masses)
        for level, (start, end) in reversed(list(enumerate(self.sums.spans, 1))):
            on_path = top[level] > 0
            place = top[level, on_path], rows[on_path]
            rings[level, on_path], inner[place] = inner[place], 0
            add_rows_(inner[:start], self.sums.parents[start:end], inner[start:end])
        rings[0] = inner[0]
        return rings

    def _hinge(
        self, sets: Tensor, inside: Tensor, outside: Tensor, positive: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The summed loss of some sets, and its slopes in the masses inside and outside each."""
        outside, sign = outside.clamp_min(math.exp(_FLOOR)), 1 - 2.0 * positive
        excess = (1 + sign * (inside.log() - outside.log()) / self.margin).relu()
        weights = self.set_weights[sets].to(inside.dtype) * row_weights
        slope = (excess > 0) * weights * sign / self.margin
        return (weights * excess).sum(), slope / inside, -slope / outside


def _sums_from(rows: Tensor) -> Tensor:
    """Row i is the sum of `rows[i:]`, and so the last, an extra one, is 0."""
    return F.pad(rows, (0, 0, 0, 1)).flip(0).cumsum(0).flip(0)


class _Given(NamedTuple):
    step: CoupledStep
    center: Tensor
    truth: Labels
    plain: Callable[..., Tensor]
    blocks: Blocks
    needs_grad: bool


class _Step(torch.autograd.Function):
    """The gradient for the logits is made in the forward pass, in their own memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, given: _Given) -> Tensor:
        step = given.step
        vectors, sets = step.sums(weight), empty_rows(x.T, len(step.set_weights))
        logits = sets[step.inner :]
        if given.blocks[1:]:  # whose zeros the centre would spoil
            logits.copy_(torch.addmv(bias, vectors, given.center, alpha=-1)[:, None])
            for rows, columns in given.blocks:
                logits[:, rows].addmm_(vectors[:, columns], x[rows, columns].T)
        else:
            torch.addmm(bias[:, None], vectors, (x - given.center).T, out=logits)
        loss, grad_x = step.from_logits_(sets, given.truth), None
        if loss is not None and given.needs_grad and ctx.needs_input_grad[0]:
            grad_x = torch.zeros_like(x)
            for rows, columns in given.blocks:
                grad_x[rows, columns].addmm_(logits[:, rows].T, vectors[:, columns])
        ctx.save_for_backward(x, weight, bias, None if loss is None else logits, grad_x)
        ctx.given = given
        return given.plain(x, weight, bias) if loss is None else loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*inputs, grad_logits, grad_x), given = ctx.saved_tensors, ctx.given
        needed, again = ctx.needs_input_grad[:3], torch.is_grad_enabled()
        if grad_logits is None or again:
            with torch.enable_grad():
                inputs = [tensor.view_as(tensor) for tensor in inputs]  # `x` may itself depend on `weight`
                wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
                found = iter(torch.autograd.grad(given.plain(*inputs), wanted, grad, create_graph=again))
            return *(next(found) if need else None for need in needed), None
        x, grad_bias = inputs[0], grad_logits.sum(1) * grad

        def of_labels(out: Tensor) -> Tensor:
            if not given.blocks[1:]:
                return torch.mm(grad_logits, (x - given.center) * grad, out=out)
            torch.outer(grad_bias, -given.center, out=out)
            for rows, columns in given.blocks:
                out[:, columns].addmm_(grad_logits[:, rows], x[rows, columns] * grad)
            return out

        return (
            grad_x * grad if needed[0] else None,
            given.step.sums.weight_gradient(of_labels, x) if needed[1] else None,
            grad_bias if needed[2] else None,
            None,
        )
