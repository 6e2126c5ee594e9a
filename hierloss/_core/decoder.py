"""The cascade decoder."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from hierloss._core.checks import as_long, check_rows, check_width
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import Scores, columns_last
from hierloss._core.tables import Tables
from hierloss._core.thresholds import Proposals, decide, theorem6_thresholds, tune_thresholds
from hierloss._core.tree_module import TreeModule
from hierloss._core.wide import row_max

Best = tuple[Tensor, Tensor]  # each row's best score, and where it is


class CascadeDecoder(TreeModule):
    """The best node of the deepest level whose best score is above its threshold, else the root.

    It takes either form of scores that `CascadeHingeLoss` does, or what `functional.blocked_proposals`
    gives, and answers with node ids. A tie goes to the smaller id. A level with a NaN abstains.

    Args:
        tree: The labels.
        thresholds: One number, or one per level. The default is Theorem 6's, which are cautious.
        dim: The dimension of the columns; 1 for scores `[batch, columns, height, width]`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> tree.decode(CascadeDecoder(tree)(torch.tensor([[0.0, -1.0, 0.9, 0.2, -0.2]])))
    ['b']
    """

    thresholds: Tensor

    def __init__(
        self, tree: Hierarchy, *, thresholds: float | Sequence[float] | Tensor | None = None, dim: int = -1
    ) -> None:
        super().__init__(tree, fingerprint=True)
        values = theorem6_thresholds(tree) if thresholds is None else checked_thresholds(thresholds, tree)
        self._add_buffer("thresholds", values)
        self._label_starts, self.dim = label_starts(tree), dim

    def forward(self, scores: Scores) -> Tensor:
        proposals = self._propose(scores)
        return decide(proposals, self.thresholds.to(proposals.nodes.device, non_blocking=True))

    def tune(self, scores: Scores, target: Tensor, *, ignore_index: int = -100) -> Self:
        """Set the thresholds to minimise tree distance on these rows, which should be validation rows.

        On them the result is never worse than Theorem 6's thresholds.
        """
        return self.tune_batches([(scores, target)], ignore_index=ignore_index)

    @torch.no_grad()
    def tune_batches(self, batches: Iterable[tuple[Scores, Tensor]], *, ignore_index: int = -100) -> Self:
        """`tune` on an iterable of `(scores, target)`, in O(rows · h) memory."""

        def proposals() -> Iterator[tuple[Proposals, Tensor]]:
            for scores, target in batches:
                proposed = self._propose(scores)
                check_rows(proposed.confidence, as_long(target, "target"))
                yield proposed, target

        default = theorem6_thresholds(self.tree)
        self.thresholds.copy_(tune_thresholds(self.tree, proposals(), default, ignore_index=ignore_index))
        return self

    def _propose(self, scores: Scores) -> Proposals:
        if isinstance(scores, Proposals):
            check_width(scores.confidence, self.tree.height, "tree.height")
            return scores
        scores = columns_last(scores, self.dim, self.tree)
        if not isinstance(scores, Tensor):
            return _stacked([row_max(u) for u in scores])

        def best_of(columns: Tensor | slice) -> Best:
            return row_max(
                scores[..., columns] if isinstance(columns, slice) else scores.index_select(-1, columns)
            )

        return best_of_levels(
            best_of, self._tables(scores.device), self.tree.level_starts, self._label_starts
        )


def best_of_levels(
    best_of: Callable[[Tensor | slice], Best],
    tables: Tables,
    starts: Sequence[int],
    label_starts: Sequence[int],
) -> Proposals:
    """Each level's best score and node, from among its own nodes and the labels on the levels above it.

    `best_of(columns)` gives each row's best score among some columns, and its place among them.
    """
    best, carried = [], None
    for j, (start, end) in enumerate(pairwise(starts[1:])):
        first, last = label_starts[j : j + 2]
        if first < last:
            labels = tables.labels[first:last]
            score, index = best_of(tables.label_columns[labels])
            carried = better_of(carried, (score, labels[index]))
        score, index = best_of(slice(start, end))
        best.append(better_of(carried, (score, index + start)))
    return _stacked(best)


def label_starts(tree: Hierarchy) -> list[int]:
    """Where each level begins in `tree.labels`."""
    return torch.searchsorted(tables_of(tree).labels, torch.tensor(tree.level_starts, device="cpu")).tolist()


def _stacked(levels: list[Best]) -> Proposals:
    return Proposals(torch.stack([u for u, _ in levels], -1), torch.stack([node for _, node in levels], -1))


def better_of(first: Best | None, second: Best) -> Best:
    if first is None:
        return second
    return torch.maximum(first[0], second[0]), torch.where(second[0] > first[0], second[1], first[1])


def checked_thresholds(thresholds: float | Sequence[float] | Tensor, tree: Hierarchy) -> Tensor:
    """One threshold per level, as a new tensor on the CPU."""
    values = torch.as_tensor(thresholds, dtype=torch.float32, device="cpu").detach()
    if values.shape not in ((), (tree.height,)) or values.isnan().any():
        raise ValueError(
            f"thresholds must be one number, or one for each of {tree.height} levels: {thresholds}"
        )
    return values.expand(tree.height).clone()
