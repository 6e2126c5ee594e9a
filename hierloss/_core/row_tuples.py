"""Named tuples of tensors that have an entry for each row."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from hierloss._core.transfers import to_cpu

RowTuple = TypeVar("RowTuple", bound=tuple[Any, ...])


def concatenated(parts: Sequence[RowTuple]) -> RowTuple:
    """The rows of all parts, on the CPU."""
    return type(parts[0])(*to_cpu([torch.cat(column) for column in zip(*parts, strict=True)]))


def taken(columns: RowTuple, rows: Any) -> RowTuple:
    """Some of the rows, by a mask, a slice or their numbers."""
    return type(columns)(*(column[rows] for column in columns))
