"""Scores into answers: the cascade's rule and its thresholds, and Theorem 1's rule for probabilities."""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import Scores, columns_last, first_of
from hierloss._core.tables import Tables, common_level, sum_downward_, sum_upward_, take_columns
from hierloss._core.targets import Classes, checked_classes, checked_target
from hierloss._core.tensors import (
    at_least_float32,
    check_rows,
    check_width,
    is_eager_cpu,
    require,
    row_max,
    to_device,
)
from hierloss._core.tree_module import Constant, TreeModule

Best = tuple[Tensor, Tensor]  # each row's best score, and where it is
# An accelerator takes all levels at once while that copies few scores. With more, its launches cost little.
_MOST_COLUMNS, _MOST_SCORES = 2**18, 2**24


class Proposals(NamedTuple):
    """What each level would answer, and how sure it is; both `[..., h]`."""

    confidence: Tensor
    nodes: Tensor


def decide(proposals: Proposals, thresholds: Tensor, root: int) -> Tensor:
    """The node of the deepest level whose confidence is above its threshold, else the root."""
    return deepest(proposals.confidence > thresholds, F.pad(proposals.nodes, (1, 0), value=root))


def deepest(confident: Tensor, values: Tensor) -> Tensor:
    """Each row's value at its deepest confident level. `values` has one more, for the root."""
    levels = torch.arange(values.shape[-1], device=values.device)
    chosen = (F.pad(confident.long(), (1, 0)) * levels).amax(-1, keepdim=True)
    return values.gather(-1, chosen).squeeze(-1)


def theorem6_thresholds(tree: Hierarchy) -> Tensor:
    """τ_j = (α_j − β_j) / (α_j + β_j).

    α_j is the diameter of the tree cut at level j, and β_j the longest edge into level j. The paper
    takes α_j over the nodes at level j alone, which breaks its bound on uneven trees.
    """
    tables, thresholds = tables_of(tree), []
    lengths = tables.lengths.double()
    depths = sum_downward_(lengths[None].clone(), tables)[0]
    for level in range(1, tree.height + 1):
        nodes = tables.down_to(level)
        farthest = nodes[depths[nodes].argmax()]  # from the root, and so one end of a longest path
        forks = tables.ancestors[nodes, common_level(tables.ancestors, tables.levels, nodes, farthest)]
        α = (depths[farthest] + depths[nodes] - 2 * depths[forks]).max()
        β = lengths[tables.at(level)].max()
        thresholds.append(float((α - β) / (α + β)))
    return torch.tensor(thresholds, dtype=torch.float32, device="cpu")


def labelled(
    proposals: Proposals, target: Tensor, tree: Hierarchy, ignore_index: int
) -> tuple[Proposals, Tensor]:
    """The rows that count, with their checked targets."""
    nodes, counted = checked_target(target, tree, ignore_index, any_node=True)
    check_rows(proposals.confidence, target)
    return Proposals(proposals.confidence[counted], proposals.nodes[counted]), nodes[counted]


def tune_thresholds(tree: Hierarchy, batches: Iterable[tuple[Proposals, Tensor]], default: Tensor) -> Tensor:
    """Thresholds with a low tree distance on `(proposals, target)` batches, never above `default`'s.

    Only a confidence and a cost per row and level are kept. The search starts from the best threshold
    that all levels share, and from `default`, and moves one level at a time to its exact optimum.
    """
    confidences, costs = [], []
    for (confidence, nodes), target in batches:
        answers = F.pad(nodes, (1, 0), value=tree.root)
        confidences.append(confidence.detach().float().nan_to_num(-torch.inf, 1e30, -torch.inf).cpu())
        costs.append(tree.distance(answers, target[:, None]).cpu().double())
    if not sum(map(len, costs)):
        raise ValueError("there are no rows to tune the thresholds on")
    confidence, cost = torch.cat(confidences), torch.cat(costs)
    default = default.float().cpu()
    starts = [_best_shared(confidence, cost, default), default]
    found = [_descend(confidence, cost, start) for start in starts]
    return min(found, key=lambda thresholds: float(deepest(confidence > thresholds, cost).sum()))


def _best_shared(confidence: Tensor, cost: Tensor, default: Tensor) -> Tensor:
    # Under one threshold, level j or a deeper one answers wherever the best of them clears it.
    best_below = confidence.flip(1).cummax(1).values.flip(1)
    shared = _best_cut(best_below.flatten(), cost.diff().flatten(), default.mean())
    return shared.repeat(len(default))


def _descend(confidence: Tensor, cost: Tensor, thresholds: Tensor) -> Tensor:
    thresholds = thresholds.clone()
    while True:
        before = thresholds.clone()
        for j in reversed(range(len(thresholds))):
            confident = confidence > thresholds
            rows = ~confident[:, j + 1 :].any(1)
            otherwise = deepest(confident[rows, :j], cost[rows, : j + 1])
            thresholds[j] = _best_cut(confidence[rows, j], cost[rows, j + 1] - otherwise, thresholds[j])
        if torch.equal(before, thresholds):
            return thresholds


def _best_cut(confidence: Tensor, extra_cost: Tensor, current: Tensor) -> Tensor:
    """The τ that minimises the sum of `extra_cost` where `confidence > τ`; `current` unless one is better."""
    usable = confidence > -torch.inf
    values, groups = confidence[usable].unique(return_inverse=True)
    if not len(values):
        return current
    sums = extra_cost.new_zeros(len(values) + 1).index_add_(0, groups, extra_cost[usable])
    totals = sums.flip(0).cumsum(0).flip(0)  # totals[k]: the cost of answering from values[k] upward
    below = torch.cat([values[:1] - 1 - values[:1].abs(), values])
    above = torch.cat([values, values[-1:]])
    middle = (below + above) / 2
    cuts = torch.where(middle < above, middle, below)
    best = totals <= totals.min() + 1e-9 * extra_cost.abs().max()
    if best[(values <= current).sum()]:
        return current
    return cuts[best][(cuts[best] - current).abs().argmin()]


class CascadeDecoder(TreeModule):
    """The best node of the deepest level whose best score is above its threshold, else the root.

    It takes either form of scores that `CascadeHingeLoss` does, or what `functional.blocked_proposals`
    gives, and answers with node ids. A tie goes to the smaller id. A level with a NaN abstains.

    Args:
        tree: The labels.
        thresholds: One number, or one per level. The default is Theorem 6's, which are cautious.
        dim: The dimension of the columns; 1 for scores `[batch, columns, height, width]`.

    Examples:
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


class MajorityDecoder(TreeModule):
    """The deepest node whose subtree has a probability above ½, which minimises expected tree distance.

    It takes probabilities `[..., classes]` from any model and gives node ids. A row of NaN gives the root.

    Args:
        tree: The labels.
        classes: The node id of each column, if they are not `tree.labels`. A tree from
            `Hierarchy.from_classes` needs none.

    Examples:
        >>> tree = Hierarchy.from_classes(["b > c", "b > d", "a"])
        >>> tree.decode(MajorityDecoder(tree)(torch.tensor([[0.3, 0.3, 0.4]])))
        ['b']
    """

    def __init__(self, tree: Hierarchy, *, classes: Classes | None = None) -> None:
        super().__init__(tree)
        self._classes = Constant(checked_classes(classes, tree, "the probabilities"))

    def forward(self, probabilities: Tensor) -> Tensor:
        check_width(probabilities, len(self._classes.cpu), "one probability per class")
        rows = probabilities.detach().reshape(-1, probabilities.shape[-1])
        if not torch.compiler.is_exporting():
            require(~(rows < 0), rows, "is no probability; apply softmax to logits first")
            totals = rows.sum(1, dtype=at_least_float32(rows.dtype))
            require(~(totals > 1.02), totals, "is the sum of a row of probabilities, which must not exceed 1")
        tables = self._tables(rows.device)
        mass = subtree_probabilities(rows, self._classes.on(rows.device), tables)
        return majority_node(mass, tables).view(probabilities.shape[:-1])


def subtree_probabilities(rows: Tensor, classes: Tensor, tables: Tables) -> Tensor:
    """`[rows, n]`: each node's sum of the probabilities of the `classes` in its subtree."""
    rows = rows.to(at_least_float32(rows.dtype))
    mass = rows.new_zeros(rows.shape[0], tables.starts[-1]).scatter_add(1, classes.expand_as(rows), rows)
    return sum_upward_(mass, tables)


def majority_node(mass: Tensor, tables: Tables) -> Tensor:
    """Each row's deepest node with a probability above ½. Those lie on one path: it is the last by level."""
    return tables.by_level[torch.where(mass > 0.5, tables.ranks.int(), 0).amax(-1).long()]
