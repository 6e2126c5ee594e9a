"""A table and its results into CSV, Parquet or xlsx, batch by batch."""

import csv
import datetime
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from hierloss.io._atomic import atomic_file
from hierloss.io._cells import cell_text
from hierloss.io._source import File
from hierloss.io._spelling import quote_all
from hierloss.io._tables import Table

Batches = Iterable[tuple[int, pa.Table]]  # the index of a batch's first row, and its result columns
_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CELL = 1_048_576, 16_384, 32_767
_XLSX_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_ROW_GROUP = 50_000
_ELSEWHERE = "write .csv or .parquet instead"


def check_output(path: File) -> None:
    """Refuse a path that `write_table` could not write to."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file in it, such as {path / 'coded.csv'}")
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(
            f"cannot tell a format from the name {str(path)!r}; end it in .csv, .parquet or .xlsx"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write {path.name} in; create it first")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the folder {path.parent} cannot be written to; choose another")


def write_table(path: File, table: Table, results: Iterable[pd.DataFrame]) -> None:
    """Write each row of `table` with its results, which come in consecutive batches.

    The suffix sets the format. The file appears only when it is complete.
    """
    check_output(path)
    path = Path(path).expanduser()
    batches = _numbered(table, results)
    first = next(batches)
    with atomic_file(path) as draft:
        header = table.header + first[1].column_names
        _WRITERS[path.suffix.lower()](draft, table, header, chain([first], batches))


def _numbered(table: Table, results: Iterable[pd.DataFrame]) -> Iterator[tuple[int, pa.Table]]:
    start, batch = 0, None
    for batch in results:
        columns = [
            pa.array(column, pa.large_string() if column.dtype.kind == "O" else None, from_pandas=True)
            for _, column in batch.items()
        ]
        if start + len(batch) <= len(table):
            yield start, pa.table(columns, names=list(batch.columns))
        start += len(batch)
    if start != len(table) or batch is None:
        raise ValueError(f"got results for {start:,} rows, but {table.file} has {len(table):,}")


def _write_csv(draft: Path, table: Table, header: list[str], batches: Batches) -> None:
    with draft.open("w", encoding="utf-8", newline="") as out:
        writer = csv.writer(out)
        writer.writerow(header)
        for start, results in batches:
            columns = table.cells.slice(start, results.num_rows).columns + results.columns
            writer.writerows(zip(*map(_python_values, columns), strict=True))


def _write_parquet(draft: Path, table: Table, header: list[str], batches: Batches) -> None:
    from pyarrow import parquet

    if repeated := [name for name, uses in Counter(header).items() if uses > 1]:
        raise ValueError(f"Parquet cannot hold two columns named {quote_all(repeated)}; rename one")
    own = list(map(_one_type, table.typed or table.cells.columns, table.cells.columns))
    parts = (
        pa.table([column.slice(start, results.num_rows) for column in own] + results.columns, names=header)
        for start, results in batches
    )
    waiting = next(parts)
    with parquet.ParquetWriter(draft, waiting.schema) as writer:
        for part in parts:
            if waiting.num_rows >= _ROW_GROUP:
                writer.write_table(waiting)
                waiting = waiting.schema.empty_table()
            waiting = pa.concat_tables([waiting, part.cast(waiting.schema)])
        writer.write_table(waiting)


def _one_type(values: pa.ChunkedArray | list[Any], texts: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """A column with its own type if its cells share one, else as text."""
    if not isinstance(values, list):
        return values
    types = set(map(type, values)) - {type(None)}
    if types == {datetime.date, datetime.datetime}:  # a workbook gives midnight as a date
        return pa.array(pd.to_datetime(values))
    if types in ({Decimal}, {int, Decimal}, {int, float}):
        return pa.array([None if value is None else float(value) for value in values])
    try:
        return pa.array(values) if len(types) == 1 and not types & {list, dict} else texts
    except (pa.ArrowException, OverflowError):
        return texts


def _write_xlsx(draft: Path, table: Table, header: list[str], batches: Batches) -> None:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    if len(table) >= _XLSX_ROWS or len(header) > _XLSX_COLUMNS:
        raise ValueError(
            f"{len(table):,} rows of {len(header):,} columns do not fit in xlsx, which holds "
            f"{_XLSX_ROWS - 1:,} of {_XLSX_COLUMNS:,}; {_ELSEWHERE}"
        )
    for name, column in zip(table.header, table.cells.columns, strict=True):  # before any row is coded
        for line, text in zip(table.lines, column.to_pylist(), strict=True):
            if problem := _unfit(text):
                raise ValueError(f"{table.file}, line {line}, column {name!r}: {problem}")
    options = {"constant_memory": True, "use_zip64": True}
    try:
        with tempfile.TemporaryDirectory() as scratch, Workbook(draft, options | {"tmpdir": scratch}) as book:
            sheet = book.add_worksheet()
            sheet.freeze_panes(1, 0)
            styles = {kind: book.add_format({"num_format": style}) for kind, style in _TIME_STYLES.items()}
            for row, cells in enumerate(chain([header], _typed_rows(table, batches))):
                for at, value in enumerate(cells):
                    _write_cell(sheet, row, at, value, styles)
    except FileCreateError as error:
        raise OSError(f"the workbook could not be written: {error}") from None


def _typed_rows(table: Table, batches: Batches) -> Iterator[tuple[Any, ...]]:
    for start, results in batches:
        own = [column[start : start + results.num_rows] for column in table.typed or table.cells.columns]
        yield from zip(*map(_python_values, own + results.columns), strict=True)


def _write_cell(sheet: Any, row: int, column: int, value: Any, styles: dict[type, Any]) -> None:
    kind = next((kind for kind in styles if isinstance(value, kind)), None)
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int | float | Decimal) and math.isfinite(value) and abs(float(value)) < 1e15:
        sheet.write_number(row, column, value)
    elif kind and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1901) > 1900:
        sheet.write_datetime(row, column, value, styles[kind])
    elif text := cell_text(value):  # also whatever a spreadsheet would round or shift
        if problem := _unfit(text):
            raise ValueError(f"row {row + 1}, column {column + 1} of the output: {problem}")
        if text.startswith("<r>") and text.endswith("</r>"):  # which xlsxwriter would take for its own XML
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text)


def _unfit(text: str) -> str | None:
    if len(text) > _XLSX_CELL:
        return f"a cell of {len(text):,} characters is past the {_XLSX_CELL:,} of xlsx; {_ELSEWHERE}"
    if illegal := _XLSX_ILLEGAL.search(text):
        return f"xlsx cannot hold the control character {illegal[0]!r}; remove it, or {_ELSEWHERE}"
    return None


def _python_values(column: pa.ChunkedArray | list[Any]) -> list[Any]:
    if isinstance(column, list):
        return column
    if column.type == pa.float32():  # 0.1, not 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()


_TIME_STYLES = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_WRITERS = {".csv": _write_csv, ".parquet": _write_parquet, ".xlsx": _write_xlsx}
