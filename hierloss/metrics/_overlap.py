"""Hierarchical precision, recall and F: how much of the two paths from the root is shared."""

from typing import Any, Literal

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.sums import sum_upward_
from hierloss._core.tables import common_level
from hierloss.metrics._metric import TreeMetric, checked_choice, mean


class _Overlap(TreeMetric):
    """(α + β) · shared / (α · answered + β · true), of nodes below the root, for `_weights` (α, β)."""

    higher_is_better = True
    plot_upper_bound = 1.0
    _weights: tuple[int, int]

    def __init__(
        self,
        tree: Hierarchy,
        *,
        average: Literal["micro", "samples", "nodes"] = "micro",
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self.average = checked_choice(average, "average", "micro", "samples", "nodes")
        shape = (3, len(tree)) if average == "nodes" else (2, 2 * tree.height + 1)
        self._add_counts(*shape, option=average)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        tables, (α, β) = self._tables, self._weights
        shared = common_level(tables.ancestors, tables.levels, preds, target)
        if self.average == "nodes":
            # Only where each path ends; `compute` carries the counts up to the ancestors.
            ends = torch.stack([tables.ancestors[target, shared], preds, target])
            self._counts.scatter_add_(1, ends, counted.expand_as(ends))
        else:
            # Rows are grouped by denominator, which keeps a mean of fractions in whole numbers.
            denominators = α * tables.levels[preds] + β * tables.levels[target]
            self._counts.index_add_(1, denominators, torch.stack([(α + β) * shared * counted, counted]))

    def compute(self) -> Tensor:
        α, β = self._weights
        if self.average == "nodes":
            counts = sum_upward_(self._counts.clone(), self._tables)
            shared, answered, true = counts[:, self._tables.by_level[1:]]
            scores = mean((α + β) * shared, α * answered + β * true)
            return _ratio(scores.sum(), (answered + true > 0).sum())
        numerators, rows = self._counts
        denominators = torch.arange(len(rows), device=rows.device)
        if self.average == "micro":
            return _ratio(numerators.sum(), (denominators * rows).sum())
        return _ratio(rows[0] + mean(numerators, denominators).sum(), rows.sum())


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 1.0)


class HierarchicalPrecision(_Overlap):
    """The share of the answer's path that is on the truth's. A root answer has precision 1.

    Args:
        tree: The labels.
        average: `"micro"` divides sums over rows, `"samples"` is the mean over rows, and `"nodes"` the
            mean over the nodes below the root that are on the path of some answer or truth.
        ignore_index: A target whose rows do not count.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> HierarchicalPrecision(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
    tensor(0.6667)
    """

    _weights = (1, 0)


class HierarchicalRecall(_Overlap):
    """The share of the truth's path that is on the answer's. A root truth has recall 1.

    It takes the arguments of `HierarchicalPrecision`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> HierarchicalRecall(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
    tensor(0.5000)
    """

    _weights = (0, 1)


class HierarchicalFScore(_Overlap):
    """The harmonic mean of hierarchical precision and recall, taken before any mean over rows or nodes.

    It takes the arguments of `HierarchicalPrecision`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> HierarchicalFScore(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
    tensor(0.5714)
    """

    _weights = (1, 1)
