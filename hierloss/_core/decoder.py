"""The cascade decoder."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from hierloss._core.checks import as_long, check_rows
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import Scores, check_scores, first_of
from hierloss._core.thresholds import Proposals, decide, theorem6_thresholds, tune_thresholds
from hierloss._core.tree_module import TreeModule


class CascadeDecoder(TreeModule):
    """The best node of the deepest level whose best score is above its threshold, else the root.

    It takes either form of scores that `CascadeHingeLoss` does and gives node ids. A tie goes to the
    smaller id. A level with a NaN among its scores abstains.

    Args:
        tree: The labels.
        thresholds: One number, or one per level. The default is Theorem 6's, which are cautious.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> tree.decode(CascadeDecoder(tree)(torch.tensor([[0.0, -1.0, 0.9, 0.2, -0.2]])))
    ['b']
    """

    thresholds: Tensor

    def __init__(
        self, tree: Hierarchy, *, thresholds: float | Sequence[float] | Tensor | None = None
    ) -> None:
        super().__init__(tree, fingerprint=True)
        values = theorem6_thresholds(tree) if thresholds is None else checked_thresholds(thresholds, tree)
        self.register_buffer("thresholds", values)
        labels_per_level = tree._tables.levels[tree._tables.labels].bincount(minlength=tree.height + 1)
        self._label_starts = (0, *accumulate(labels_per_level.tolist()))

    def forward(self, scores: Scores) -> Tensor:
        return self._decide(self._propose(scores))

    def tune(self, scores: Scores, target: Tensor, *, ignore_index: int = -100) -> Self:
        """Set the thresholds to minimise tree distance on these rows, which should be validation rows.

        On them the result is never worse than Theorem 6's thresholds.
        """
        return self.tune_batches([(scores, target)], ignore_index=ignore_index)

    def tune_batches(self, batches: Iterable[tuple[Scores, Tensor]], *, ignore_index: int = -100) -> Self:
        """`tune` on an iterable of `(scores, target)`, in O(rows · h) memory."""

        def proposals() -> Iterator[tuple[Proposals, Tensor]]:
            for scores, target in batches:
                proposed = self._propose(scores)
                check_rows(first_of(scores), as_long(target, "target"))
                yield proposed, target

        return self._tune(proposals(), ignore_index=ignore_index)

    @torch.no_grad()
    def _tune(self, batches: Iterable[tuple[Proposals, Tensor]], *, ignore_index: int = -100) -> Self:
        default = theorem6_thresholds(self.tree)
        self.thresholds.copy_(tune_thresholds(self.tree, batches, default, ignore_index=ignore_index))
        return self

    def _decide(self, proposals: Proposals) -> Tensor:
        return decide(proposals, self.thresholds.to(proposals.nodes.device, non_blocking=True))

    def _propose(self, scores: Scores) -> Proposals:
        check_scores(scores, self.tree)
        best = self._best_of_levels(scores) if isinstance(scores, Tensor) else [_best(u) for u in scores]
        return Proposals(torch.stack([u for u, _ in best], -1), torch.stack([node for _, node in best], -1))

    def _best_of_levels(self, scores: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Level j chooses between its own nodes and the best label above it, which is carried down."""
        tables = self._tables(scores.device)
        best, carried = [], None
        for j, (start, end) in enumerate(pairwise(self.tree._starts[1:])):
            first, last = self._label_starts[j : j + 2]
            if first < last:
                labels = tables.labels[first:last]
                score, index = _best(scores.index_select(-1, tables.label_columns[labels]))
                carried = _better(carried, (score, labels[index]))
            score, index = _best(scores[..., start:end])
            best.append(_better(carried, (score, index + start)))
        return best


def _best(scores: Tensor) -> tuple[Tensor, Tensor]:
    score, index = scores.detach().max(-1)
    return score, index


def _better(first: tuple[Tensor, Tensor] | None, second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    if first is None:
        return second
    return torch.maximum(first[0], second[0]), torch.where(second[0] > first[0], second[1], first[1])


def checked_thresholds(thresholds: float | Sequence[float] | Tensor, tree: Hierarchy) -> Tensor:
    """One threshold per level, as a new tensor."""
    values = torch.as_tensor(thresholds, dtype=torch.float32).detach()
    if values.shape not in ((), (tree.height,)) or values.isnan().any():
        raise ValueError(
            f"thresholds must be one number, or one for each of {tree.height} levels: {thresholds}"
        )
    return values.expand(tree.height).clone()
