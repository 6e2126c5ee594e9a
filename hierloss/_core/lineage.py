"""Sets of a graph's nodes as lists of ids `[rows, any]`, padded with the root, 0.

A list takes no room for the nodes that a set lacks. A row's *labels* are its set's most specific nodes.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor

from hierloss._core.graph import LabelGraph
from hierloss._core.tree_module import Constant


class Lineage:
    """Each node's parents and ancestors. Get it from `lineage_of`."""

    def __init__(self, graph: LabelGraph) -> None:
        parents: list[list[int]] = [[] for _ in range(len(graph))]
        for parent, child in graph.edges.tolist():
            parents[child] += [parent] * (parent > 0)
        above: list[Sequence[int]] = [()] * len(graph)
        for node in graph.levels.argsort()[1:].tolist():
            above[node] = node, *dict.fromkeys(chain.from_iterable(above[x] for x in parents[node]))
        self.parents, self.above = Constant(padded(parents)), Constant(padded(above))
        self.nodes, self.edges = len(graph), graph.edges

    def ancestors(self, labels: Tensor) -> Tensor:
        """`[rows, labels, any]`: each label itself and its ancestors."""
        return self.above.on(labels.device)[labels].long()

    def filled(self, labels: Tensor) -> Tensor:
        """The sets of these labels as masks `[rows, n - 1]`."""
        rows = torch.zeros(labels.shape[0], self.nodes, dtype=torch.bool, device=labels.device)
        return rows.scatter_(1, self.ancestors(labels).flatten(1), True)[:, 1:]

    def closed(self, labels: Tensor) -> Tensor:
        """The sets of these labels as ascending lists."""
        nodes = self.ancestors(labels).flatten(1).sort().values
        nodes[:, 1:] *= nodes.diff() > 0
        width = int((nodes > 0).sum(1).max()) if nodes.numel() else 0
        return torch.nn.functional.pad(nodes.topk(width).values.flip(1), (1, 0))

    def highest_children(self, closed: Tensor, values: Tensor) -> Tensor:
        """For values from 0 up of the nodes in `closed` lists, each one's highest among its children."""
        parents = self.parents.on(closed.device)[closed].long()
        places = torch.searchsorted(closed, parents.flatten(1))
        of_children = values[..., None].expand_as(parents).flatten(1)
        return torch.zeros_like(values).scatter_reduce_(1, places, of_children, "amax") * (closed > 0)


@lru_cache(2)
def lineage_of(graph: LabelGraph) -> Lineage:
    return Lineage(graph)


def padded(lists: Sequence[Sequence[int]]) -> Tensor:
    """As int32 on the CPU, at least one wide."""
    with torch.device("cpu"):
        lengths = torch.tensor(list(map(len, lists)), dtype=torch.long)
        is_there = torch.arange(max(map(len, [(0,), *lists]))) < lengths[:, None]
        values = torch.tensor(list(chain.from_iterable(lists)), dtype=torch.int32)
        return torch.zeros(is_there.shape, dtype=torch.int32).masked_scatter_(is_there, values)


def holds(ascending: Tensor, nodes: Tensor) -> Tensor:
    """The mask of each row's `nodes` that are in its ascending list. The root is in none."""
    places = torch.searchsorted(ascending, nodes.contiguous()).clamp_max(ascending.shape[1] - 1)
    return (ascending.gather(1, places) == nodes) & (nodes > 0)
