"""The cascade decoder."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from hierloss._core.checks import check_width
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import Scores, columns_last, first_of
from hierloss._core.sums import take_columns
from hierloss._core.tables import Tables
from hierloss._core.thresholds import Proposals, decide, labelled, theorem6_thresholds, tune_thresholds
from hierloss._core.transfers import to_device
from hierloss._core.tree_module import Constant, TreeModule
from hierloss._core.wide import is_eager_cpu, row_max

Best = tuple[Tensor, Tensor]  # each row's best score, and where it is
# An accelerator takes all levels at once while that copies few scores. With more, its launches cost little.
_MOST_COLUMNS, _MOST_SCORES = 2**18, 2**24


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
        self.dim = dim
        is_small = tree.height * tree.num_scores <= _MOST_COLUMNS
        self._by_level = Constant(_columns_by_level(tables_of(tree))) if is_small else None

    def forward(self, scores: Scores) -> Tensor:
        proposals = self._propose(scores)
        return decide(proposals, to_device(self.thresholds, proposals.nodes.device), self.tree.root)

    def tune(self, scores: Scores, target: Tensor, *, ignore_index: int = -100) -> Self:
        """Set the thresholds to minimise tree distance on these rows, which should be validation rows.

        On them the result is never worse than Theorem 6's thresholds.
        """
        return self.tune_batches([(scores, target)], ignore_index=ignore_index)

    @torch.no_grad()
    def tune_batches(self, batches: Iterable[tuple[Scores, Tensor]], *, ignore_index: int = -100) -> Self:
        """`tune` on an iterable of `(scores, target)`, in O(rows · h) memory."""
        return self._fit(labelled(self._propose(x), target, self.tree, ignore_index) for x, target in batches)

    @torch.no_grad()
    def imitate(self, batches: Iterable[tuple[Scores, Tensor]]) -> Self:
        """Set the thresholds that come closest to another rule's answers, from `(scores, answers)`."""
        return self._fit((self._propose(scores), answers) for scores, answers in batches)

    def _fit(self, batches: Iterable[tuple[Proposals, Tensor]]) -> Self:
        self.thresholds.copy_(tune_thresholds(self.tree, batches, theorem6_thresholds(self.tree)))
        return self

    def _propose(self, scores: Scores) -> Proposals:
        if isinstance(scores, Proposals):
            check_width(scores.confidence, self.tree.height, "tree.height")
            return scores
        scores = columns_last(scores, self.dim, self.tree)
        tables = self._tables(first_of(scores).device)
        if not isinstance(scores, Tensor):
            levels = enumerate(map(row_max, scores), 1)
            return _stacked([(score, tables.down_to(j)[index]) for j, (score, index) in levels])

        if self._by_level and not (is_eager_cpu(scores) or torch.compiler.is_compiling()):
            columns = self._by_level.on(scores.device)
            if scores.shape[:-1].numel() * columns.numel() <= _MOST_SCORES:
                best, index = row_max(scores[..., columns])
                nodes = tables.column_nodes[columns].expand(*index.shape, -1)
                return Proposals(best, nodes.gather(-1, index[..., None]).squeeze(-1))

        def best_of(columns: Tensor | slice) -> Best:
            return row_max(
                scores[..., columns] if isinstance(columns, slice) else take_columns(scores, columns)
            )

        return best_of_levels(best_of, tables)


def best_of_levels(best_of: Callable[[Tensor | slice], Best], tables: Tables) -> Proposals:
    """Each level's best score and node, from among its own nodes and the labels on the levels above it.

    `best_of(columns)` gives each row's best score among some columns, and its place among them.
    """
    best, carried = [], None
    for j, (start, end) in enumerate(pairwise(tables.starts[1:])):
        first, last = tables.label_starts[j : j + 2]
        if first < last:
            labels = tables.labels_by_level[first:last]
            score, index = best_of(tables.label_columns[labels])
            carried = better_of(carried, (score, labels[index]))
        nodes = tables.by_level[start:end]
        score, index = best_of(slice(start, end) if tables.root == 0 else nodes)  # a slice needs no copy
        best.append(better_of(carried, (score, nodes[index])))
    return _stacked(best)


def _columns_by_level(tables: Tables) -> Tensor:
    """`[h, width]`: the columns that take part in each level, by node id. A short row repeats its last."""
    by_node = tables.column_nodes.argsort()
    rows = [by_node[takes_part[by_node]] for takes_part in tables.membership.T]
    width = max(map(len, rows))
    return torch.stack([torch.cat([row, row[-1].expand(width - len(row))]) for row in rows])


def _stacked(levels: list[Best]) -> Proposals:
    return Proposals(torch.stack([u for u, _ in levels], -1), torch.stack([node for _, node in levels], -1))


def better_of(first: Best | None, second: Best) -> Best:
    if first is None:
        return second
    wins = (second[0] > first[0]) | ((second[0] == first[0]) & (second[1] < first[1]))
    return torch.maximum(first[0], second[0]), torch.where(wins, second[1], first[1])


def checked_thresholds(thresholds: float | Sequence[float] | Tensor, tree: Hierarchy) -> Tensor:
    """One threshold per level, as a new tensor on the CPU."""
    values = torch.as_tensor(thresholds, dtype=torch.float32, device="cpu").detach()
    if values.shape not in ((), (tree.height,)) or values.isnan().any():
        raise ValueError(
            f"thresholds must be one number, or one for each of {tree.height} levels: {thresholds}"
        )
    return values.expand(tree.height).clone()
