"""Named tuples of tensors that have an entry for each row."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch

RowTuple = TypeVar("RowTuple", bound=tuple[Any, ...])


def concatenated(parts: Sequence[RowTuple]) -> RowTuple:
    """The rows of all parts, on the CPU."""
    return type(parts[0])(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


def taken(columns: RowTuple, rows: Any) -> RowTuple:
    """Some of the rows, by a mask, a slice or their numbers."""
    return type(columns)(*(column[rows] for column in columns))
