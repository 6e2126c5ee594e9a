"""Writing files, which appear whole or not at all: text, and tables as CSV, Parquet or xlsx."""

import csv
import datetime
import math
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hierloss._tables.source import File
from hierloss._tables.spelling import quote_all
from hierloss._tables.table import Table, cell_text

_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CELL = 1_048_576, 16_384, 32_767
_ELSEWHERE = "write .csv or .parquet instead"
_TIME_STYLES = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_Parts = Iterator[tuple[Table, pa.Table]]  # some rows of a table, and the columns to write beside them
# What a spreadsheet would run: an = or an @ before anything, or a sign before a name that it could call.
_FORMULA = r"^[\t\r\n]*([=@]\s*\S|[-+][^\pL]*\pL)"
_NUMBER = r"^[-+](([0-9]+[.,]?[0-9]*|[.,][0-9]+)[eE][-+]?[0-9]+|inf)$"
_ROW_GROUP = 50_000


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary sibling to write to. It replaces `path` on success and is removed on failure."""
    target = Path(path).resolve()  # write through a link rather than over it
    draft = target.with_name(f".{target.name[:40]}.{uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise naming(path, error) from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """As UTF-8, and with the same line ends on every system."""
    with atomic_file(path) as draft:
        draft.write_bytes(text.encode(errors="replace"))


def naming(path: str | os.PathLike[str], error: BaseException) -> OSError:
    """The error of a failed write, with the name that the user knows in place of a draft's or none."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, os.fspath(path))
    return OSError(f"cannot write {path}: {error}")


def check_fits(table: Iterable[Table]) -> None:
    rows = 0
    for part in table:
        if (rows := rows + len(part)) >= _XLSX_ROWS or len(part.header) > _XLSX_COLUMNS:
            raise ValueError(
                f"{part.file} does not fit in xlsx, which holds {_XLSX_ROWS - 1:,} rows of "
                f"{_XLSX_COLUMNS:,} columns; {_ELSEWHERE}"
            )
        for name, column in zip(part.header, part.cells.columns, strict=True):
            for line, text in zip(part.lines, column.to_pylist(), strict=True):
                if len(text) > _XLSX_CELL:
                    raise ValueError(f"{part.file}, line {line}, column {name!r}: {_too_long(text)}")


@contextmanager
def new_sheet(
    file: Path, name: str | None = None
) -> Iterator[tuple[Any, Any, Callable[[int, int, Any, Any], None]]]:
    """XlsxWriter's workbook, its one sheet, and `write(row, column, value, style)`, for row after row."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    options = {"constant_memory": True, "use_zip64": True}
    try:
        with tempfile.TemporaryDirectory() as scratch, Workbook(file, options | {"tmpdir": scratch}) as book:
            sheet = book.add_worksheet(name)
            times = {kind: book.add_format({"num_format": style}) for kind, style in _TIME_STYLES.items()}
            yield book, sheet, partial(_write_cell, sheet, times)
    except FileCreateError as error:
        raise OSError(f"the workbook could not be written: {error}") from None


def _write_cell(sheet: Any, times: dict[type, Any], row: int, column: int, value: Any, style: Any) -> None:
    kind = next((kind for kind in times if isinstance(value, kind)), None)
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float | Decimal) and math.isfinite(value) and abs(float(value)) < 1e15:
        sheet.write_number(row, column, value)
    elif kind and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1901) > 1900:
        sheet.write_datetime(row, column, value, times[kind])
    elif text := cell_text(value):  # also whatever a spreadsheet would round or shift
        if len(text) > _XLSX_CELL:
            raise ValueError(f"row {row + 1}, column {column + 1} of the output: {_too_long(text)}")
        if text.startswith("<r>") and text.endswith("</r>"):  # which xlsxwriter would take for its own XML
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text, style)


def _too_long(text: str) -> str:
    return f"a cell of {len(text):,} characters is past the {_XLSX_CELL:,} of xlsx; {_ELSEWHERE}"


def python_values(column: pa.ChunkedArray | list[Any]) -> list[Any]:
    if isinstance(column, list):
        return column
    if column.type == pa.float32():  # 0.1, not 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()


def check_output(path: File, suffixes: Sequence[str] = (".csv", ".parquet", ".xlsx")) -> None:
    """Refuse a path that could not be written to, or that has none of the `suffixes`."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder; name a file in it, such as {path / ('coded' + suffixes[0])}"
        )
    if path.suffix.lower() not in suffixes:
        endings = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise ValueError(f"cannot tell a format from the name {str(path)!r}; end it in {endings}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write {path.name} in; create it first")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the folder {path.parent} cannot be written to; choose another")


def write_table(
    path: File,
    table: Iterable[Table],
    results: Callable[[Table], pd.DataFrame],
    *,
    bom: bool = False,
    keep_formulas: bool = False,
    from_excel: bool = False,
) -> list[str]:
    """Write each row with its results, and return notes on that. The file appears only when it is complete.

    Args:
        path: Its suffix sets the format.
        table: The parts of a table, which may be iterated twice.
        results: Gives the columns to add to a part.
        bom: Whether CSV starts with the mark by which Excel knows UTF-8.
        keep_formulas: Whether to leave CSV cells as they are, even if a spreadsheet would run them.
        from_excel: Whether the result is likely to be opened in Excel.
    """
    check_output(path)
    path = Path(path).expanduser()
    parts = ((part, _arrow(results(part))) for part in table)
    with atomic_file(path) as draft:
        if path.suffix.lower() != ".csv":
            (_write_xlsx if path.suffix.lower() == ".xlsx" else _write_parquet)(draft, table, parts)
            return []
        guarded, is_ascii = _write_csv(draft, parts, bom=bom, keep_formulas=keep_formulas)
    notes = []
    if guarded:
        notes.append(
            f"Cells that a spreadsheet would run as formulas, written with a ' before them: {guarded:,}. "
            "--keep-formulas leaves them as they are."
        )
    if from_excel and not (bom or is_ascii):
        notes.append("Excel garbles the accents in such a CSV file; for Excel, add --bom or write .xlsx.")
    return notes


def write_frame(path: Path, frame: pd.DataFrame) -> None:
    """A small table of the program's own as CSV, with a `'` before any cell that a spreadsheet would run."""
    cells = _arrow(frame)
    with atomic_file(path) as draft:
        part = Table(path, cells.select([]), np.arange(len(frame)))
        _write_csv(draft, iter([(part, cells)]), bom=False, keep_formulas=False, line_end="\n")


def _arrow(results: pd.DataFrame) -> pa.Table:
    columns = [
        pa.array(column, pa.large_string() if column.dtype.kind == "O" else None, from_pandas=True)
        for _, column in results.items()
    ]
    return pa.table(columns, names=list(results.columns))


def _write_csv(
    draft: Path, parts: _Parts, *, bom: bool, keep_formulas: bool, line_end: str = "\r\n"
) -> tuple[int, bool]:
    """Write the rows. Returns how many formulas got a `'` before them, and whether all text is ASCII."""
    guarded, is_ascii = 0, True

    def values(column: pa.ChunkedArray) -> list[Any]:
        nonlocal guarded, is_ascii
        cells = python_values(column)
        if column.type == pa.large_string():
            is_ascii = is_ascii and pc.all(pc.string_is_ascii(column), min_count=0).as_py()
            is_formula = pc.and_not(*(pc.match_substring_regex(column, x) for x in (_FORMULA, _NUMBER)))
            for row in () if keep_formulas else np.flatnonzero(is_formula.fill_null(False)):
                cells[row], guarded = "'" + cells[row], guarded + 1
        return cells

    with draft.open("w", encoding="utf-8-sig" if bom else "utf-8", newline="") as out:
        writer = csv.writer(out, lineterminator=line_end)
        for at, (part, results) in enumerate(parts):
            if at == 0:
                writer.writerow(values(pa.array(part.header + results.column_names, pa.large_string())))
            writer.writerows(zip(*map(values, part.cells.columns + results.columns), strict=True))
    return guarded, is_ascii


def _write_parquet(draft: Path, table: Iterable[Table], parts: _Parts) -> None:
    from pyarrow import parquet

    types = _column_types(table)

    def joined(part: Table, results: pa.Table) -> pa.Table:
        header = part.header + results.column_names
        if repeated := [name for name, uses in Counter(header).items() if uses > 1]:
            raise ValueError(f"Parquet cannot hold two columns named {quote_all(repeated)}; rename one")
        own = map(_as_type, part.typed or part.cells.columns, part.cells.columns, types)
        return pa.table([*own, *results.columns], names=header)

    waiting = joined(*next(parts))
    with parquet.ParquetWriter(draft, waiting.schema) as writer:
        for part in parts:
            if waiting.num_rows >= _ROW_GROUP:
                writer.write_table(waiting)
                waiting = waiting.schema.empty_table()
            waiting = pa.concat_tables([waiting, joined(*part).cast(waiting.schema)])
        writer.write_table(waiting)


def _column_types(table: Iterable[Table]) -> list[pa.DataType | None]:
    """The type of each column of Python values, if all its cells share one."""
    found: list[set[type]] = []
    for part in table:
        found = found or [set() for _ in part.header]
        if not (part.typed and isinstance(part.typed[0], list)):
            break
        for kinds, values in zip(found, part.typed, strict=True):
            kinds.update(object if type(x) is int and abs(x) >= 2**63 else type(x) for x in values)
    given = [kinds - {type(None)} for kinds in found]
    return [next((stored for stored, held in _PARQUET_TYPES if x and x <= held), None) for x in given]


def _as_type(values: pa.ChunkedArray | list[Any], texts: pa.ChunkedArray, kind: pa.DataType | None) -> Any:
    if not isinstance(values, list):
        return values
    if kind == pa.float64():
        values = [None if value is None else float(value) for value in values]
    elif kind == pa.timestamp("us"):
        return pa.array(pd.to_datetime(values), kind)
    return texts if kind is None else pa.array(values, kind)


def _write_xlsx(draft: Path, table: Iterable[Table], parts: _Parts) -> None:
    check_fits(table)  # before any row is coded
    with new_sheet(draft) as (_, sheet, write):
        sheet.freeze_panes(1, 0)
        for row, cells in enumerate(_typed_rows(parts)):
            for at, value in enumerate(cells):
                write(row, at, value, None)


def _typed_rows(parts: _Parts) -> Iterator[Iterable[Any]]:
    for at, (part, results) in enumerate(parts):
        if at == 0:
            yield part.header + results.column_names
        columns = [*(part.typed or part.cells.columns), *results.columns]
        yield from zip(*map(python_values, columns), strict=True)


_PARQUET_TYPES: list[tuple[pa.DataType, set[type]]] = [  # each with the types that it can hold
    (pa.string(), {str}),
    (pa.bool_(), {bool}),
    (pa.int64(), {int}),
    (pa.float64(), {int, float, Decimal}),
    (pa.date32(), {datetime.date}),
    (pa.timestamp("us"), {datetime.date, datetime.datetime}),  # midnight is a date
    (pa.time64("us"), {datetime.time}),
    (pa.duration("us"), {datetime.timedelta}),
]
