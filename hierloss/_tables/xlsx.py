"""Cells into a workbook, each as what it is: a text is never a formula."""

import datetime
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from hierloss._tables.records import cell_text
from hierloss._tables.table import Table

_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CELL = 1_048_576, 16_384, 32_767
_ELSEWHERE = "write .csv or .parquet instead"
_TIME_STYLES = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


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
