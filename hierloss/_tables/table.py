"""Rows of a table in memory, with every cell as text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from hierloss._tables.delimited import HEADER_WITHIN
from hierloss._tables.records import cell_text
from hierloss._tables.spelling import fold, nearest, quote, quote_all, tidy


@dataclass(frozen=True, eq=False)
class Table:
    """The rows of a file. Every cell is text, as it was written."""

    file: Path | str  # or what to call a DataFrame
    cells: pa.Table
    lines: np.ndarray  # the line, or the row of the sheet, on which each row starts
    typed: Sequence[pa.ChunkedArray | list[Any]] | None = None  # each column's values, if they have types
    broken: Mapping[tuple[int, str], str] = field(default_factory=dict)  # see `Sheet`; by line and header

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def header(self) -> list[str]:
        return self.cells.column_names

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.cells.to_pandas()

    def find(self, name: str) -> str | None:
        """The header that is `name` but for case and spacing, if there is one."""
        matches = [header for header in self.header if header == name]
        matches = matches or [header for header in self.header if fold(header) == fold(name)]
        if len(matches) > 1:
            raise ValueError(f"{self.file} has {len(matches)} columns named {name!r}; rename all but one")
        return matches[0] if matches else None

    def column(self, name: str) -> str:
        """As `find`, for a column that must be there."""
        if (header := self.find(name)) is not None:
            return header
        hint = f"; the nearest is {quote(near)}" if (near := nearest(name, self.header)) else ""
        if not near and isinstance(self.file, Path):
            hint = f" (the limit on rows above a header is {HEADER_WITHIN - 1})"
        raise ValueError(
            f"{self.file} has no column {name!r}; its columns are {quote_all(self.header, most=20)}{hint}"
        )

    def texts(self, columns: Sequence[str]) -> list[str]:
        """Each row's cells in these columns, tidied, with the non-empty ones joined by a full stop."""
        cells = [map(tidy, _values(self.cells[self.column(name)])) for name in columns]
        return [". ".join(filter(None, row)) for row in zip(*cells, strict=True)]

    def take(self, rows: np.ndarray) -> "Table":
        typed = self.typed and [
            [column[row] for row in rows] if isinstance(column, list) else column.take(rows)
            for column in self.typed
        ]
        return replace(self, cells=self.cells.take(rows), lines=self.lines[rows], typed=typed)


def joined(parts: Sequence[Table]) -> Table:
    """One table from its consecutive parts."""
    typed = parts[0].typed and [
        list(chain(*columns)) if isinstance(columns[0], list) else _chained(columns)
        for columns in zip(*(part.typed or () for part in parts), strict=True)
    ]
    cells = pa.concat_tables(part.cells for part in parts)
    return replace(parts[0], cells=cells, lines=np.concatenate([part.lines for part in parts]), typed=typed)


def _chained(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], columns[0].type)


def frame_table(frame: pd.DataFrame, name: str, lines: np.ndarray, wanted: Sequence[str]) -> Table:
    """A DataFrame as a table. Only the `wanted` columns get their cells, since others may hold anything."""
    header, folded = [str(column) for column in frame.columns], set(map(fold, wanted))
    columns = [
        pa.array(map(cell_text, cells.astype(object).where(cells.notna(), None)), pa.large_string())
        if fold(column) in folded
        else pa.nulls(len(frame))
        for column, (_, cells) in zip(header, frame.items(), strict=True)
    ]
    return Table(name, pa.table(columns, names=header), lines)


def _values(column: pa.ChunkedArray) -> Iterable[Any]:
    for start in range(0, len(column), 10_000):
        yield from column.slice(start, 10_000).to_pylist()
