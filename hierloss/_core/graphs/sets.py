"""Sets of nodes as rows of `n - 1` columns, of which column i - 1 is node i."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Parents = list[list[int]]  # of each node; the root has none


def with_ancestors(parents_of: Callable[[int], Iterable[int]], nodes: Iterable[int]) -> tuple[int, ...]:
    """The nodes and all that are above them, in order and without the root."""
    found, waiting = {0}, list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += parents_of(node)
    return tuple(sorted(found)[1:])


def filled(sets: Sequence[Sequence[int]], size: int) -> Tensor:
    """Floats `[rows, size - 1]` that are 1 at each row's nodes."""
    places = torch.tensor([(row, v - 1) for row, nodes in enumerate(sets) for v in nodes], dtype=torch.long)
    return torch.zeros(len(sets), size - 1).index_put_(places.view(-1, 2).unbind(1), torch.ones(()))


def highest_children(values: Tensor, edges: Tensor) -> Tensor:
    """For values from 0 up, `[rows, n - 1]`, each node's highest among its children; 0 for a leaf."""
    parents, children = (edges[edges[:, 0] > 0] - 1).to(values.device).unbind(1)
    return torch.zeros_like(values).scatter_reduce_(
        1, parents.expand(len(values), -1), values[:, children], "amax"
    )
