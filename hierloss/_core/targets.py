"""What a target can be: node ids or a distribution, weighted, smoothed, or known only in part."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hierloss._core.checks import as_long, check_rows, checked_labels, checked_nodes, require
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.sums import sum_upward_
from hierloss._core.tree_module import Constant


class Labels(NamedTuple):
    """One label for each row."""

    nodes: Tensor  # [rows]; any label where the row is ignored
    weights: Tensor  # [rows]: each row's factor, and its part in a mean's divisor; 0 where it is ignored


class Shares(NamedTuple):
    """Each row's weighted belief in each node."""

    exactly: Tensor  # [rows, n]: that the label is this node
    within: Tensor  # [rows, n]: that the label is somewhere in this node's subtree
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
    ) -> None:
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing!r}")
        self.tree, self.ignore_index = tree, ignore_index
        self.smoothing, self.partial = label_smoothing, partial_labels
        self.weight = None if weight is None else Constant(_node_weights(weight, tree))

    def read(self, target: Tensor, scores: Tensor, dtype: torch.dtype) -> Labels | Shares:
        """The target of `scores` `[..., columns]`, with its leading dimensions made into one."""
        tables = tables_of(self.tree, scores.device)
        weight = None if self.weight is None else self.weight.on(scores.device).to(dtype)
        if is_soft(target, scores):
            check_rows(scores, target[..., 0])
            exactly = self._over_nodes(target.reshape(-1, target.shape[-1]).to(dtype))
            return self._shares(exactly, exactly.new_ones(exactly.shape[0]), weight)

        counted = as_long(target, "target") != self.ignore_index
        if self.partial:
            nodes = checked_nodes(torch.where(counted, target, 0), len(self.tree), "target")
        else:
            nodes, _ = checked_labels(target, tables.label_columns, self.ignore_index)
        check_rows(scores, target)
        nodes, counts = nodes.reshape(-1), counted.reshape(-1).to(dtype)
        weights = counts if weight is None else counts * weight[nodes]
        if not (self.partial or self.smoothing):
            return Labels(nodes, weights)
        one_hot = (nodes[:, None] == torch.arange(len(self.tree), device=nodes.device)).to(dtype)
        shares = self._shares(one_hot, weights, weight)
        return Shares(shares.exactly * counts[:, None], shares.within * counts[:, None], weights)

    def _over_nodes(self, soft: Tensor) -> Tensor:
        """A distribution over the labels or over all nodes, as one over all nodes."""
        tables, n = tables_of(self.tree, soft.device), len(self.tree)
        if soft.shape[1] not in (n, len(tables.labels)):
            raise ValueError(
                f"a soft target needs a column for each of {len(tables.labels)} labels or of {n} nodes, "
                f"got {soft.shape[1]}"
            )
        require(soft >= 0, soft, "in a soft target is no probability")
        if soft.shape[1] != n:
            return soft.new_zeros(soft.shape[0], n).index_copy(1, tables.labels, soft)
        if not self.partial:
            require(
                (soft == 0) | (tables.label_columns >= 0),
                soft,
                "in a soft target is on a node that is no label",
            )
        return soft

    def _shares(self, belief: Tensor, weights: Tensor, weight: Tensor | None) -> Shares:
        tables = tables_of(self.tree, belief.device)
        is_inner = torch.zeros_like(tables.parents, dtype=torch.bool).index_fill(0, tables.parents, True)
        within = belief * (is_inner & self.partial)
        exactly = belief - within
        if self.smoothing:  # which leaves partial labels alone, or the columns below them would have a loss
            uniform = (tables.label_columns >= 0).to(belief.dtype) / len(tables.labels)
            exactly = (1 - self.smoothing) * exactly + self.smoothing * (
                1 - within.sum(1, keepdim=True)
            ) * uniform
        return (
            Shares(exactly, within, weights)
            if weight is None
            else Shares(exactly * weight, within * weight, weights)
        )


def is_soft(target: Tensor, scores: Tensor) -> bool:
    return isinstance(target, Tensor) and target.is_floating_point() and target.ndim == scores.ndim


def _node_weights(weight: Sequence[float] | Tensor, tree: Hierarchy) -> Tensor:
    """`[n]`. Given one for each label, any other node weighs the mean of the labels below it."""
    tables, values = tables_of(tree), torch.as_tensor(weight, dtype=torch.float64, device="cpu")
    if values.shape not in ((len(tables.labels),), (len(tree),)):
        raise ValueError(
            f"weight needs one number for each of tree.labels ({len(tables.labels)}) or for each node "
            f"({len(tree)}), got the shape {list(values.shape)}"
        )
    require((values >= 0) & values.isfinite(), values, "in weight must be finite and not negative")
    if len(values) < len(tree):
        sums = values.new_zeros(2, len(tree)).index_copy(1, tables.labels, torch.stack([values, values**0]))
        total, labels = sum_upward_(sums, tables.parents, tree.level_starts)
        values = total / labels
    return values.float()
