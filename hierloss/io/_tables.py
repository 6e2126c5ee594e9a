"""Tables in any format into columns of text."""

import csv
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hierloss.io import _cells, _delimited
from hierloss.io._cells import TypedRow, cell_text
from hierloss.io._delimited import MAX_CELL, Misquoted
from hierloss.io._source import File, Row, Source
from hierloss.io._spelling import fold, nearest, quote, quote_all, tidy

_CELLS_AT_ONCE = 200_000


@dataclass(frozen=True, eq=False)
class Table:
    """The rows of a file. Every cell is text, as it was written."""

    file: Path | str  # or what to call a DataFrame
    cells: pa.Table
    lines: np.ndarray  # the line, or the row of the sheet, on which each row starts
    typed: Sequence[pa.ChunkedArray | list[Any]] | None = None  # each column's values, if they have types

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
        raise ValueError(
            f"{self.file} has no column {name!r}; its columns are {quote_all(self.header, most=20)}{hint}"
        )

    def texts(self, columns: Sequence[str]) -> list[str]:
        """Each row's cells in these columns, tidied, with the non-empty ones joined by a full stop."""
        cells = [map(tidy, _values(self.cells[self.column(name)])) for name in columns]
        return [". ".join(filter(None, row)) for row in zip(*cells, strict=True)]


def read_table(file: File, *, expect: Sequence[str] = ()) -> Table:
    """Read delimited text, a workbook, Parquet or JSON records.

    Args:
        file: Its content tells its format.
        expect: Column names that help to find the header below a title. They may be absent.
    """
    return table_from(Source(file), expect)


def table_from(source: Source, expect: Sequence[str]) -> Table:
    """`read_table` for a file that is already open."""
    if source.format == "npy":
        raise ValueError(f"{source.file} is a NumPy array, not a table with a header")
    if source.format == "parquet":
        table = _from_parquet(source)
    elif source.format == "workbook":
        table = _from_workbook(source, expect)
    elif _cells.is_json(source):
        table = _from_typed(source, *_cells.record_rows(source, _cells.read_json(source)))
    else:
        table = _from_text(source, expect)
    for column in table.cells.columns:
        if (row := pc.index(pc.greater(pc.utf8_length(column), MAX_CELL), True).as_py()) >= 0:
            raise _delimited.long_cell(source, table.lines[row])
    return _without_blanks(table, records=table.typed is not None and source.format != "workbook")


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


def _from_text(source: Source, expect: Sequence[str]) -> Table:
    sep, titles = _delimited.find_layout(source, expect)
    # Typed by hand, a space may precede an opening quote; written by a script, quotes may mean nothing.
    dialects: list[dict[str, Any]] = [{}, {"skipinitialspace": True}]
    if sep in ("\t", _delimited.WHOLE_LINE):
        dialects.append({"quoting": csv.QUOTE_NONE})
    errors = []
    for dialect in dialects:
        try:
            rows = islice(_delimited.split_rows(source, sep, **dialect), titles, None)
            return _from_rows(source, next(rows)[1], rows)
        except Misquoted as error:
            errors.append(error)
    raise ValueError(*errors[0].args)


def _from_rows(source: Source, header: list[str], rows: Iterable[Row]) -> Table:
    width, rows = len(header), iter(rows)
    lines, chunks = array("q"), []
    while batch := list(islice(rows, _CELLS_AT_ONCE // max(width, 20) + 1)):
        flat = []
        for line, cells in batch:
            if len(cells) != width:
                if _delimited.filled(cells[width:]):
                    raise Misquoted(
                        f"{source.file}, line {line}: {len(cells)} cells under a header of {width}, the last "
                        f"being {quote(cells[-1])}; put a cell that holds the separator in double quotes"
                    )
                cells = (cells + [""] * width)[:width]
            lines.append(line)
            flat += cells
        chunks.append([pa.array(flat[at::width], pa.large_string()) for at in range(width)])
    columns = [pa.chunked_array([chunk[at] for chunk in chunks], pa.large_string()) for at in range(width)]
    return Table(source.file, pa.table(columns, names=header), np.asarray(lines))


def _from_typed(source: Source, header: list[str], rows: list[TypedRow]) -> Table:
    table = _from_rows(source, header, ((line, list(map(cell_text, cells))) for line, cells in rows))
    typed = [[cells[at] if at < len(cells) else None for _, cells in rows] for at in range(len(header))]
    return Table(source.file, table.cells, table.lines, typed)


def _from_workbook(source: Source, expect: Sequence[str]) -> Table:
    sheets = _cells.read_sheets(source)
    heads = {name: [list(map(cell_text, row)) for _, row in rows[:300]] for name, rows in sheets.items()}
    named = {name: found for name, head in heads.items() if (found := _delimited.named_header(head, expect))}
    if named:
        most = max(found for found, _ in named.values())
        name, *others = (name for name, (found, _) in named.items() if found == most)
        at = named[name][1]
    else:
        name, *others = sorted(sheets, key=lambda name: -len(sheets[name]))
        others = [other for other in others if 2 * len(sheets[other]) > len(sheets[name])]
        at = _delimited.widest_header(heads[name])
    if others:
        raise ValueError(
            f"{source.file} has a table on each of the sheets {quote_all([name, *others])}; "
            "save the one to read as a file of its own"
        )
    return _from_typed(source, heads[name][at], sheets[name][at + 1 :])


def _from_parquet(source: Source) -> Table:
    typed = _cells.read_parquet(source)
    columns = [
        column.cast(pa.large_string()).fill_null("")
        if column.type in (pa.string(), pa.large_string()) or pa.types.is_integer(column.type)
        else pa.array(map(cell_text, _values(column)), pa.large_string())
        for column in typed.columns
    ]
    lines = np.arange(1, typed.num_rows + 1)
    return Table(source.file, pa.table(columns, names=typed.column_names), lines, typed.columns)


def _without_blanks(table: Table, *, records: bool) -> Table:
    """Drop unnamed empty columns and empty rows. A single column keeps its gaps, or all its `records`."""
    used = [np.asarray(pc.not_equal(pc.utf8_trim_whitespace(column), "")) for column in table.cells.columns]
    columns = [at for at, name in enumerate(table.header) if name.strip() or used[at].any()]
    if not columns:
        raise ValueError(f"{table.file} is empty")
    rows = np.flatnonzero(np.any(used, axis=0))
    if len(columns) == 1:
        rows = np.arange(len(table) if records else rows.max(initial=-1) + 1)
    cells, typed = table.cells.select(columns), table.typed and [table.typed[at] for at in columns]
    if len(rows) < len(table):
        cells, typed = cells.take(rows), typed and [_take(column, rows) for column in typed]
    return Table(table.file, cells, table.lines[rows], typed)


def _take(column: pa.ChunkedArray | list[Any], rows: np.ndarray) -> pa.ChunkedArray | list[Any]:
    return [column[row] for row in rows] if isinstance(column, list) else column.take(rows)


def _values(column: pa.ChunkedArray) -> Iterable[Any]:
    for start in range(0, len(column), 10_000):
        yield from column.slice(start, 10_000).to_pylist()
