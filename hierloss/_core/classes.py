"""The checks that keep a user's classes from being taken for a tree's nodes.

In a tree from `Hierarchy.from_classes` they are the same. Any other tree numbers its nodes itself, and then a
class index, or a tensor in the order of the classes, passes every check of its range, but means other nodes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hierloss._core.checks import as_long, checked_nodes, require
from hierloss._core.hierarchy import Hierarchy, origin_of, tables_of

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
