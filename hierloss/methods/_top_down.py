"""Divide and conquer: one classifier at each node that has children."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.loss import reduce_rows
from hierloss._core.tree_module import Constant
from hierloss.methods._method import Method

_SCALE = 2.5  # the head starts with scores for a hinge; a softmax's logits are larger


class TopDown(Method):
    """A softmax over each node's children, and over stopping at the node if it is a label.

    The loss is the cross-entropy of the choices on the way to the label. A prediction starts at the root
    and takes the best choice at each node, so it always ends at a label and cannot undo an early mistake.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree)
        tables, n = tables_of(tree), len(tree)
        choosers = tables.homes
        if not tree.internal_labels:
            choosers[tree.root] = n  # stopping at the root is then no node's choice
        columns = tables.target_columns
        choices = columns.masked_fill(columns == F.pad(columns[:, :-1], (1, 0), value=-1), tree.num_scores)
        self._choosers = Constant(choosers)  # [columns]: the node at which a column is one of the choices
        self._choices = Constant(choices)  # [n, h]: the columns on the way to a label, then `num_scores`

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        labels, counted = self._labels(features, target)
        return reduce_rows(
            -self._log_p(features).gather(1, self._choices.on(labels.device)[labels]).sum(1), counted, "mean"
        )

    def predict(self, features: Tensor) -> Tensor:
        u, destinations = self.head(features), self._tables(features.device).column_nodes
        nodes = torch.full(u.shape[:1], self.tree.root, device=u.device)
        for _ in range(self.tree.height):
            best, column = u.masked_fill(self._choosers.on(u.device) != nodes[:, None], -torch.inf).max(1)
            nodes = torch.where(best > -torch.inf, destinations[column], nodes)
        return nodes

    def label_logits(self, features: Tensor) -> Tensor:
        log_p, labels = self._log_p(features), self._tables(features.device).labels
        choices = self._choices.on(features.device)[labels]
        total = log_p.index_select(1, choices[:, 0])
        for columns in choices.T[1:]:
            total = total + log_p.index_select(1, columns)
        return total

    def _log_p(self, features: Tensor) -> Tensor:
        """Each choice's log-probability at its node, and then a 0 for the padding."""
        u = self.head(features).float() * _SCALE
        choosers = self._choosers.on(u.device).expand_as(u)
        per_node = u.new_zeros(u.shape[0], len(self.tree) + 1)
        peaks = per_node.scatter_reduce(1, choosers, u.detach(), "amax", include_self=False)
        u = u - peaks.gather(1, choosers)
        return F.pad(u - per_node.scatter_add(1, choosers, u.exp()).gather(1, choosers).log(), (0, 1))
