"""Metrics of sets of labels. Answers and targets are `[..., len(graph) - 1]`, as from `encode_sets`."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from hierloss._core.graph import LabelGraph, as_graph
from hierloss._core.hierarchy import Hierarchy, graph_ids
from hierloss._core.tensors import as_tensor, checked_nodes, require
from hierloss._core.tree_module import Constant
from hierloss.metrics._metric import checked_choice, checked_count, mean
from hierloss.metrics._trees import top_columns

Graph = LabelGraph | Hierarchy
Nodes = Tensor | Sequence[int]
_ONE = 2**24  # a row's share is counted in steps of 1 / _ONE


class _SetMetric(Metric):
    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(self, graph: Graph, ignore_nodes: Nodes, option: object = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.graph = as_graph(graph)
        ignored = checked_nodes(torch.as_tensor(ignore_nodes, dtype=torch.long, device="cpu"), len(graph))
        ignored = graph_ids(ignored, graph) if isinstance(graph, Hierarchy) else ignored
        counted = torch.ones(len(graph), dtype=torch.bool, device="cpu").index_fill(0, ignored, False)
        self._columns = Constant(counted[1:].nonzero()[:, 0])
        # As for the metrics of trees, the name of the state keeps a MetricCollection from merging it.
        identity = type(self).__qualname__, self.graph.fingerprint, ignored.tolist(), option
        self._name = "state_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    @property
    def _state(self) -> Any:
        return getattr(self, self._name)

    def _rows(self, preds: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both with two dimensions and the columns that count; the target as bool."""
        width = len(self.graph) - 1
        if as_tensor(preds).shape != as_tensor(target).shape or preds.shape[-1:] != (width,):
            raise ValueError(
                f"preds and target must both have the shape [..., {width}], a column for each node but the "
                f"root; got {list(preds.shape)} and {list(target.shape)}"
            )
        columns = self._columns.on(preds.device)
        return preds.detach().reshape(-1, width)[:, columns], _members(target.reshape(-1, width)[:, columns])

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot a value or a sequence of them, by default `compute()`. Returns the figure and the axes."""
        return self._plot(val, ax)


class _NodeCounts(_SetMetric):
    """Three counts for each node: the rows with it in both sets, those with it in just one, and all rows."""

    def __init__(self, graph: Graph, ignore_nodes: Nodes, option: object = None, **kwargs: Any) -> None:
        super().__init__(graph, ignore_nodes, option, **kwargs)
        self.add_state(self._name, torch.zeros(3, len(self._columns.cpu), dtype=torch.long), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count a batch of answers, as from `GraphDecoder`."""
        preds, target = self._rows(preds, target)
        preds = _members(preds)
        self._state.add_(torch.stack([preds & target, preds ^ target, torch.ones_like(target)]).sum(1))


class SetDistance(_NodeCounts):
    """The mean weight of the nodes that are in just one of answer and truth.

    For one label in a tree it is the tree distance.

    Args:
        graph: The labels: a `LabelGraph` or a `Hierarchy`.
        ignore_nodes: The ids of nodes that do not count.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c"])
        >>> SetDistance(tree)(tree.encode_sets([["a", "b"]]), tree.encode_sets([["c"]]))
        tensor(2.)
    """

    higher_is_better = False

    def __init__(self, graph: Graph, *, ignore_nodes: Nodes = (), **kwargs: Any) -> None:
        super().__init__(graph, ignore_nodes, **kwargs)

    def compute(self) -> Tensor:
        _, apart, rows = self._state.cpu().double()
        distance = mean(apart, rows) @ self.graph.lengths[1:][self._columns.cpu].double()
        return distance.float().to(self._state.device)


class SetF1(_NodeCounts):
    """F1 over the nodes, as the Micro-F1 and Macro-F1 of text-classification papers.

    Args:
        graph: The labels: a `LabelGraph` or a `Hierarchy`.
        average: `"micro"` pools all nodes. `"macro"` is the mean over all nodes, in which one that is in
            no answer and no truth has 0, as in scikit-learn.
        ignore_nodes: The ids of nodes that do not count.
    """

    def __init__(
        self, graph: Graph, *, average: str = "micro", ignore_nodes: Nodes = (), **kwargs: Any
    ) -> None:
        super().__init__(graph, ignore_nodes, average, **kwargs)
        self.average = checked_choice(average, "average", "micro", "macro")

    def compute(self) -> Tensor:
        both, apart, _ = self._state.sum(1, keepdim=True) if self.average == "micro" else self._state
        return mean(2 * both, 2 * both + apart).mean()


class MicroAveragePrecision(_SetMetric):
    """Micro AU(PRC): the average precision of scores over all pairs of a row and a node. It keeps them all.

    Args:
        graph: The labels: a `LabelGraph` or a `Hierarchy`.
        ignore_nodes: The ids of nodes that do not count, such as the Gene Ontology's three top terms.
    """

    def __init__(self, graph: Graph, *, ignore_nodes: Nodes = (), **kwargs: Any) -> None:
        super().__init__(graph, ignore_nodes, **kwargs)
        self.add_state(self._name, [], "cat")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Keep a batch of scores or probabilities."""
        preds, target = self._rows(preds, target)
        self._state.append(torch.stack([_ranked(preds), target.float()], 2).flatten(0, 1))

    def compute(self) -> Tensor:
        scores, hits = (dim_zero_cat(self._state).cpu() if len(self._state) else torch.zeros(0, 2)).T
        found = scores[hits > 0].sort().values
        # At a true pair's score, the precision is the true pairs that reach it over all that do.
        reached = torch.searchsorted(found, scores.contiguous(), right=True).bincount(
            minlength=len(found) + 1
        )
        true = len(found) - torch.searchsorted(found, found)
        precision = true.double() / reached.flip(0).cumsum(0).flip(0)[1:]
        return (precision.sum() / max(len(found), 1)).float().to(self.device)


class _AtK(_SetMetric):
    """The mean over the rows of a figure of the `k` nodes with the highest scores. Ties go by id."""

    def __init__(self, graph: Graph, *, k: int, ignore_nodes: Nodes = (), **kwargs: Any) -> None:
        super().__init__(graph, ignore_nodes, k, **kwargs)
        self.k = checked_count(k, "k", len(self._columns.cpu), "the number of nodes that count")
        self.add_state(self._name, torch.zeros(2, dtype=torch.long), "sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count a batch of scores or probabilities."""
        preds, target = self._rows(preds, target)
        hits = target.gather(1, top_columns(_ranked(preds), self.k))
        self._state.add_(torch.stack(self._counts(hits, target.sum(1))).sum(1))

    def _counts(self, hits: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's part in the figure's numerator and in its denominator, as whole numbers."""
        raise NotImplementedError

    def compute(self) -> Tensor:
        return mean(*self._state)


class PrecisionAtK(_AtK):
    """The share of a row's `k` nodes with the highest scores that are in its set. Ties go by id.

    Args:
        graph: The labels: a `LabelGraph` or a `Hierarchy`.
        k: From 1 to the number of nodes that count.
        ignore_nodes: The ids of nodes that do not count.
    """

    def _counts(self, hits: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        return hits.sum(1), torch.full_like(sizes, self.k)


class RecallAtK(_AtK):
    """The share of a row's set that is among its `k` nodes with the highest scores; 0 for an empty set.

    Its arguments are those of `PrecisionAtK`.
    """

    def _counts(self, hits: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        return hits.sum(1) * _ONE // sizes.clamp_min(1), torch.full_like(sizes, _ONE)


class NdcgAtK(_AtK):
    """nDCG of a row's `k` nodes with the highest scores, where those in its set are relevant.

    A hit at rank r gains 1 / log₂(r + 1), and the sum is divided by that of the best order. An empty set
    has 0. Its arguments are those of `PrecisionAtK`.
    """

    def _counts(self, hits: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        return (ndcg(hits, sizes) * _ONE).round().long(), torch.full_like(sizes, _ONE)


def ndcg(hits: Tensor, sizes: Tensor) -> Tensor:
    """Each row's nDCG, from the mask `[rows, k]` of its hits by rank and the size of its set."""
    ranks = torch.arange(hits.shape[1], device=hits.device)
    gains = 1 / (ranks + 2).log2()
    return (hits * gains).sum(1) / ((ranks < sizes[:, None]) * gains).sum(1).clamp_min(1)


def _members(sets: Tensor) -> Tensor:
    if sets.dtype != torch.bool:
        require((sets == 0) | (sets == 1), sets, "is not 0 or 1; sets come from encode_sets or GraphDecoder")
    return sets.bool()


def _ranked(scores: Tensor) -> Tensor:
    return scores.float().masked_fill(scores.isnan(), -torch.inf)
