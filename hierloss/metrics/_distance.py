"""How far answers are from the truth."""

from typing import Any

import torch
from torch import Tensor

from hierloss._core.classes import Classes
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tree_module import Constant
from hierloss.metrics._metric import LogitMetric, TreeMetric, checked_count


class _Distance(TreeMetric):
    """Counts the edges of each distinct length between answers and truths, and last the answers."""

    higher_is_better = False

    def _add_edge_counts(self, option: object = None) -> None:
        self._lengths, length_ids = tables_of(self.tree).lengths.double().unique(return_inverse=True)
        self._length_ids = Constant(length_ids)
        self._add_counts(len(self._lengths) + 1, option=option)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        tables = self._tables
        ends = torch.stack([preds, target])
        paths = tables.ancestors[ends]
        on_path = torch.arange(self.tree.height + 1, device=ends.device) <= tables.levels[ends, None]
        crossed = (on_path & (paths[0] != paths[1])) * counted[:, None]
        self._counts.index_add_(0, self._length_ids.on(paths.device)[paths].flatten(), crossed.flatten())
        self._counts[-1:].add_(counted.sum())

    def compute(self) -> Tensor:
        counts = self._counts.cpu().double()
        return (counts[:-1] @ self._lengths / counts[-1].clamp_min(1)).float().to(self._counts.device)


class TreeDistance(_Distance):
    """The mean length of the path between answer and truth.

    Args:
        tree: The labels.
        ignore_index: A target whose rows do not count.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> TreeDistance(tree)(tree.encode(["b", "a"]), tree.encode(["c", "c"]))
    tensor(2.)
    """

    def __init__(self, tree: Hierarchy, *, ignore_index: int | None = -100, **kwargs: Any) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self._add_edge_counts()


class TreeDistanceAtK(LogitMetric, _Distance):
    """The mean tree distance between the truth and each of the `k` labels with the highest logits.

    `preds` is `[..., labels]`, in the order of `tree.labels`. A tie goes to the smaller id; NaN is −∞.

    Args:
        tree: The labels.
        k: From 1 to the number of labels.
        ignore_index: A target whose rows do not count.
        classes: The node id of each logit, if they are not in the order of `tree.labels`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> TreeDistanceAtK(tree, k=2)(torch.tensor([[0.0, 2.0, 1.0]]), tree.encode(["c"]))
    tensor(1.)
    """

    def __init__(
        self,
        tree: Hierarchy,
        *,
        k: int,
        ignore_index: int | None = -100,
        classes: Classes | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, classes=classes, **kwargs)
        self.k = checked_count(k, "k", len(tables_of(tree).labels), "the number of labels")
        self._add_edge_counts(self.k)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        best = self._tables.labels[top_columns(preds, self.k)]
        super()._count(best.T.flatten(), target.repeat(self.k), counted.repeat(self.k))


def top_columns(logits: Tensor, k: int) -> Tensor:
    """The columns of the `k` highest logits. `topk` alone breaks ties differently on each device."""
    width = logits.shape[1]
    cut = logits.topk(k).values[:, -1:]
    earliness = torch.arange(width, 0, -1, device=logits.device, dtype=torch.int32)
    return torch.where(logits > cut, width + 1, earliness * (logits == cut)).topk(k).indices
