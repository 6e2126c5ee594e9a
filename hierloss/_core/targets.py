"""What a target can be: node ids or a distribution, weighted, smoothed, or known only in part."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hierloss._core.checks import check_rows, require
from hierloss._core.classes import Classes, check_one_order, checked_target, label_order
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.sums import sum_downward_, sum_upward_, take_columns
from hierloss._core.tables import Tables
from hierloss._core.tree_module import Constant


class Labels(NamedTuple):
    """One label for each row."""

    nodes: Tensor  # [rows]; any label where the row is ignored
    weights: Tensor  # [rows]: each row's factor, and its part in a mean's divisor; 0 where it is ignored


class Shares(NamedTuple):
    """Each row's weighted belief in each node."""

    exactly: Tensor  # [rows, n]: that the label is this node
    within: Tensor | None  # [rows, n]: that it is somewhere in its subtree; None without partial labels
    weights: Tensor  # [rows]: each row's part in a mean's divisor; 0 where it is ignored


class Targets:
    """Reads targets by the options of `CascadeHingeLoss`, which are those of `CrossEntropyLoss`."""

    def __init__(
        self,
        tree: Hierarchy,
        *,
        weight: Sequence[float] | Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        partial_labels: bool = False,
        classes: Classes | None = None,
    ) -> None:
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing!r}")
        self.tree, self.ignore_index = tree, ignore_index
        self.smoothing, self.partial = label_smoothing, partial_labels
        self.order = None if classes is None else Constant(label_order(classes, tree))
        self.weight = None if weight is None else Constant(self._node_weights(weight))

    def read(self, target: Tensor, scores: Tensor, dtype: torch.dtype) -> Labels | Shares:
        """The target of `scores` `[..., columns]`, with its leading dimensions made into one."""
        weight = None if self.weight is None else self.weight.on(scores.device).to(dtype)
        if is_soft(target, scores):
            check_rows(scores, target[..., 0])
            belief = self._over_nodes(target.reshape(-1, target.shape[-1]).to(dtype))
            return self._shares(belief, None, weight, belief.new_ones(belief.shape[0]))

        nodes, counted = checked_target(target, self.tree, self.ignore_index, any_node=self.partial)
        check_rows(scores, target)
        nodes, counts = nodes.reshape(-1), counted.reshape(-1).to(dtype)
        weights = counts if weight is None else counts * weight[nodes]
        if not (self.partial or self.smoothing):
            return Labels(nodes, weights)
        belief = counts.new_zeros(nodes.shape[0], len(self.tree)).scatter(1, nodes[:, None], counts[:, None])
        return self._shares(belief, counts[:, None], weight, weights)

    def _over_nodes(self, soft: Tensor) -> Tensor:
        """A distribution over the labels or over all nodes, as one over all nodes."""
        tables, n = tables_of(self.tree, soft.device), len(self.tree)
        if soft.shape[1] not in (n, len(tables.labels)):
            raise ValueError(
                f"a soft target needs a column for each of {len(tables.labels)} labels or of {n} nodes, "
                f"got {soft.shape[1]}"
            )
        require(soft >= 0, soft, "in a soft target is no probability")
        if soft.shape[1] == len(tables.labels):
            soft = self._in_label_order(soft, "a soft target's columns")
            soft = soft.new_zeros(soft.shape[0], n).index_copy(1, tables.labels, soft)
        elif not self.partial:
            require(
                (soft == 0) | (tables.label_columns >= 0),
                soft,
                "in a soft target is on a node that is no label",
            )
        return soft

    def _in_label_order(self, entries: Tensor, name: str) -> Tensor:
        if self.order is None:
            check_one_order(self.tree, name)
            return entries
        return take_columns(entries, self.order.on(entries.device))

    def _shares(
        self, belief: Tensor, counts: Tensor | None, weight: Tensor | None, weights: Tensor
    ) -> Shares:
        """`counts` is 1 for a row that counts and 0 for one that does not; None if all do."""
        tables = tables_of(self.tree, belief.device)
        within = belief * tables.is_broader if self.partial else None
        exactly = belief if within is None else belief - within
        if self.smoothing:  # which leaves partial labels alone, or the columns below them would have a loss
            uniform = (tables.label_columns >= 0).to(belief.dtype) / len(tables.labels)
            share = 1 if counts is None else counts
            if within is not None:
                share = share - within.sum(1, keepdim=True)
            exactly = exactly.lerp(share * uniform, self.smoothing)
        if weight is None:
            return Shares(exactly, within, weights)
        return Shares(exactly * weight, None if within is None else within * weight, weights)

    def _node_weights(self, weight: Sequence[float] | Tensor) -> Tensor:
        """`[n]`. Given one for each label, any other node weighs the mean of the labels below it."""
        tables, n = tables_of(self.tree), len(self.tree)
        values = torch.as_tensor(weight, device="cpu").double()
        if values.shape not in ((len(tables.labels),), (n,)):
            raise ValueError(
                f"weight needs one number for each of tree.labels ({len(tables.labels)}) or for each node "
                f"({n}), got the shape {list(values.shape)}"
            )
        require((values >= 0) & values.isfinite(), values, "in weight must be finite and not negative")
        if len(values) != len(tables.labels):
            return values.float()
        values = self._in_label_order(values, "weight")
        sums = values.new_zeros(2, n).index_copy(
            1, tables.labels, torch.stack([values, torch.ones_like(values)])
        )
        total, labels = sum_upward_(sums, tables)
        return (total / labels).index_copy(0, tables.labels, values).float()


class Beliefs:
    """`Shares` summed over the tree, which tell how far each column is believed to be positive."""

    def __init__(self, shares: Shares, tables: Tables) -> None:
        self._exactly, self._within, self._tables = shares.exactly, shares.within, tables
        own = shares.exactly.clone() if shares.within is None else shares.exactly + shares.within
        self._in_subtree = sum_upward_(own, tables)
        self._at_or_above = None if shares.within is None else sum_downward_(shares.within.clone(), tables)
        self.total = self._in_subtree[:, tables.root, None]

    def hinges(self, u: Tensor, level: int | None = None) -> Tensor:
        """Each column's hinge as a positive and as a negative, weighted by the belief that it is one.

        The belief in a partial label above a column counts for neither. `u` is in the shared layout, or has
        the columns of one `level`.
        """
        if level is None:
            nodes, is_subtree = self._tables.column_nodes, self._tables.is_subtree
        else:
            nodes = self._tables.down_to(level)
            is_subtree = self._tables.levels[nodes] == level
        in_subtree, exactly = take_columns(self._in_subtree, nodes), take_columns(self._exactly, nodes)
        positive = torch.where(is_subtree, in_subtree, exactly)
        negative = self.total - positive
        if self._within is not None and self._at_or_above is not None:
            unknown = take_columns(self._at_or_above, nodes) - take_columns(self._within, nodes) * is_subtree
            negative = negative - unknown
        return positive * (1 - u).relu() + negative.relu() * (1 + u).relu()

    def as_target(self) -> Tensor:
        """`[rows, c]`: the belief that the target is just what a column stands for, a label or a subtree."""
        nodes, is_label = self._tables.column_nodes, self._tables.membership[:, -1]
        belief = take_columns(self._exactly, nodes) * is_label
        if self._within is None:
            return belief
        return belief + take_columns(self._within, nodes) * self._tables.is_subtree


def is_soft(target: Tensor, scores: Tensor) -> bool:
    return isinstance(target, Tensor) and target.is_floating_point() and target.ndim == scores.ndim
