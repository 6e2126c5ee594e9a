"""One binary classifier for each pair of labels."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import reduce_rows
from hierloss._core.tree_module import Constant
from hierloss.methods._affine import Affine
from hierloss.methods._method import Method

MAX_LABELS = 256
_SCALE = 4.0  # the starting score of a typical row that lies along its weight vector


class AllVsAll(Method):
    """A hinge for each pair of labels on the rows of those two; the label with the most votes wins.

    A vote weighs its classifier's score, up to ±1: a classifier is often very sure about rows of
    a third label, on which it was never trained.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        size = len(tree.labels)
        if size > MAX_LABELS:
            raise ValueError(
                f"all_vs_all trains a classifier for each pair of labels and takes at most {MAX_LABELS} "
                f"labels, but this tree has {size:,}; use flat_ova or another method"
            )
        self._pairs = Constant(torch.triu_indices(size, size, 1, device="cpu"))
        self.duels = Affine(in_features, self._pairs.cpu.shape[1])

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Put each boundary midway between the two labels' means. A label without rows always loses."""
        sums, counts, length = self.duels.center_on(features, target, self.tree)
        first, second = self._pairs.on(sums.device)
        means, seen = sums / counts.clamp_min(1)[:, None], (counts > 0).float()
        weight = F.normalize(means[first] - means[second], dim=1) * _SCALE / length
        weight *= (seen[first] * seen[second])[:, None]
        self.duels.weight.copy_(weight)
        self.duels.bias.copy_(
            seen[first] - seen[second] - (weight * (means[first] + means[second])).sum(1) / 2
        )

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        labels, counted = self._labels(features, target)
        size = len(tables.labels)
        truth = torch.searchsorted(tables.labels, labels)[:, None]
        others = torch.arange(size - 1, device=features.device)
        others = others + (others >= truth)
        first, second = torch.minimum(truth, others), torch.maximum(truth, others)
        pairs = first * (2 * size - first - 1) // 2 + second - first - 1  # the order of `triu_indices`
        margins = self.duels(features).gather(1, pairs) * (others - truth).sign()
        return reduce_rows((1 - margins).relu().sum(1), counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        return self._tables(features.device).labels[self.label_logits(features).argmax(1)]

    def label_logits(self, features: Tensor) -> Tensor:
        votes = self.duels(features).clamp(-1, 1)
        first, second = (labels.expand_as(votes) for labels in self._pairs.on(votes.device))
        totals = votes.new_zeros(votes.shape[0], len(self._tables(features.device).labels))
        return totals.scatter_add(1, first, votes).scatter_add(1, second, -votes)
