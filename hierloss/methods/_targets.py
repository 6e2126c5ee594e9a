"""The target of a batch, as the contract of `Method` defines it."""

from torch import Tensor

from hierloss._core.checks import check_rows, checked_labels
from hierloss._core.tables import Tables


def checked_target(features: Tensor, target: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
    """A label for every row of `features`, and the mask of the rows that are not ignored."""
    labels, counted = checked_labels(target, tables.label_columns, -100)
    check_rows(features, target)
    return labels, counted
