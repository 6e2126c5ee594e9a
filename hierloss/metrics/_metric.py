"""What every metric shares: checked rows in, one table of counts as the state."""

import hashlib
from abc import abstractmethod
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import Tables, take_columns
from hierloss._core.targets import Classes, check_one_order, checked_target, label_order
from hierloss._core.tensors import as_long, check_rows, check_width, checked_nodes
from hierloss._core.tree_module import Constant, check_tree


class TreeMetric(Metric):
    """A metric whose whole state is one int64 tensor, so that no order of batches or ranks changes it."""

    is_differentiable = False
    full_state_update = False
    plot_lower_bound = 0.0

    def __init__(self, tree: Hierarchy, *, ignore_index: int | None = -100, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_tree(tree)
        self.tree, self.ignore_index = tree, ignore_index

    def _add_counts(self, *shape: int, option: object = None) -> None:
        # A MetricCollection merges for good any metrics whose states agree in name and value after one
        # batch. So the name stands for everything that decides what is counted.
        identity = (type(self).__qualname__, self.tree.fingerprint, self.ignore_index, option)
        self._state_name = "counts_" + hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self.add_state(self._state_name, torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    @property
    def _counts(self) -> Tensor:
        return getattr(self, self._state_name)

    @property
    def _tables(self) -> Tables:
        return tables_of(self.tree, self._counts.device)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count a batch. `target` holds node ids, in any number of dimensions."""
        # Ignored rows stay, with a weight of 0: dropping them would wait for the device.
        target, counted = checked_target(target, self.tree, self.ignore_index, any_node=True)
        self._count(self._rows(preds, target, counted), target.flatten(), counted.flatten().long())

    def _rows(self, preds: Tensor, target: Tensor, counted: Tensor) -> Tensor:
        """`preds`, checked, with one dimension of rows."""
        if as_long(preds, "preds").shape != target.shape:
            raise ValueError(
                f"preds and target must have one shape, got {list(preds.shape)} and {list(target.shape)}"
            )
        return checked_nodes(preds.long() * counted, len(self.tree), "preds").flatten()

    @abstractmethod
    def _count(self, preds: Tensor, target: Tensor, counted: Tensor) -> None:
        """Add to `_counts` the rows where `counted` is 1."""

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot a value or a sequence of them, by default `compute()`. Returns the figure and the axes."""
        return self._plot(val, ax)


class LogitMetric(TreeMetric):
    """A metric of logits `[..., labels]`, which `_count` gets in the order of `tree.labels`; NaN is −∞."""

    def __init__(self, tree: Hierarchy, *, classes: Classes | None, **kwargs: Any) -> None:
        super().__init__(tree, **kwargs)
        if classes is None:
            check_one_order(tree, "the logits")
        self._order = None if classes is None else Constant(label_order(classes, tree))

    def _add_counts(self, *shape: int, option: object = None) -> None:
        super()._add_counts(*shape, option=(option, self._order and self._order.cpu.tolist()))

    def _rows(self, preds: Tensor, target: Tensor, counted: Tensor) -> Tensor:
        check_width(preds, len(self._tables.labels), "one logit for each of tree.labels")
        check_rows(preds, target)
        rows = preds.detach().reshape(-1, preds.shape[-1])
        if self._order:
            rows = take_columns(rows, self._order.on(rows.device))
        return rows.masked_fill(rows.isnan(), -torch.inf)


def mean(total: Tensor, rows: Tensor) -> Tensor:
    """`total / rows`, and 0 over no rows, as in torchmetrics."""
    return total / rows.clamp_min(1)


def checked_choice(value: str, name: str, *choices: str) -> str:
    """`value`, refused unless it is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def checked_count(value: int, name: str, most: int, why: str) -> int:
    """`value`, refused unless it is a whole number from 1 to `most`, which `why` names."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= value <= most:
        raise ValueError(f"{name} must be a whole number from 1 to {most} ({why}), got {value!r}")
    return int(value)
