"""Sums of the columns of a tensor over a tree's subtrees and along its paths."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor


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
