"""Metrics for one label in a tree: of a row's answer, of its labels' logits, and the summary of a run."""

from typing import Any, Literal

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import common_level, sum_downward_, sum_upward_
from hierloss._core.targets import Classes
from hierloss._core.tree_module import Constant
from hierloss.metrics._metric import LogitMetric, TreeMetric, checked_choice, checked_count, mean

_BINS = 15
_ROWS_AT_ONCE = 2**16
MAX_NODES = 5_000
_MAX_NAMED = 60
_MAX_NAME = 32
_ONE = 2**30  # a row's error is counted in steps of 1 / _ONE


class Accuracy(TreeMetric):
    """The share of answers that are exactly the truth.

    Args:
        tree: The labels.
        average: `"micro"` weighs rows alike; `"macro"` weighs alike the nodes that occur as a truth.
        ignore_index: A target whose rows do not count.

    Examples:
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

    Examples:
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

    Examples:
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

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> MeanDepth(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
        tensor(1.5000)
    """

    def __init__(self, tree: Hierarchy, *, ignore_index: int | None = -100, **kwargs: Any) -> None:
        super().__init__(tree, ignore_index=ignore_index, **kwargs)
        self._add_counts(2)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        self._add(self._tables.levels[preds], counted)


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

    Examples:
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

    Examples:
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

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> HierarchicalPrecision(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
        tensor(0.6667)
    """

    _weights = (1, 0)


class HierarchicalRecall(_Overlap):
    """The share of the truth's path that is on the answer's. A root truth has recall 1.

    It takes the arguments of `HierarchicalPrecision`.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> HierarchicalRecall(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
        tensor(0.5000)
    """

    _weights = (0, 1)


class HierarchicalFScore(_Overlap):
    """The harmonic mean of hierarchical precision and recall, taken before any mean over rows or nodes.

    It takes the arguments of `HierarchicalPrecision`.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> HierarchicalFScore(tree)(tree.encode(["b", "d"]), tree.encode(["c", "c"]))
        tensor(0.5714)
    """

    _weights = (1, 1)


def summarize(tree: Hierarchy, preds: Tensor, target: Tensor) -> dict[str, float]:
    """Every single-number metric on node ids, of these rows alone: it never talks to other ranks."""
    metrics = {
        "tree_distance": TreeDistance(tree),
        "accuracy": Accuracy(tree),
        "macro_accuracy": Accuracy(tree, average="macro"),
        "correctness": Correctness(tree),
        "mean_depth": MeanDepth(tree),
        "precision": HierarchicalPrecision(tree),
        "recall": HierarchicalRecall(tree),
        "f1": HierarchicalFScore(tree),
        "f1_samples": HierarchicalFScore(tree, average="samples"),
        "f1_nodes": HierarchicalFScore(tree, average="nodes"),
    } | {f"accuracy_level_{j}": LevelAccuracy(tree, level=j) for j in range(1, tree.height + 1)}
    batches = [rows.cpu().flatten().split(_ROWS_AT_ONCE) for rows in (preds, target)]
    for metric in metrics.values():
        metric.distributed_available_fn = lambda: False
        for batch in zip(*batches, strict=True):
            metric.update(*batch)
    return {name: float(metric.compute()) for name, metric in metrics.items()}


def calibration_error(confidence: Tensor, correct: Tensor) -> float:
    """The expected calibration error in 15 bins of equal width. Rows of NaN confidence do not count."""
    rows, stated, right = confidence_bins(confidence, correct, _BINS)
    return float((stated - right).abs().sum() / rows.sum().clamp_min(1))


def confidence_bins(confidence: Tensor, correct: Tensor, bins: int) -> Tensor:
    """`[3, bins]`: the rows, summed confidence and correct rows of each equal stretch of 0 to 1."""
    answered = ~confidence.isnan().cpu()
    stated, right = confidence.cpu()[answered].double(), correct.cpu()[answered].double()
    index = (stated * bins).long().clamp(0, bins - 1)
    return stated.new_zeros(3, bins).index_add_(
        1, index, torch.stack([torch.ones_like(right), stated, right])
    )


class ConfusionMatrix(TreeMetric):
    """Counts `[n_j, n_j]` of rows by truth, then answer, once both are cut at `level`.

    Both axes hold every node of that level or less, in the order of their ids, so an answer that stops
    early has a column too. There may be 5,000 such nodes at most.

    Args:
        tree: The labels.
        level: From 1 to the tree's height.
        ignore_index: A target whose rows do not count.

    Examples:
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


class RankingError(LogitMetric):
    """The weighted share of label pairs in which the label farther from the truth has the higher logit.

    With truth y, the pair a, b weighs |d(y, a) − d(y, b)|, and a tie counts half. The result is the mean
    over rows: 0 for the best order, ½ for chance and 1 for the worst. `preds` is `[..., labels]`, in the
    order of `tree.labels`; NaN is −∞.

    Args:
        tree: The labels.
        ignore_index: A target whose rows do not count.
        classes: The node id of each logit, if they are not in the order of `tree.labels`.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
        >>> RankingError(tree)(torch.tensor([[1.0, 2.0, 0.0]]), tree.encode(["c"]))
        tensor(0.1667)
    """

    higher_is_better = False
    plot_upper_bound = 1.0

    def __init__(
        self,
        tree: Hierarchy,
        *,
        ignore_index: int | None = -100,
        classes: Classes | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tree, ignore_index=ignore_index, classes=classes, **kwargs)
        self._add_counts(2)

    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        # Over pairs, Σ (c_a − c_b) · sign(u_a − u_b) = Σ_a c_a · lead(u)_a. That is the weight in order
        # less the weight out of order, and with u = c it is the whole weight.
        closeness = self._closeness(target)
        whole = (closeness * _lead(closeness)).sum(1)
        agreement = (closeness * _lead(preds)).sum(1)
        error = torch.where(whole > 0, (1 - agreement / whole) / 2, 0).clamp(0, 1)
        self._counts.add_(torch.stack([(error * _ONE).round().long() * counted, counted]).sum(1))

    def _closeness(self, target: Tensor) -> Tensor:
        """`[rows, labels]`: −d(y, label), plus the constant that makes each row's least value 0."""
        tables = self._tables
        lengths = tables.lengths.double() if target.is_cpu or target.is_cuda else tables.lengths
        path = tables.ancestors[target]
        gains = (-lengths).repeat(len(target), 1).scatter_(1, path, lengths[path])
        closeness = sum_downward_(gains, tables)[:, tables.labels]
        return closeness - closeness.amin(1, keepdim=True)

    def compute(self) -> Tensor:
        return mean(*self._counts) / _ONE


def _lead(values: Tensor) -> Tensor:
    """For each entry, how many of its row are lower, less how many are higher."""
    ordered, order = values.contiguous().sort()
    lower, not_higher = (torch.searchsorted(ordered, ordered, right=right) for right in (False, True))
    return torch.empty_like(order).scatter_(1, order, lower + not_higher - values.shape[1])
