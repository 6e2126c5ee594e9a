"""A tree and its score layout as index tensors in O(n · h) memory, and the sums and sets that use them.

A set of nodes is a row of `n - 1` columns, of which column i - 1 is node i.

The CPU sums level by level, which is the least arithmetic. An accelerator pays for each operation instead, so
it goes through `Tables.lineage`, in as many operations whatever the height.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from hierloss._core.tensors import is_eager_cpu, to_device

Parents = list[list[int]]  # of each node; the root has none


class Tables(NamedTuple):
    """The tensors of a tree of n nodes and height h, whose scores have c columns.

    Column i < n stands for the subtree of node i, but the root's column for the root alone. Each other
    inner node that is a label has one more column, which stands for exactly that node.

    Ids need not run by level, nor the root be 0. Whatever walks the levels goes through `by_level`.
    """

    root: int
    parents: Tensor  # [n]; the root is its own parent
    levels: Tensor  # [n]
    lengths: Tensor  # [n] of the edge above each node; 0 for the root
    ancestors: Tensor  # [n, h + 1]: anc_j(y)
    labels: Tensor  # the nodes that are labels, ascending
    as_label: Tensor  # [n]: the node itself if it is a label, and else some label
    label_columns: Tensor  # [n]: the column for "exactly this node", or -1 where it is no label
    target_columns: Tensor  # [n, h]: the column that is positive at level j + 1 when the label is y
    column_nodes: Tensor  # [c]: the node that a column answers with
    is_subtree: Tensor  # [c]: whether it stands for that node's subtree, or for the node alone
    membership: Tensor  # [c, h]: whether a column takes part in level j + 1
    by_level: Tensor  # [n]: the nodes by level, and within a level by id
    starts: tuple[int, ...]  # where each level begins in `by_level`, and then n
    ranks: Tensor  # [n]: each node's place in `by_level`
    labels_by_level: Tensor  # the labels in that order
    label_starts: tuple[int, ...]
    is_inner: Tensor  # [n]: whether a node has children
    inner: Tensor  # those that do, by level
    is_broader: Tensor  # [n]: whether a node has children and is none of the user's classes
    lineage: Tensor  # [2, pairs]: each inner node, beside itself and beside each of its ancestors

    @property
    def homes(self) -> Tensor:
        """`[c]`: the last node above each column: a node's parent, or the node that it means exactly."""
        return torch.cat([self.parents, self.column_nodes[self.parents.shape[0] :]])

    def at(self, level: int) -> Tensor:
        """The nodes of a level, ascending."""
        return self.by_level[self.starts[level] : self.starts[level + 1]]

    def down_to(self, level: int) -> Tensor:
        """The nodes of this level or less, ascending. They are the classes of that level's problem."""
        nodes = self.by_level[: self.starts[level + 1]]
        return nodes if self.root == 0 else nodes.sort().values

    def classes_at(self, level: int, nodes: Tensor) -> Tensor:
        """The place of each node's anc_j in `down_to(level)`."""
        above = self.ancestors[nodes, level]
        return above if self.root == 0 else torch.searchsorted(self.down_to(level), above)

    def inner_places(self) -> Tensor:
        """`[n]`: each node's place in `inner`; -1 for a leaf."""
        places = torch.arange(len(self.inner), device=self.inner.device)
        return torch.full_like(self.parents, -1).index_copy(0, self.inner, places)

    def to(self, device: torch.device) -> "Tables":
        return Tables._make(to_device(x, device) if isinstance(x, Tensor) else x for x in self)


def build_tables(
    parent_ids: Sequence[int], lengths: Sequence[float], root: int, inner_labels: Sequence[int]
) -> Tables:
    """The tables of a tree whose labels are its leaves and `inner_labels`, on the CPU."""
    with torch.device("cpu"), torch.inference_mode(False):
        n, parents = len(parent_ids), torch.tensor(parent_ids)
        nodes, levels = torch.arange(n), _levels(parents, root)
        by_level, starts = levels.argsort(stable=True), _starts(levels)
        height = len(starts) - 2
        ancestors = nodes[:, None].repeat(1, height + 1)
        for level, (start, end) in enumerate(pairwise(starts)):
            own = by_level[start:end]
            ancestors[own, :level] = ancestors[parents[own], :level]

        is_leaf = torch.ones(n, dtype=torch.bool).index_fill(0, parents, False)
        is_label = is_leaf.index_fill(0, torch.tensor(inner_labels, dtype=torch.long), True)
        exact = nodes[is_label & ~is_leaf & (nodes != root)]
        label_columns = torch.where(is_label, nodes, -1)
        label_columns[exact] = n + torch.arange(len(exact))

        j = torch.arange(1, height + 1)
        below = j > levels[:, None]
        membership = torch.cat([(j == levels[:, None]) | (below & is_leaf[:, None]), below[exact]])
        membership[root] = is_label[root]

        inner = by_level[~is_leaf[by_level]]
        pairs = torch.stack([inner[:, None].expand(-1, height + 1), ancestors[inner]])
        own_columns = torch.where(is_label, label_columns, root)
        return Tables(
            root=root,
            parents=parents,
            levels=levels,
            lengths=torch.tensor(lengths, dtype=torch.float32),
            ancestors=ancestors,
            labels=nodes[is_label],
            as_label=torch.where(is_label, nodes, nodes[is_label][-1]),
            label_columns=label_columns,
            target_columns=torch.where(below, own_columns[:, None], ancestors[:, 1:]),
            column_nodes=torch.cat([nodes, exact]),
            is_subtree=torch.cat([nodes != root, torch.zeros_like(exact, dtype=torch.bool)]),
            membership=membership,
            by_level=by_level,
            starts=starts,
            ranks=torch.empty_like(nodes).index_copy(0, by_level, nodes),
            labels_by_level=by_level[is_label[by_level]],
            label_starts=_starts(levels[is_label]),
            is_inner=~is_leaf,
            inner=inner,
            is_broader=~is_leaf & (nodes >= root),
            lineage=pairs[:, torch.arange(height + 1) <= levels[inner, None]],
        )


def _levels(parents: Tensor, root: int) -> Tensor:
    """Each round doubles how far up `above` has looked."""
    above, levels = parents, torch.ones_like(parents)
    levels[root] = 0
    while (above != root).any():
        above, levels = above[above], levels + levels[above]
    return levels


def _starts(levels: Tensor) -> tuple[int, ...]:
    return (0, *levels.bincount().cumsum(0).tolist())


def common_level(ancestors: Tensor, levels: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The level of the lowest common ancestor of nodes `a` and `b`, element-wise."""
    return torch.minimum((ancestors[a] == ancestors[b]).sum(-1) - 1, levels[a])


def path_length(ancestors: Tensor, levels: Tensor, lengths: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The tree distance between nodes `a` and `b`, element-wise, as a sum of edges."""
    j = torch.arange(ancestors.shape[1], device=ancestors.device)
    above_a, above_b = ancestors[a], ancestors[b]
    edges = lengths[above_a] * (j <= levels[a, None]) + lengths[above_b] * (j <= levels[b, None])
    return (edges * (above_a != above_b)).sum(-1)


def sum_upward_(values: Tensor, tables: Tables) -> Tensor:
    """Add to each node's column of `values` `[rows, n]` those of its descendants, in place."""
    if is_eager_cpu(values):
        for level in range(len(tables.starts) - 2, 0, -1):
            nodes = tables.at(level)
            values.scatter_add_(1, _in_each_row(tables.parents[nodes], values), _copied(values, nodes))
        return values
    below, above = tables.lineage
    parents = _in_each_row(tables.parents, values)
    of_children = torch.zeros_like(values).scatter_add(1, parents, _without_root(values, tables))
    return values.scatter_add_(1, _in_each_row(above, values), take_columns(of_children, below))


def sum_into_columns_(values: Tensor, tables: Tables) -> Tensor:
    """Give each score column of `values` `[rows, c]` the sum over the labels that it stands for, in place.

    Beforehand the first n columns hold each node's own value.
    """
    n = tables.starts[-1]
    values[:, n:] = take_columns(values, tables.column_nodes[n:])
    of_root = values[:, tables.root].clone()  # its column stands for the root alone
    sum_upward_(values[:, :n], tables)
    values[:, tables.root] = of_root
    return values


def sum_downward_(values: Tensor, tables: Tables) -> Tensor:
    """Add to each node's column of `values` `[rows, n]` those of its ancestors, in place."""
    if is_eager_cpu(values):
        for level in range(1, len(tables.starts) - 1):
            nodes = tables.at(level)
            values.scatter_add_(1, _in_each_row(nodes, values), _copied(values, tables.parents[nodes]))
        return values
    below, above = tables.lineage
    paths = torch.zeros_like(values).scatter_add(1, _in_each_row(below, values), _copied(values, above))
    return values.add_(_without_root(take_columns(paths, tables.parents), tables))


def take_columns(values: Tensor, columns: Tensor) -> Tensor:
    """`values[..., columns]`, in a fraction of its time on the CPU."""
    return values.gather(-1, _in_each_row(columns, values))


def _copied(values: Tensor, columns: Tensor) -> Tensor:
    """`take_columns`, after which `values` may change: the backward pass of `gather` would need them."""
    return values.index_select(-1, columns) if values.requires_grad else take_columns(values, columns)


def _in_each_row(columns: Tensor, values: Tensor) -> Tensor:
    return columns.expand(*values.shape[:-1], -1)


def _without_root(values: Tensor, tables: Tables) -> Tensor:
    return values.masked_fill(tables.levels == 0, 0)


def with_ancestors(parents_of: Callable[[int], Iterable[int]], nodes: Iterable[int]) -> tuple[int, ...]:
    """The nodes and all that are above them, in order and without the root."""
    found, waiting = {0}, list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += parents_of(node)
    return tuple(sorted(found)[1:])


def filled(sets: Sequence[Sequence[int]], size: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`[rows, size - 1]` that are 1 at each row's nodes."""
    places = torch.tensor([(row, v - 1) for row, nodes in enumerate(sets) for v in nodes], dtype=torch.long)
    rows = torch.zeros(len(sets), size - 1, dtype=dtype)
    return rows.index_put_(places.view(-1, 2).unbind(1), rows.new_ones(()))


def highest_children(values: Tensor, edges: Tensor) -> Tensor:
    """For values from 0 up, `[rows, n - 1]`, each node's highest among its children; 0 for a leaf."""
    parents, children = (edges[edges[:, 0] > 0] - 1).to(values.device).unbind(1)
    return torch.zeros_like(values).scatter_reduce_(
        1, parents.expand(values.shape[0], -1), values[:, children], "amax"
    )
