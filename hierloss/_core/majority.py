"""Theorem 1: the best answer, given the probabilities of the labels."""

import torch
from torch import Tensor

from hierloss._core.checks import at_least_float32, check_width, require
from hierloss._core.classes import Classes, checked_classes
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.sums import sum_upward_
from hierloss._core.tables import Tables
from hierloss._core.tree_module import Constant, TreeModule


class MajorityDecoder(TreeModule):
    """The deepest node whose subtree has a probability above ½, which minimises expected tree distance.

    It takes probabilities `[..., classes]` from any model and gives node ids. A row of NaN gives the root.

    Args:
        tree: The labels.
        classes: The node id of each column, if they are not `tree.labels`. A tree from
            `Hierarchy.from_classes` needs none.

    >>> tree = Hierarchy.from_classes(["b > c", "b > d", "a"])
    >>> tree.decode(MajorityDecoder(tree)(torch.tensor([[0.3, 0.3, 0.4]])))
    ['b']
    """

    def __init__(self, tree: Hierarchy, *, classes: Classes | None = None) -> None:
        super().__init__(tree)
        self._classes = Constant(checked_classes(classes, tree, "the probabilities"))

    def forward(self, probabilities: Tensor) -> Tensor:
        check_width(probabilities, len(self._classes.cpu), "one probability per class")
        rows = probabilities.detach().reshape(-1, probabilities.shape[-1])
        if not torch.compiler.is_exporting():
            require(~(rows < 0), rows, "is no probability; apply softmax to logits first")
            totals = rows.sum(1, dtype=at_least_float32(rows.dtype))
            require(~(totals > 1.02), totals, "is the sum of a row of probabilities, which must not exceed 1")
        tables = self._tables(rows.device)
        mass = subtree_probabilities(rows, self._classes.on(rows.device), tables)
        return majority_node(mass, tables).view(probabilities.shape[:-1])


def subtree_probabilities(rows: Tensor, classes: Tensor, tables: Tables) -> Tensor:
    """`[rows, n]`: each node's sum of the probabilities of the `classes` in its subtree."""
    rows = rows.to(at_least_float32(rows.dtype))
    mass = rows.new_zeros(rows.shape[0], tables.starts[-1]).scatter_add(1, classes.expand_as(rows), rows)
    return sum_upward_(mass, tables)


def majority_node(mass: Tensor, tables: Tables) -> Tensor:
    """Each row's deepest node with a probability above ½. Those lie on one path: it is the last by level."""
    return tables.by_level[torch.where(mass > 0.5, tables.ranks.int(), 0).amax(-1).long()]
