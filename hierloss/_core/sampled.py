"""`Cascade`'s loss on the labels that a batch has drawn, as an estimate of that on all labels.

A label that was drawn at random stands for several, in the softmax's total and in the mass of each set that
holds it; but a set never weighs as more labels than it has. With all labels drawn, the loss is exact.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.shortlist import Drawn, Sampler
from hierloss._core.tables import sum_into_columns_
from hierloss._core.targets import Labels, Shares
from hierloss._core.tree_module import Constant

_LEAST_INSIDE, _LEAST_OUTSIDE = 1e-30, 1e-6  # the mass outside a set is a difference, and so is less exact


class _Sets(NamedTuple):
    """The score columns that hold a drawn label, as the bags of `F.embedding_bag`."""

    columns: Tensor
    labels: Tensor  # each set's places among the drawn labels, end to end
    starts: Tensor
    weights: Tensor  # how many of the set's labels each stands for

    def sums(self, values: Tensor) -> Tensor:
        """From `[drawn, rows]` to `[sets, rows]`."""
        weights = self.weights.to(values)
        return F.embedding_bag(self.labels, values, self.starts, mode="sum", per_sample_weights=weights)


class SampledLoss:
    """`size` is that of the `Sampler`. `weight` has a factor for each node, for the part that is smoothed."""

    def __init__(
        self,
        tree: Hierarchy,
        size: int,
        margin: float,
        ce_share: float,
        smoothing: float,
        weight: Constant | None,
    ) -> None:
        tables = tables_of(tree)
        self._tree, self._margin, self._ce_share = tree, margin, ce_share
        self._smoothing, self._weight = smoothing, weight
        order = torch.arange(len(tables.labels), device="cpu")
        for level in range(tree.height, 0, -1):
            order = order[tables.ancestors[tables.labels[order], level].argsort(stable=True)]
        self._draw = Sampler(order, size)
        ones = torch.zeros(1, tree.num_scores, device="cpu").index_fill_(1, tables.labels, 1)
        self._sizes = Constant(sum_into_columns_(ones, tables)[0])  # the labels in each column's set

    def __call__(
        self, head: CascadeHead, features: Tensor, truth: Labels | Shares, matched: Tensor
    ) -> Tensor:
        """The sum of the rows' weighted losses. `truth` is not yet smoothed."""
        tables = tables_of(self._tree, features.device)
        drawn, belief = self._drawn_and_belief(truth, matched)
        logits = F.linear(head.label_vectors(drawn.columns), head.centered(features))  # [drawn, rows]
        logits = logits.to(belief.dtype) + head.bias[drawn.columns, None]
        log_p = logits - (logits + drawn.weights.log()[:, None]).logsumexp(0)

        sets = self._sets_of(drawn)
        inside, positive = sets.sums(log_p.exp()), sets.sums(belief)
        odds = inside.clamp_min(_LEAST_INSIDE).log() - (1 - inside).clamp_min(_LEAST_OUTSIDE).log()
        scores, belief = odds / self._margin, belief * drawn.weights[:, None]
        hinges = positive * (1 - scores).relu() + (belief.sum(0) - positive).relu() * (1 + scores).relu()
        hinge = (hinges.sum(1) * tables.membership[sets.columns].sum(1)).sum() / self._tree.height
        return (1 - self._ce_share) * hinge - self._ce_share * (belief * log_p).sum()

    def _drawn_and_belief(self, truth: Labels | Shares, matched: Tensor) -> tuple[Drawn, Tensor]:
        """The belief is `[drawn, rows]`: each row's weighted belief in each label."""
        labels = tables_of(self._tree, matched.device).labels
        if isinstance(truth, Labels):
            drawn = self._draw(torch.searchsorted(labels, truth.nodes), matched)
            belief = (labels[drawn.columns, None] == truth.nodes) * truth.weights
        else:
            drawn = self._draw(truth.exactly.any(0)[labels].nonzero()[:, 0], matched)
            belief = truth.exactly.T[labels[drawn.columns]]
        if self._smoothing:
            uniform = (truth.weights > 0).to(belief.dtype) / len(labels)
            if self._weight:
                uniform = uniform * self._weight.on(labels.device)[labels[drawn.columns], None]
            belief = belief.lerp(uniform.expand_as(belief), self._smoothing)
        return drawn, belief

    def _sets_of(self, drawn: Drawn) -> _Sets:
        tables = tables_of(self._tree, drawn.columns.device)
        paths = tables.target_columns[tables.labels[drawn.columns]]
        labels, levels = F.pad(paths.diff() != 0, (1, 0), value=True).nonzero().T
        ordered, order = paths[labels, levels].sort(stable=True)
        sets, bags, counts = ordered.unique_consecutive(return_inverse=True, return_counts=True)
        weights = drawn.weights[labels[order]]
        random = weights.new_zeros(len(sets)).index_add_(0, bags, (weights > 1).float())
        most = (self._sizes.on(sets.device)[sets] - counts + random) / random  # inf or NaN if it has none
        return _Sets(sets, labels[order], counts.cumsum(0) - counts, weights.fmin(most[bags]))
