"""Sums of the columns of a tensor over a tree's subtrees and along its paths.

The CPU goes level by level, which is the least arithmetic. An accelerator pays for each operation instead, so
it goes through `Tables.lineage`, in as many operations whatever the height.
"""

import torch
from torch import Tensor

from hierloss._core.tables import Tables
from hierloss._core.wide import is_eager_cpu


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
