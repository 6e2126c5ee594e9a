"""Sums along a tree's paths and over its subtrees."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.hierarchy import Hierarchy, tables_of


def sum_upward_(values: Tensor, parents: Tensor, starts: Sequence[int]) -> Tensor:
    """Add to each node's column of `values` `[rows, ≥ n]` those of its descendants, in place."""
    for start, end in reversed(list(pairwise(starts[1:]))):
        children = values[:, start:end]
        values[:, :start].scatter_add_(1, parents[start:end].expand_as(children), children)
    return values


def sum_downward_(values: Tensor, parents: Tensor, starts: Sequence[int]) -> Tensor:
    """Add to each node's column of `values` `[rows, ≥ n]` those of its ancestors, in place."""
    for start, end in pairwise(starts[1:]):
        values[:, start:end].add_(values.gather(1, parents[start:end].expand(len(values), -1)))
    return values


class PathSums(nn.Module):
    """Maps one vector per score column to, for each of `columns`, the sum of those on its path.

    A path runs from level 1 down to the column's node, and on to the column itself if that stands for
    exactly an internal node. Column 0 is its own path.
    """

    sources: Tensor
    offsets: Tensor
    users: Tensor
    user_offsets: Tensor

    def __init__(self, tree: Hierarchy, columns: Tensor) -> None:
        super().__init__()
        tables = tables_of(tree)
        nodes = tables.column_nodes[columns]
        steps = torch.cat([tables.ancestors[nodes, 1:], columns[:, None]], 1)
        on_path = torch.arange(tree.height + 1, device="cpu") < tables.levels[nodes, None]
        on_path[:, -1] = (columns == 0) | (columns >= len(tree))
        sources, users = steps[on_path], on_path.nonzero()[:, 0]
        indices = {
            "sources": sources,
            "offsets": _offsets(on_path.sum(1)),
            "users": users[sources.argsort(stable=True)],
            "user_offsets": _offsets(sources.bincount(minlength=tree.num_scores)),
        }
        for name, index in indices.items():
            self.register_buffer(name, index, persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        return _BagSum.apply(vectors, self.sources, self.offsets, self.users, self.user_offsets)


def _offsets(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes


class _BagSum(torch.autograd.Function):
    """`embedding_bag`, whose gradient is another one over the transposed indices: that needs no sort."""

    @staticmethod
    def forward(vectors: Tensor, sources: Tensor, offsets: Tensor, *transposed: Tensor) -> Tensor:
        return F.embedding_bag(sources, vectors.detach(), offsets, mode="sum")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        users, offsets = ctx.saved_tensors
        return F.embedding_bag(users, grad.contiguous(), offsets, mode="sum"), None, None, None, None
