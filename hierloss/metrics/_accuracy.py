"""How often answers are right, and how deep they go."""

from typing import Any, Literal

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss.metrics._metric import TreeMetric, checked_choice, checked_count, mean


class Accuracy(TreeMetric):
    """The share of answers that are exactly the truth.

    Args:
        tree: The labels.
        average: `"micro"` weighs rows alike; `"macro"` weighs alike the nodes that occur as a truth.
        ignore_index: A target whose rows do not count.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> Accuracy(tree, average="macro")(tree.encode(["a", "a", "b"]), tree.encode(["a", "a", "c"]))
    tensor(0.5000)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(
        self,
        tree: Hierarchy,
        *,
        average: Literal["micro", "macro"] = "micro",
        ignore_index: int | None = -100,
        **kwargs: Any,
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self.average = checked_choice(average, "average", "micro", "macro")
        self._add_counts(2, len(tree) if average == "macro" else 1, option=average)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        groups = target if self.average == "macro" else torch.zeros_like(target)
        self._counts.index_add_(1, groups, torch.stack([(preds == target) * counted, counted]))

    def compute(self) -> Tensor:
        hits, rows = self._counts
        return mean(mean(hits, rows).sum(), (rows > 0).sum())


class _RowMean(TreeMetric):
    """The mean of a whole number per row."""

    higher_is_better = True

    def _add(self, values: Tensor, counted: Tensor) -> None:
        self._counts.add_(torch.stack([values * counted, counted]).sum(1))

    def compute(self) -> Tensor:
        return mean(*self._counts)


class LevelAccuracy(_RowMean):
    """The share of rows whose answer and truth are the same node once both are cut at `level`.

    Args:
        tree: The labels.
        level: From 1 to the tree's height.
        ignore_index: A target whose rows do not count.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> LevelAccuracy(tree, level=1)(tree.encode(["d", "a"]), tree.encode(["c", "c"]))
    tensor(0.5000)
    """

    plot_upper_bound = 1.0

    def __init__(
        self, tree: Hierarchy, *, level: int, ignore_index: int | None = -100, **kwargs: Any
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self.level = checked_count(level, "level", tree.height, "the tree's height")
        self._add_counts(2, option=self.level)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        cut = self._tables.ancestors[:, self.level]
        self._add(cut[preds] == cut[target], counted)


class Correctness(_RowMean):
    """The share of rows whose answer is the truth or one of its ancestors, of which the root is one.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> Correctness(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
    tensor(0.5000)
    """

    plot_upper_bound = 1.0

    def __init__(self, tree: Hierarchy, *, ignore_index: int | None = -100, **kwargs: Any) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self._add_counts(2)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        tables = self._tables
        self._add(tables.ancestors[target, tables.levels[preds]] == preds, counted)


class MeanDepth(_RowMean):
    """The mean level of the answers, right or wrong; the root's is 0.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> MeanDepth(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
    tensor(1.5000)
    """

    def __init__(self, tree: Hierarchy, *, ignore_index: int | None = -100, **kwargs: Any) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self._add_counts(2)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        self._add(self._tables.levels[preds], counted)
