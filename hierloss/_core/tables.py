"""A tree and its score layout as index tensors, in O(n · h) memory."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor


class Tables(NamedTuple):
    """The tensors of a tree of n nodes and height h, whose scores have c columns.

    Column i < n stands for the subtree of node i, but column 0 for the root alone. With internal labels,
    one more column for each internal node below the root stands for exactly that node.
    """

    parents: Tensor  # [n]; the root is its own parent
    levels: Tensor  # [n]
    lengths: Tensor  # [n] of the edge above each node; 0 for the root
    ancestors: Tensor  # [n, h + 1]: anc_j(y)
    labels: Tensor  # the nodes that are labels, ascending
    label_columns: Tensor  # [n]: the column for "exactly this node", or -1 where it is no label
    target_columns: Tensor  # [n, h]: the column that is positive at level j + 1 when the label is y
    column_nodes: Tensor  # [c]: the node that a column answers with
    membership: Tensor  # [c, h]: whether a column takes part in level j + 1

    @property
    def homes(self) -> Tensor:
        """`[c]`: the last node above each column: a node's parent, or the node that it means exactly."""
        return torch.cat([self.parents, self.column_nodes[self.parents.shape[0] :]])


def level_starts(parents: Sequence[int]) -> tuple[int, ...]:
    """The first node id of each level, and then n, for nodes in level order."""
    ordered = torch.tensor(parents[1:], device="cpu")
    starts = [0, 1]
    while starts[-1] < len(parents):
        starts.append(1 + int(torch.searchsorted(ordered, starts[-1])))
    return tuple(starts)


def build_tables(
    parent_ids: Sequence[int], lengths: Sequence[float], starts: Sequence[int], *, internal_labels: bool
) -> Tables:
    """The tables of a tree in level order, on the CPU whatever the default device."""
    with torch.device("cpu"), torch.inference_mode(False):
        n, height = len(parent_ids), len(starts) - 2
        nodes, parents = torch.arange(n), torch.tensor(parent_ids)
        levels = torch.repeat_interleave(torch.tensor(starts).diff())
        ancestors = nodes[:, None].repeat(1, height + 1)
        for level, (start, end) in enumerate(pairwise(starts)):
            ancestors[start:end, :level] = ancestors[parents[start:end], :level]

        is_leaf = torch.ones(n, dtype=torch.bool).index_fill(0, parents, False)
        label_columns = torch.where(is_leaf, nodes, -1)
        exact = nodes[~is_leaf][1:] if internal_labels else nodes[:0]
        label_columns[exact] = n + torch.arange(len(exact))
        label_columns[0] = 0 if internal_labels else -1

        j = torch.arange(1, height + 1)
        below = j > levels[:, None]
        membership = torch.cat([(j == levels[:, None]) | (below & is_leaf[:, None]), below[exact]])
        membership[0] = internal_labels
        return Tables(
            parents=parents,
            levels=levels,
            lengths=torch.tensor(lengths, dtype=torch.float32),
            ancestors=ancestors,
            labels=nodes[label_columns >= 0],
            label_columns=label_columns,
            target_columns=torch.where(below, label_columns[:, None].clamp_min(0), ancestors[:, 1:]),
            column_nodes=torch.cat([nodes, exact]),
            membership=membership,
        )


def common_level(ancestors: Tensor, levels: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The level of the lowest common ancestor of nodes `a` and `b`, element-wise."""
    return torch.minimum((ancestors[a] == ancestors[b]).sum(-1) - 1, levels[a])


def path_length(ancestors: Tensor, levels: Tensor, lengths: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The tree distance between nodes `a` and `b`, element-wise, as a sum of edges."""
    j = torch.arange(ancestors.shape[1], device=ancestors.device)
    above_a, above_b = ancestors[a], ancestors[b]
    edges = lengths[above_a] * (j <= levels[a, None]) + lengths[above_b] * (j <= levels[b, None])
    return (edges * (above_a != above_b)).sum(-1)
