"""Theorem 1: the best answer, given the probabilities of the labels."""

import torch
from torch import Tensor

from hierloss._core.checks import at_least_float32, check_width, checked_nodes, require
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.sums import sum_upward_
from hierloss._core.tables import Tables
from hierloss._core.tree_module import Constant, TreeModule


class MajorityDecoder(TreeModule):
    """The deepest node whose subtree has a probability above ½, which minimises expected tree distance.

    It takes probabilities `[..., classes]` from any model and gives node ids. A row of NaN gives the root.

    Args:
        tree: The labels.
        classes: The node id of each column, such as `tree.encode(class_names)`; by default `tree.labels`.

    >>> tree = Hierarchy.from_paths(["a", "b > c", "b > d"])
    >>> decoder = MajorityDecoder(tree, classes=tree.encode(["c", "d", "a"]))
    >>> tree.decode(decoder(torch.tensor([[0.3, 0.3, 0.4]])))
    ['b']
    """

    def __init__(self, tree: Hierarchy, *, classes: Tensor | None = None) -> None:
        super().__init__(tree)
        self._classes = Constant(checked_classes(classes, tree))

    def forward(self, probabilities: Tensor) -> Tensor:
        check_width(probabilities, len(self._classes.cpu), "one probability per class")
        rows = probabilities.detach().reshape(-1, probabilities.shape[-1])
        if not torch.compiler.is_exporting():
            require(~(rows < 0), rows, "is no probability; apply softmax to logits first")
            totals = rows.sum(1, dtype=at_least_float32(rows.dtype))
            require(~(totals > 1.02), totals, "is the sum of a row of probabilities, which must not exceed 1")
        classes = self._classes.on(rows.device)
        mass = subtree_probabilities(rows, classes, self._tables(rows.device), self.tree.level_starts)
        return majority_node(mass).view(probabilities.shape[:-1])


def checked_classes(classes: Tensor | None, tree: Hierarchy) -> Tensor:
    """The node id of each column of a model's logits or probabilities; by default `tree.labels`."""
    nodes = tree.labels if classes is None else checked_nodes(classes, len(tree), "classes")
    if nodes.ndim != 1 or nodes.is_meta:
        raise ValueError(
            f"classes must be one dimension of node ids, such as tree.encode(names); got {nodes!r}"
        )
    return nodes


def subtree_probabilities(rows: Tensor, classes: Tensor, tables: Tables, starts: tuple[int, ...]) -> Tensor:
    """`[rows, n]`: each node's sum of the probabilities of the `classes` in its subtree."""
    rows = rows.to(at_least_float32(rows.dtype))
    mass = rows.new_zeros(rows.shape[0], starts[-1]).scatter_add(1, classes.expand_as(rows), rows)
    return sum_upward_(mass, tables.parents, starts)


def majority_node(mass: Tensor) -> Tensor:
    """Each row's deepest node with a probability above ½. Those lie on one path, so it has the largest id."""
    ids = torch.arange(mass.shape[-1], device=mass.device, dtype=torch.int32)
    return torch.where(mass > 0.5, ids, 0).amax(-1).long()
