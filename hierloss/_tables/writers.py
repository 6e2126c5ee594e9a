"""Tables written with their answers, as CSV, Parquet or xlsx, in the form that they came in."""

import datetime
import math
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hierloss._tables.numbers import marks_of
from hierloss._tables.output import Output
from hierloss._tables.spelling import quote_all
from hierloss._tables.table import Form, Formatted, Table, cell_text, python_values

TABLE_SUFFIXES = (".csv", ".parquet", ".xlsx")
_XLSX_ROWS, _XLSX_COLUMNS, _XLSX_CELL = 1_048_576, 16_384, 32_767
_ELSEWHERE = "write .csv or .parquet instead"
_TIME_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}
_PARQUET_TYPES: list[tuple[pa.DataType, set[object]]] = [  # each with the `_kind`s that it can hold
    (pa.string(), {str}),
    (pa.bool_(), {bool}),
    (pa.int64(), {int, "long"}),
    (pa.float64(), {int, float}),
    (pa.date32(), {datetime.date}),
    (pa.timestamp("us"), {datetime.date, datetime.datetime}),  # midnight is a date
    (pa.time64("us"), {datetime.time}),
    (pa.duration("us"), {datetime.timedelta}),
]
_Parts = Iterator[tuple[Table, pa.Table]]  # some rows of a table, and the columns to write beside them
# What a spreadsheet would run: an = or an @ before anything, or a sign before a name that it could call.
_FORMULA = r"^[\t\r\n]*([=@]\s*\S|[-+][^\pL]*\pL)"
_NUMBER = r"^[-+](([0-9]+[.,]?[0-9]*|[.,][0-9]+)[eE][-+]?[0-9]+|inf)$"
_FORMULA_WITHIN = r"[,;|\t] *[-+=@]"  # what it would run if it took another mark for the separator
_ROW_GROUP = 50_000


def write_table(
    output: Output,
    table: Iterable[Table],
    results: Callable[[Table], pd.DataFrame],
    *,
    keep_formulas: bool = False,
    **changes: Any,
) -> list[str]:
    """Write each row with its results, and return notes on that.

    Args:
        output: Its suffix sets the format.
        table: The parts of a table, which may be iterated more than once.
        results: Gives the columns to add to a part.
        keep_formulas: Whether to leave CSV cells as they are, even if a spreadsheet would run them.
        **changes: The fields of the table's `Form` that are to be otherwise.
    """
    form, suffix = next(iter(table)).form._replace(**changes), output.path.suffix.lower()
    parts = ((part, _arrow(results(part))) for part in table)
    notes = [f"Sheets that are left out: {quote_all(form.other_sheets)}."] if form.other_sheets else []
    with output.draft() as draft:
        if suffix == ".xlsx":
            _write_xlsx(draft, table, parts, form.sheet)
        elif suffix == ".parquet":
            _write_parquet(draft, table, parts)
        else:
            form = form._replace(decimal=form.decimal or _decimal_mark(table, form.delimiter))
            notes += _write_csv(draft, parts, form, keep_formulas=keep_formulas)
    return notes


def write_frame(output: Output, frame: pd.DataFrame) -> None:
    """A small table of the program's own."""
    rows = Table(output.path, _arrow(frame).select([]), np.arange(len(frame)))
    write_table(output, [rows], lambda _: frame, line_end="\n")


def _arrow(results: pd.DataFrame) -> pa.Table:
    columns = [
        pa.array(column, pa.large_string() if column.dtype.kind == "O" else None, from_pandas=True)
        for _, column in results.items()
    ]
    return pa.table(columns, names=list(results.columns))


def _decimal_mark(table: Iterable[Table], delimiter: str) -> str:
    """That of the first rows' columns of numbers; else a comma where spreadsheets have one, by semicolons."""
    found = set[str]()
    for part in islice(table, 2):
        for column in part.cells.columns if part.typed is None else ():
            marks = [marks_of(text) for text in column[:1000].to_pylist() if re.search("[0-9]", text)]
            found.update(marks if all(marks) else ())
    return next((mark for mark in ",." if mark in found), "," if delimiter == ";" else ".")


def _write_csv(draft: Path, parts: _Parts, form: Form, *, keep_formulas: bool) -> list[str]:
    guarded, needs_quotes = 0, re.compile(f'["\r\n{re.escape(form.delimiter)}]|{_FORMULA_WITHIN}').search

    def written(column: Any, are_numbers: Any = ()) -> list[str]:
        nonlocal guarded
        cells = ["" if value is None else str(value) for value in python_values(column)]
        for row in np.flatnonzero(are_numbers) if form.decimal == "," else ():
            cells[row] = cells[row].replace(".", ",")
        if column.type == pa.large_string() and not keep_formulas:
            is_formula = pc.and_not(*(pc.match_substring_regex(column, x) for x in (_FORMULA, _NUMBER)))
            for row in np.flatnonzero(is_formula.fill_null(False)):
                cells[row], guarded = "'" + cells[row], guarded + 1
        return ['"' + cell.replace('"', '""') + '"' if needs_quotes(cell) else cell for cell in cells]

    # Whether the answers fit the encoding is known only at the end.
    is_ascii = True
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=draft.parent) as text:
        for at, (part, results) in enumerate(parts):
            header = (
                [written(pa.array(part.header + results.column_names, pa.large_string()))] if at == 0 else []
            )
            own = [written(column, part.are_numbers(at)) for at, column in enumerate(part.cells.columns)]
            added = [written(x, [pa.types.is_floating(x.type)] * len(x)) for x in results.columns]
            rows = (*header, *zip(*own, *added, strict=True))
            text.write(block := "".join(form.delimiter.join(row) + form.line_end for row in rows))
            is_ascii &= block.isascii()
        notes = []
        if form.encoding == "utf-8" and (form.sheet or form.delimiter == ";") and not is_ascii:
            notes.append("Excel garbles the accents in such a CSV file; for Excel, add --bom or write .xlsx.")
        if lacking := _encode(text, draft, form.encoding):
            _encode(text, draft, "utf-8-sig")
            notes.append(f"It is in UTF-8, as {form.encoding} has no {lacking!r}.")
    if guarded:
        notes.append(
            f"Cells that a spreadsheet would run as formulas, written with a ' before them: {guarded:,}. "
            "--keep-formulas leaves them as they are."
        )
    return notes


def _encode(text: IO[str], draft: Path, encoding: str) -> str | None:
    """Copy the text to the file, or give the first character that the encoding lacks."""
    text.seek(0)
    try:
        with draft.open("w", encoding=encoding, newline="") as file:
            shutil.copyfileobj(text, file)
    except UnicodeEncodeError as error:
        return error.object[error.start]
    return None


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
    """The type of each column of Python values, if one holds all its cells unchanged."""
    found: list[set[object]] = []
    for part in table:
        found = found or [set() for _ in part.header]
        if not (part.typed and isinstance(part.typed[0], list)):
            break
        for kinds, values in zip(found, part.typed, strict=True):
            kinds.update(_kind(value) for value in values if value is not None)
    return [next((stored for stored, held in _PARQUET_TYPES if x and x <= held), None) for x in found]


def _kind(value: Any) -> object:
    """A value's type; `"long"` for an integer that a float would round, and None if only text holds it."""
    if isinstance(value, Formatted):  # an id such as 000123 is its zeros too
        is_code = value.shown and not re.fullmatch(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?", value.shown)
        return None if is_code else _kind(value.value)
    if type(value) is int and abs(value) > 2**53:
        return "long" if abs(value) < 2**63 else None
    if isinstance(value, Decimal):
        return float if Decimal(repr(float(value))) == value else None
    return type(value)


def _as_type(values: pa.ChunkedArray | list[Any], texts: pa.ChunkedArray, kind: pa.DataType | None) -> Any:
    if not isinstance(values, list):
        return values
    values = [value.value if isinstance(value, Formatted) else value for value in values]
    if kind == pa.float64():
        values = [None if value is None else float(value) for value in values]
    elif kind == pa.timestamp("us"):
        return pa.array(pd.to_datetime(values), kind)
    return texts if kind is None else pa.array(values, kind)


def _write_xlsx(draft: Path, table: Iterable[Table], parts: _Parts, name: str | None) -> None:
    check_fits(table)  # before any row is coded
    with new_sheet(draft, name) as (_, sheet, write):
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
def new_sheet(file: Path, name: str | None) -> Iterator[tuple[Any, Any, Callable[..., None]]]:
    """XlsxWriter's workbook, its one sheet, and `write(row, column, value, style)`, for row after row."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError, InvalidWorksheetName

    options = {"constant_memory": True, "use_zip64": True}
    try:
        with tempfile.TemporaryDirectory() as scratch, Workbook(file, options | {"tmpdir": scratch}) as book:
            sheet, style_of = (
                book.add_worksheet(name),
                cache(lambda code: book.add_format({"num_format": code})),
            )
            yield book, sheet, partial(_write_cell, sheet, style_of)
    except FileCreateError as error:
        raise OSError(f"the workbook could not be written: {error}") from None
    except InvalidWorksheetName as error:
        raise ValueError(f"{error} Name another with --output-sheet") from None


def _write_cell(
    sheet: Any, style_of: Callable[..., Any], row: int, column: int, value: Any, style: Any
) -> None:
    if isinstance(value, Formatted):
        value, style = value.value, style_of(value.format)
    time = next((code for kind, code in _TIME_FORMATS.items() if isinstance(value, kind)), None)
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value, style)
    elif (isinstance(value, float) and math.isfinite(value)) or (
        _kind(value) in (int, float) and abs(value) < 1e15
    ):
        sheet.write_number(row, column, _AllDigits(value), style)
    elif time and getattr(value, "tzinfo", None) is None and getattr(value, "year", 1901) > 1900:
        sheet.write_datetime(row, column, value, style or style_of(time))
    elif text := cell_text(value):  # also whatever a spreadsheet would round or shift
        if len(text) > _XLSX_CELL:
            raise ValueError(f"row {row + 1}, column {column + 1} of the output: {_too_long(text)}")
        if text.startswith("<r>") and text.endswith("</r>"):  # which xlsxwriter would take for its own XML
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text, style)


class _AllDigits(float):
    """XlsxWriter formats a number to 16 digits, and a float can need 17."""

    def __format__(self, _: str) -> str:
        return repr(float(self)).removesuffix(".0")


def _too_long(text: str) -> str:
    return f"a cell of {len(text):,} characters is past the {_XLSX_CELL:,} of xlsx; {_ELSEWHERE}"
