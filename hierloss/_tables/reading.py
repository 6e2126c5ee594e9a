"""A table in any format: where its header is, and then its rows, a part at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hierloss._tables import delimited
from hierloss._tables.source import MAX_CELL, File, Source, check_cells, long_cell
from hierloss._tables.spelling import quote, quote_all
from hierloss._tables.table import (
    Form,
    Table,
    TypedRow,
    cell_text,
    frame_table,
    is_json,
    joined,
    python_values,
    read_parquet,
    read_records,
)
from hierloss._tables.workbooks import note_on_broken, read_sheets

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 4096, 500_000


class TableFile:
    """A table that is checked from end to end, and gives its rows in parts each time it is iterated.

    Unnamed empty columns and empty rows are left out, but a single column keeps its gaps.

    Args:
        source: The file.
        parts: Reads all its rows, in parts. The first has the header and no rows.
        notes: What was guessed about it, or read as empty.
        form: How it is written.
        keep: Whether to hold the rows, so that the file is not read again.
    """

    def __init__(
        self,
        source: Source,
        parts: Callable[[], Iterable[Table]],
        notes: list[str],
        form: Form = Form(),
        *,
        keep: bool = False,
    ) -> None:
        self.source, self.notes, self._form = source, notes, form
        self._parts = list(parts()).__iter__ if keep else parts
        found = iter(self._parts())
        first = next(found)
        columns = {at for at, name in enumerate(first.header) if name.strip()}
        rows = used_rows = last_used = 0
        for part in found:
            for at, column in enumerate(part.cells.columns):
                if at not in columns and _filled(column).any():
                    columns.add(at)
                if column.nbytes > MAX_CELL and pc.max(sizes := pc.utf8_length(column)).as_py() > MAX_CELL:
                    raise long_cell(source.file, part.lines[np.argmax(sizes)])
            if len(used := _used_rows(part)):
                used_rows, last_used = used_rows + len(used), rows + int(used[-1]) + 1
            rows += len(part)
        if not columns:
            raise ValueError(f"{source.file} is empty")
        self._columns = sorted(columns)
        if len(columns) > 1:
            self._length = used_rows
        else:  # an empty record is a row even at the end, but an empty line there is not
            are_records = first.typed is not None and source.format != "workbook"
            self._length = rows if are_records else last_used
        self.empty = self._narrowed(first)  # the header without any rows

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Table]:
        left = len(self)
        yield self.empty
        for part in map(self._narrowed, self._parts()):
            rows = _used_rows(part) if len(self._columns) > 1 else np.arange(min(len(part), left))
            left -= len(rows)
            if len(rows):
                yield part if len(rows) == len(part) else part.take(rows)
        if left:
            raise ValueError(f"{self.source.file} changed while it was read")

    def whole(self) -> Table:
        return joined(list(self))

    def _narrowed(self, part: Table) -> Table:
        typed = part.typed and [part.typed[at] for at in self._columns]
        return replace(part, cells=part.cells.select(self._columns), typed=typed, form=self._form)


def read_table(file: File, *, expect: Sequence[str] = ()) -> Table:
    """`open_table`, with all of the rows."""
    return open_table(Source(file), expect, keep=True).whole()


def open_table(
    source: Source, expect: Sequence[str], *, quoting: str | None = None, keep: bool = False
) -> TableFile:
    """Open delimited text, a workbook, Parquet or JSON records.

    Args:
        source: Its content tells its format.
        expect: Column names that help to find the header below a title. They may be absent.
        quoting: A key of `delimited.DIALECTS`; by default the first that fits.
        keep: As for `TableFile`.
    """
    if source.format == "npy":
        raise ValueError(f"{source.file} is a NumPy array, not a table with a header")
    if source.format == "parquet":
        return TableFile(source, partial(_parquet_parts, source), [], keep=keep)
    if source.format == "workbook":
        return _open_workbook(source, expect)
    notes = []
    if not source.encoding.startswith("utf"):
        sample = next((line.strip() for line in source.lines() if not line.isascii()), "")
        start = max(next((at for at, x in enumerate(sample) if not x.isascii()), 0) - 30, 0)
        notes.append(
            f"Text read as {source.encoding}, as in {quote(sample[start : start + 80])}; if that is "
            "garbled, name its encoding (--encoding; in a run, data.encoding=)."
        )
    if is_json(source):
        header = list(dict.fromkeys(key for _, record in read_records(source) for key in record))
        return TableFile(source, partial(_json_parts, source, header), notes, keep=keep)

    sep, titles = delimited.find_layout(source, expect)
    line_end = source.head[0][len(source.head[0].rstrip("\r\n")) :] or Form().line_end
    form = Form(sep.replace(delimited.WHOLE_LINE, ","), source.encoding, line_end=line_end)

    def opened(way: str) -> TableFile:
        parts = partial(_text_parts, source, sep, way, titles, guessed=quoting is None)
        escapes = (
            ["A backslash before a quote is read as escaping it."]
            if way == "backslash" and not quoting
            else []
        )
        return TableFile(source, parts, notes + escapes, form, keep=keep)

    table = delimited.first_that_splits(opened, source, sep, quoting)
    if sep == delimited.WHOLE_LINE and not quoting:
        table.notes += _note_on_breaks(table)
    return table


def _note_on_breaks(table: TableFile) -> list[str]:
    """A note on cells of several lines, which in a single column could come of a stray quote."""
    breaks = (part.lines[np.asarray(pc.match_substring_regex(part.cells[0], "[\r\n]"))] for part in table)
    if not len(lines := np.concatenate(list(breaks))):
        return []
    return [
        f"Quoted texts that span several lines: {len(lines):,}, first on line {lines[0]}. If each line is a "
        "row, set quoting to none (--quoting)."
    ]


def _open_workbook(source: Source, expect: Sequence[str]) -> TableFile:
    sheets = read_sheets(source)
    heads = {name: [list(map(cell_text, row)) for _, row in s.rows[:300]] for name, s in sheets.items()}
    named = {name: found for name, head in heads.items() if (found := delimited.named_header(head, expect))}
    if named:
        most = max(found for found, _ in named.values())
        name, *others = (name for name, (found, _) in named.items() if found == most)
        at = named[name][1]
    else:
        name, *others = sorted(sheets, key=lambda name: -len(sheets[name].rows))
        others = [other for other in others if 2 * len(sheets[other].rows) > len(sheets[name].rows)]
        at = delimited.widest_header(heads[name])
    if others:
        raise ValueError(
            f"{source.file} has a table on each of the sheets {quote_all([name, *others])}; "
            "save the one to read as a file of its own"
        )
    header, (rows, broken) = heads[name][at], sheets[name]
    # A header may be merged over two rows. In a single column, its name may be a text too.
    body = [row for row in rows[at + 1 :] if row[1] != rows[at][1] or delimited.filled(header) == 1]
    cells = {(line, header[i]): what for (line, i), what in broken.items() if 0 <= i < len(header)}
    parts = [replace(part, broken=cells) for part in _parts(source, header, body, typed=True)]
    form = Form(sheet=name, other_sheets=[other for other in sheets if other != name])
    return TableFile(source, parts.__iter__, note_on_broken(list(broken.values())), form)


def _text_parts(source: Source, sep: str, quoting: str, titles: int, *, guessed: bool) -> Iterator[Table]:
    rows = islice(delimited.split_rows(source, sep, quoting, guessed=guessed), titles, None)
    return _parts(source, next(rows, (0, []))[1], rows, typed=False)


def _json_parts(source: Source, header: list[str]) -> Iterator[Table]:
    rows = ((line, list(map(record.get, header))) for line, record in read_records(source))
    return _parts(source, header, rows, typed=True)


def _parts(source: Source, header: list[str], rows: Iterable[TypedRow], *, typed: bool) -> Iterator[Table]:
    """The rows as tables of bounded size, after one without rows. `typed` cells are not yet text."""
    width, rows, padding = len(header), iter(rows), 0
    size = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // (width + 1) + 1)
    for batch in chain([[]], iter(lambda: list(islice(rows, size)), [])):
        flat: list[Any] = []
        if width > 1000:  # short rows under such a header would fill far more memory than their file
            check_cells(source.file, padding := padding + sum(width - len(cells) for _, cells in batch))
        for line, cells in batch:
            if len(cells) != width and delimited.filled(cells[width:]):
                raise delimited.Misquoted(
                    f"{source.file}, line {line}: {len(cells)} cells under a header of {width}, the last "
                    f"being {quote(cells[-1])}; put a cell that holds the separator in double quotes"
                )
            flat += cells if len(cells) == width else (cells + [""] * width)[:width]
        values = [flat[at::width] for at in range(width)]
        texts = [pa.array(list(map(cell_text, x)) if typed else x, pa.large_string()) for x in values]
        lines = np.array([line for line, _ in batch], np.int64)
        yield Table(source.file, pa.table(texts, names=header), lines, values if typed else None)


def _parquet_parts(source: Source) -> Iterator[Table]:
    rows = 0
    for typed in read_parquet(source):
        texts = [
            column.cast(pa.large_string()).fill_null("")
            if column.type in (pa.string(), pa.large_string()) or pa.types.is_integer(column.type)
            else pa.array(map(cell_text, python_values(column)), pa.large_string())
            for column in typed.columns
        ]
        lines = np.arange(rows + 1, (rows := rows + typed.num_rows) + 1)
        yield Table(source.file, pa.table(texts, names=typed.column_names), lines, typed.columns)


def _filled(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(column), ""))


def _used_rows(part: Table) -> np.ndarray:
    """The indices of the rows that hold anything."""
    used = np.zeros(len(part), bool)
    for column in part.cells.columns:
        if (used := used | _filled(column)).all():
            break
    return np.flatnonzero(used)


def as_table(source: Any, name: str, *, expect: Sequence[str] = ()) -> Table:
    """A file's rows, or all the cells of a DataFrame, which messages call `name`."""
    if not isinstance(source, pd.DataFrame):
        return read_table(source, expect=expect)
    return frame_table(source, name, np.arange(1, len(source) + 1), list(map(str, source.columns)))
