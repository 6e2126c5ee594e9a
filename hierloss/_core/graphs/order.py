"""Scores that never put a node above one of its parents."""

from itertools import pairwise

import torch
from torch import Tensor

from hierloss._core.graphs.graph import LabelGraph
from hierloss._core.tree_module import Constant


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
