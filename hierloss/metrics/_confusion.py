"""Which nodes of a level are taken for which."""

from typing import Any

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss.metrics._metric import TreeMetric, checked_count

MAX_NODES = 5_000
_MAX_NAMED = 60
_MAX_NAME = 32


class ConfusionMatrix(TreeMetric):
    """Counts `[n_j, n_j]` of rows by truth, then answer, once both are cut at `level`.

    Both axes hold every node of that level or less, in the order of their ids, so an answer that stops
    early has a column too. There may be 5,000 such nodes at most.

    Args:
        tree: The labels.
        level: From 1 to the tree's height.
        ignore_index: A target whose rows do not count.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> ConfusionMatrix(tree, level=1)(tree.encode(["a", "d", ()]), tree.encode(["c", "c", "a"]))
    tensor([[0, 0, 0],
            [1, 0, 0],
            [0, 1, 1]])
    """

    def __init__(
        self, tree: Hierarchy, *, level: int, ignore_index: int | None = -100, **kwargs: Any
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self.level = checked_count(level, "level", tree.height, "the tree's height")
        size = tree.level_starts[self.level + 1]
        if size > MAX_NODES:
            raise ValueError(
                f"the tree has {size:,} nodes down to level {level}, and a confusion matrix holds "
                f"{MAX_NODES:,} at most; choose a shallower level, or use LevelAccuracy"
            )
        self._add_counts(size, size, option=self.level)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        truths, answers = (self._tables.classes_at(self.level, nodes) for nodes in (target, preds))
        self._counts.view(-1).index_add_(0, truths * len(self._counts) + answers, counted)

    def compute(self) -> Tensor:
        return self._counts

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw a matrix, by default `compute()`, shaded by each truth's share of its rows.

        Nodes that never occur are left out. Returns the figure and the axes.
        """
        from matplotlib import pyplot as plt

        counts = (self.compute() if val is None else val).cpu()
        shown = ((counts.sum(0) + counts.sum(1) > 0) | ~counts.any()).nonzero()[:, 0]
        counts = counts[shown][:, shown]
        shares = counts / counts.sum(1, keepdim=True).clamp_min(1)
        if ax is None:
            side = 4.5 + min(len(shown), _MAX_NAMED) / 6
            _, ax = plt.subplots(figsize=(side + 1, side), layout="constrained")
        image = ax.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1)
        ax.figure.colorbar(image, ax=ax, shrink=0.7, label="Share of the truth's rows")
        ax.set(xlabel="Answer", ylabel="Truth", title=f"Level {self.level}", xticks=[], yticks=[])
        if len(shown) <= _MAX_NAMED:
            paths = self.tree.decode(tables_of(self.tree).down_to(self.level)[shown])
            names = [_tail(path) or "(root)" for path in paths]
            ax.set_xticks(range(len(names)), names, rotation=90, fontsize=8, parse_math=False)
            ax.set_yticks(range(len(names)), names, fontsize=8, parse_math=False)
        if len(shown) <= _MAX_NAMED // 2:
            for row, column in torch.nonzero(counts).tolist():
                color = "white" if shares[row, column] > 0.5 else "black"
                ax.text(column, row, int(counts[row, column]), ha="center", va="center", size=7, color=color)
        return ax.figure, ax


def _tail(path: str) -> str:
    return path if len(path) <= _MAX_NAME else "…" + path[1 - _MAX_NAME :]
