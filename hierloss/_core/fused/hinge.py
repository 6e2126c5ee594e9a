"""ψ_cas and its gradients from the active scores alone.

A column is positive at all of its levels or at none, so ψ_cas = Σ_i w_i (1 + s_i u_i)₊, where w_i adds up
the weights of column i's levels and s_i is −1 on the label's path and 1 elsewhere. A score is *active*
where its term is not 0. The forward pass lists the active scores. Where a block has too many to list, it
notes only their columns, as *crowded*, and the backward pass computes those again.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from hierloss._core.fused.linear import Linear
from hierloss._core.fused.search import Search
from hierloss._core.wide import empty_rows

_MOST_LISTED = 2**20  # active scores in all; this bounds the memory
_CROWDED = 1 / 32  # the active share of a block above which matrix products beat a list


class Terms(NamedTuple):
    """For a batch, each score's sign s (−1 on the label's path, else +1) and its weight w in the loss."""

    positives: Tensor  # [rows, h]: the columns on each label's path
    membership: Tensor  # [c, h]
    level_weights: Tensor  # [h], in the type in which to add up
    skipped: int | None  # the root's column, unless the root is a label

    def weights(self, columns: Tensor) -> Tensor:
        return (self.membership.index_select(0, columns) * self.level_weights).sum(1)

    def signed_(self, columns: Tensor, block: Tensor) -> Tensor:
        """Multiply `block` `[columns, rows]` by s, in place. The columns ascend."""
        places = torch.searchsorted(columns, self.positives).clamp_max_(len(columns) - 1)
        rows, levels = (columns[places] == self.positives).nonzero(as_tuple=True)
        at = places[rows, levels], rows
        return block.index_put_(at, -block[at])


class FusedHinge(torch.autograd.Function):
    """Each row's ψ_cas."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, terms: Terms, search: Search, sparse: bool
    ) -> Tensor:
        wanted = torch.zeros_like(bias, dtype=torch.bool).index_fill_(0, terms.positives.flatten(), True)
        losses = terms.level_weights.new_zeros(len(features))
        none = terms.positives.new_empty(0)
        listed, crowded, room = [(none, none, features.new_empty(0))], [none], _MOST_LISTED
        blocks = search(Linear(features, weight, bias), terms.skipped, wanted) if len(features) else ()
        for columns, scores in blocks:
            active = (terms.signed_(columns, scores) <= -1).logical_not_().flatten().nonzero()[:, 0]  # or NaN
            if len(active) <= min(room, _CROWDED * scores.numel()):
                places, rows = active // len(features), active % len(features)
                listed.append((columns[places], rows, scores[places, rows]))
                room -= len(active)
            else:
                losses += scores.to(losses.dtype).add_(1).relu_().mul_(terms.weights(columns)[:, None]).sum(0)
                crowded.append(columns)
        columns, rows, scores = map(torch.cat, zip(*listed, strict=True))
        weights = terms.weights(columns)
        slopes = torch.where((terms.positives[rows] == columns[:, None]).any(1), -weights, weights)
        ctx.save_for_backward(features, weight, bias, columns, rows, slopes, torch.cat(crowded))
        ctx.terms, ctx.sparse = terms, sparse
        return losses.index_add_(0, rows, weights * (1 + scores.to(losses.dtype)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, columns, rows, slopes, crowded = ctx.saved_tensors
        linear = Linear(features, weight, bias)
        with torch.autocast(grad.device.type, enabled=False):
            touched, total = _listed_gradients(linear, columns, rows, slopes * grad[rows])
            if len(crowded) or not ctx.sparse:
                listed, touched = touched, torch.cat([touched, crowded]).sort().values
                blocks = _crowded_gradients(linear, crowded, ctx.terms, grad)
                total = _collect(listed, total, blocks, touched if ctx.sparse else None, len(weight))
        by_column = [_row_sparse(touched, part, len(weight)) if ctx.sparse else part for part in total[1:]]
        return total.features, *by_column, None, None, None


def _listed_gradients(linear: Linear, columns: Tensor, rows: Tensor, grad: Tensor) -> tuple[Tensor, Linear]:
    """The distinct `columns`, which ascend, and the gradients for the scores' own, `grad`."""
    features, weight, _ = linear
    touched, places, counts = columns.unique_consecutive(return_inverse=True, return_counts=True)
    sorted_rows, order = rows.sort(stable=True)
    row_starts = torch.searchsorted(sorted_rows, torch.arange(len(features), device=rows.device))
    return touched, Linear(
        _weighted_sums(weight, columns[order], grad[order], row_starts).to(grad.dtype),
        _weighted_sums(features.to(weight.dtype), rows, grad, counts.cumsum(0) - counts),
        grad.new_zeros(len(touched)).index_add_(0, places, grad),
    )


def _weighted_sums(vectors: Tensor, index: Tensor, factors: Tensor, starts: Tensor) -> Tensor:
    factors = factors.to(vectors.dtype)
    return F.embedding_bag(index, vectors.detach(), starts, mode="sum", per_sample_weights=factors)


def _crowded_gradients(
    linear: Linear, crowded: Tensor, terms: Terms, grad: Tensor
) -> Iterator[tuple[Tensor, Linear]]:
    """Blocks of the `crowded` columns and their gradients, for the rows' own, `grad`."""
    for span in linear.spans(0, len(crowded)):
        columns = crowded[span]
        block = linear.select(columns)
        scores = terms.signed_(columns, block.by_column())
        slopes = (terms.weights(columns)[:, None] * grad).to(scores.dtype)
        slopes = terms.signed_(columns, torch.ops.aten.threshold_backward(slopes, scores, -1))
        yield columns, Linear(slopes.T @ block.weight, slopes @ block.features, slopes.sum(1))


def _collect(
    listed: Tensor, first: Linear, blocks: Iterator[tuple[Tensor, Linear]], kept: Tensor | None, width: int
) -> Linear:
    """The sum of gradients over disjoint columns, for the `kept` columns or else all `width` of them."""
    size = width if kept is None else len(kept)
    weight, bias = empty_rows(first.weight, size).zero_(), first.bias.new_zeros(size)
    features = torch.zeros_like(first.features)
    for columns, part in chain([(listed, first)], blocks):
        places = columns if kept is None else torch.searchsorted(kept, columns)
        features += part.features
        weight.index_copy_(0, places, part.weight.to(weight.dtype))
        bias.index_copy_(0, places, part.bias.to(bias.dtype))
    return Linear(features, weight, bias)


def _row_sparse(rows: Tensor, values: Tensor, size: int) -> Tensor:
    shape = (size, *values.shape[1:])
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)
