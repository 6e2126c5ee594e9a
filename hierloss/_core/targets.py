"""What a target can be, and the checks that keep a user's class indices from being taken for node ids.

In a tree from `Hierarchy.from_classes` they are the same. Any other tree numbers its nodes itself, and then a
class index, or a tensor in the order of the classes, passes every check of its range, but means other nodes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, origin_of, tables_of
from hierloss._core.tables import Tables, sum_downward_, sum_upward_, take_columns
from hierloss._core.tensors import as_long, check_rows, checked_nodes, require
from hierloss._core.tree_module import Constant

Classes = Sequence[int] | Tensor  # the node id of each entry of an input
_FOR_INDICES = "For class indices, build the tree with Hierarchy.from_classes"
_TELLING_ROWS = 8  # fewer node ids may look like class indices by chance


def checked_target(
    target: Tensor, tree: Hierarchy, ignore_index: int | None = -100, *, any_node: bool = False
) -> tuple[Tensor, Tensor]:
    """The target with a label in place of `ignore_index`, and the mask of the rows that count.

    Each of these must hold a label or, with `any_node`, a node.
    """
    target = as_long(target, "target")
    tables = tables_of(tree, target.device)
    counted = torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index
    given = torch.where(counted, target, tables.labels[-1])
    nodes, origin = given.clamp(0, len(tree) - 1), origin_of(tree)
    if origin.num_listed_labels and (any_node or tree.internal_labels):
        _refuse_indices(target, counted, tree)
    if any_node:
        require(nodes == given, target, f"in the target is not a node id: they run from 0 to {len(tree) - 1}")
        return nodes, counted
    if origin.classes is None:
        problem = (
            f"is not a label. {_FOR_INDICES}; else use tree.encode(labels). "
            "An inner node needs partial_labels=True or internal_labels=True"
        )
    else:
        problem = (
            f"is not a class: they run from 0 to {len(origin.classes) - 1}. "
            "A broader node needs partial_labels=True, or tree.with_internal_labels()"
        )
    labels = tables.as_label[nodes]
    require(labels == given, target, f"in the target {problem}")
    return labels, counted


def _refuse_indices(target: Tensor, counted: Tensor, tree: Hierarchy) -> None:
    """Class indices include 0, which as a node id is the root. So the root gives them away.

    Where the tree's list was in its own order, the root passes unless a whole batch looks like indices.
    """
    origin = origin_of(tree)
    ok = ~counted | (target != tree.root)
    if not origin.is_shuffled:
        if target.numel() < _TELLING_ROWS or origin.num_listed_labels == len(tree):
            return
        ok = ok | (counted & (target >= origin.num_listed_labels)).any()
    require(
        ok,
        target,
        f"in the target is the root, so it may hold class indices, not node ids. {_FOR_INDICES}. "
        "If you mean the root, give from_paths a set in place of the list",
    )


def checked_classes(classes: Classes | None, tree: Hierarchy, entries: str) -> Tensor:
    """The node of each entry of an input, which `entries` names: `classes`, or by default `tree.labels`."""
    if classes is None:
        check_one_order(tree, entries)
        return tree.labels
    if not isinstance(classes, Tensor) and any(isinstance(entry, str | tuple) for entry in classes):
        raise TypeError(f"classes takes node ids, got {classes!r:.60}; write classes=tree.encode(names)")
    nodes = checked_nodes(torch.as_tensor(classes, device="cpu"), len(tree), "classes")
    if nodes.ndim != 1:
        raise ValueError(
            f"classes must be one dimension of node ids, such as tree.encode(names); got {nodes!r}"
        )
    if tree.root == 0 and 0 not in tree.labels and sorted(nodes.tolist()) == list(range(len(nodes))):
        raise ValueError(
            f"classes holds 0 to {len(nodes) - 1}, which look like class indices, for node 0 is the root. "
            f"Write classes=tree.encode(names). {_FOR_INDICES}"
        )
    return nodes


def label_order(classes: Classes, tree: Hierarchy) -> Tensor:
    """The index that takes entries in the order of `classes` into that of `tree.labels`."""
    nodes, order = checked_classes(classes, tree, "classes").sort()
    labels = tables_of(tree).labels
    if not nodes.equal(labels):
        lacking = tree.decode(labels[~torch.isin(labels, nodes)])
        fault = f"lacks {lacking[0]!r}" if lacking else f"has {len(nodes)} entries"
        raise ValueError(f"classes must name each of the tree's {len(labels)} labels once, but it {fault}")
    return order


def check_one_order(tree: Hierarchy, entries: str) -> None:
    """Refuse an input with an entry for each label, where it could be in either of two orders."""
    origin = origin_of(tree)
    if origin.is_shuffled and origin.num_listed_labels == len(tables_of(tree).labels):
        raise ValueError(
            f"{entries} could be in the order of the list that from_paths was given, or in that of "
            "tree.labels, which differs. Build the tree with Hierarchy.from_classes, where they are the "
            "same; or say which, with classes=tree.encode(your_list) or classes=tree.labels"
        )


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
