"""A head, two losses and a decoder for sets of labels."""

import math
from itertools import pairwise
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.graph import LabelGraph, as_graph
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.tensors import as_tensor, at_least_float32, check_width, require
from hierloss._core.tree_module import Constant, LabelModule

Reduction = Literal["mean", "sum", "none"]
_COLUMNS = "one for each node but the root"


class Order:
    """Lowers each node's score to the least among its ancestors', in one pass over the edges.

    The edges are taken in steps, each of one level's first, second… parents, so no node is twice in a step.
    """

    def __init__(self, graph: LabelGraph) -> None:
        with torch.device("cpu"):
            edges = graph.edges
            edges = edges[edges[:, 0] > 0]
            children = edges[:, 1].contiguous()
            turn = torch.arange(len(edges)) - torch.searchsorted(children, children)
            steps, order = (graph.levels[children] * len(graph) + turn).sort(stable=True)
            self.edges = Constant((edges[order] - 1).T.contiguous())  # as columns
            self._spans = list(
                pairwise([0, *steps.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()])
            )

    def __call__(self, scores: Tensor) -> Tensor:
        """`[..., n - 1]`. The gradient of a lowered score goes to the node that it came from."""
        flat, edges = scores.reshape(-1, scores.shape[-1]), self.edges.on(scores.device)
        least = flat.detach().T.clone(memory_format=torch.contiguous_format)  # a row for each node is quicker
        tracks = scores.requires_grad or torch.compiler.is_compiling()
        if tracks:
            columns = torch.arange(len(least), device=least.device, dtype=torch.int32)
            source = torch.zeros_like(least, dtype=torch.int32) + columns[:, None]
        for start, end in self._spans:
            parents, children = edges[0, start:end], edges[1, start:end]
            above, own = least.index_select(0, parents), least.index_select(0, children)
            least[children] = torch.minimum(above, own)
            if tracks:
                inherited, kept = source.index_select(0, parents), source.index_select(0, children)
                source[children] = kept + (inherited - kept) * ((above < own) | above.isnan())
        return (flat.gather(1, source.T.long()) if tracks else least.T).reshape(scores.shape)


class GraphModule(LabelModule):
    """A module with a graph, or with a tree in its place."""

    def __init__(self, graph: LabelGraph | Hierarchy, *, fingerprint: bool = False) -> None:
        labels = as_graph(graph)
        super().__init__(labels, fingerprint=fingerprint)
        self.graph, self._width = labels, len(labels) - 1


class GraphHead(GraphModule):
    """Maps features `[..., in_features]` to scores `[..., len(graph) - 1]`, with no node above a parent.

    A node's score is the least of an affine score of its own and those of its ancestors. The best scores
    of either loss are in that order anyway, so both stay consistent.

    Args:
        in_features: The width of the features.
        graph: The labels: a `LabelGraph` or a `Hierarchy`.

    Examples:
        >>> graph = LabelGraph.from_edges([("all", "Pet"), ("all", "Bird"), ("Pet", "Hen"), ("Bird", "Hen")])
        >>> head, target = GraphHead(8, graph), graph.encode_sets([["Hen"], ["Pet"]])
        >>> GraphHingeLoss(graph)(head(torch.randn(2, 8)), target).backward()
    """

    def __init__(self, in_features: int, graph: LabelGraph | Hierarchy) -> None:
        super().__init__(graph, fingerprint=True)
        self.in_features, self._order = in_features, Order(self.graph)
        self._edges = self._order.edges  # a module moves the constants that are its attributes
        self._levels = Constant(self.graph.levels[1:])
        self.weight = nn.Parameter(torch.empty(self._width, in_features))
        self.bias = nn.Parameter(torch.empty(self._width))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """A node starts below its parents, so that its own weights get the gradient."""
        super().reset_parameters()
        bound = 0.1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.weight, -bound, bound)
        self.bias.copy_(-self._levels.cpu.float().sqrt())

    @torch.no_grad()
    def initialize(self, target: Tensor) -> Self:
        """Start each bias at the log-odds of its node among the training rows' sets, `[rows, n - 1]`."""
        rows = _checked_target(target, self._width).reshape(-1, self._width)
        self.bias.copy_(((rows.sum(0, dtype=torch.float32) + 0.2) / (len(rows) + 1)).logit())
        return self

    @torch.no_grad()
    def copy_nodes(self, old: Self, sources: Tensor) -> None:
        """Take over the weights of a head on another graph. `sources` has each node's id there, or -1."""
        kept = (sources[1:] > 0).nonzero()[:, 0]
        for mine, theirs in ((self.weight, old.weight), (self.bias, old.bias)):
            mine[kept.to(mine.device)] = theirs.cpu()[sources[1:][kept] - 1].to(mine.device)

    def forward(self, features: Tensor) -> Tensor:
        return self.ordered(self.unordered(features))

    def unordered(self, features: Tensor) -> Tensor:
        """The affine scores. A loss on these trains every node on every row, whatever its parents say."""
        check_width(features, self.in_features, "in_features")
        self._check_filled()
        return F.linear(features, self.weight, self.bias)

    # What follows is not public. The last three are for a `Search`.

    def ordered(self, scores: Tensor) -> Tensor:
        return self._order(scores)

    label_logits = unordered

    def label_vectors(self, columns: Tensor | None = None) -> Tensor:
        return self.weight if columns is None else F.embedding(columns, self.weight, sparse=True)

    def centered(self, features: Tensor) -> Tensor:
        return features

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.graph!r}"


class _GraphLoss(GraphModule):
    def __init__(self, graph: LabelGraph | Hierarchy, *, reduction: Reduction = "mean") -> None:
        super().__init__(graph)
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
        self.reduction, self._weights = reduction, Constant(self.graph.lengths[1:])

    def forward(self, scores: Tensor, target: Tensor) -> Tensor:
        check_width(scores, self._width, _COLUMNS)
        if _checked_target(target, self._width).shape != scores.shape:
            raise ValueError(
                f"scores and target must have one shape, got {[*scores.shape]} and {[*target.shape]}"
            )
        dtype = at_least_float32(scores.dtype)
        terms = self._terms(scores.to(dtype), target.to(dtype))
        rows = (terms * self._weights.on(scores.device).to(dtype)).sum(-1)
        if self.reduction == "none":
            return rows
        return rows.sum() / (max(rows.numel(), 1) if self.reduction == "mean" else 1)

    def _terms(self, scores: Tensor, target: Tensor) -> Tensor:
        raise NotImplementedError


class GraphHingeLoss(_GraphLoss):
    """ψ(Y, u) = Σ w_v (1 − s_v u_v)₊ over the nodes, where s_v is 1 in the set Y and −1 outside it.

    With `GraphDecoder`, the regret in set distance is at most the regret in ψ. It drives every unlikely
    node to −1, so for rankings and probabilities use `GraphLogisticLoss`.

    Args:
        graph: The labels: a `LabelGraph`, or a `Hierarchy`, whose edge lengths are then the weights w.
        reduction: Over the rows, each of which is a sum over the nodes.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c"])
        >>> GraphHingeLoss(tree)(torch.tensor([[-2.0, 0.5, -1.0]]), tree.encode_sets([["c"]]))
        tensor(2.5000)
    """

    def _terms(self, scores: Tensor, target: Tensor) -> Tensor:
        return torch.lerp((1 + scores).relu(), (1 - scores).relu(), target)


class GraphLogisticLoss(_GraphLoss):
    """Σ w_v log(1 + exp(−s_v u_v)), which makes a score the log-odds that its node is in the set.

    Its arguments are those of `GraphHingeLoss`.
    """

    def _terms(self, scores: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(scores, target, reduction="none")


class GraphDecoder(GraphModule):
    """The set of the nodes whose score, and every ancestor's, is above a threshold: `[..., n - 1]` of bool.

    Args:
        graph: The labels: a `LabelGraph` or a `Hierarchy`.
        threshold: For log-odds, 0 is a probability of ½, which gives the least expected set distance.

    Examples:
        >>> tree = Hierarchy.from_paths(["a", "b > c"])
        >>> GraphDecoder(tree)(torch.tensor([[0.5, -0.1, 2.0]]))
        tensor([[ True, False, False]])
    """

    def __init__(self, graph: LabelGraph | Hierarchy, *, threshold: float = 0.0) -> None:
        super().__init__(graph)
        self.threshold, self._order = float(threshold), Order(self.graph)
        self._edges = self._order.edges  # so that it moves with the module

    def forward(self, scores: Tensor) -> Tensor:
        check_width(scores, self._width, _COLUMNS)
        return self._order((scores > self.threshold).to(torch.uint8)).bool()


def _checked_target(target: Tensor, width: int) -> Tensor:
    if as_tensor(target).shape[-1:] != (width,):
        raise ValueError(
            f"expected a target of shape [..., {width}] ({_COLUMNS}), got {list(target.shape)}; "
            "get it from graph.encode_sets"
        )
    if target.dtype != torch.bool and target.numel():
        ends = torch.stack([target.amin(), target.amax()])
        require(
            (ends >= 0) & (ends <= 1), ends, "in the target is not from 0 to 1; get it from graph.encode_sets"
        )
    return target
