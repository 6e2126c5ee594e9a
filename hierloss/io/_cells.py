"""Formats whose cells have types: workbooks, Parquet and JSON records."""

import datetime
import io
import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from hierloss.io._source import Source
from hierloss.io._spelling import quote

TypedRow = tuple[int, list[Any]]


def cell_text(value: object) -> str:
    """A typed cell as a person would write it.

    >>> [cell_text(value) for value in (11.0, 1.5, None, datetime.datetime(2024, 1, 31))]
    ['11', '1.5', '', '2024-01-31']
    """
    match value:
        case str():
            return value
        case None:
            return ""
        case float() if value != value:
            return ""
        case datetime.datetime() if value.time() == datetime.time() and value.tzinfo is None:
            return value.date().isoformat()
        case np.ndarray() | np.generic():
            return cell_text(value.tolist())
        case list() | tuple() | dict():
            return json.dumps(value, ensure_ascii=False, default=_json_value)
    return str(_whole(value))


def read_sheets(source: Source) -> dict[str, list[TypedRow]]:
    """The rows of each visible sheet that holds anything; an empty cell is `None`."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = {}
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(source.data))
        for about in book.sheets_metadata:
            if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible:
                sheet = book.get_sheet_by_name(about.name)
                if sheet.start is not None:
                    sheets[about.name] = [
                        (line, [None if cell == "" else _whole(cell) for cell in cells])
                        for line, cells in enumerate(sheet.to_python(), sheet.start[0] + 1)
                    ]
    except CalamineError as error:
        raise ValueError(f"{source.file} cannot be read as a workbook ({error}); save it again") from None
    if not sheets:
        raise ValueError(f"{source.file} is empty")
    return sheets


def read_parquet(source: Source) -> pa.Table:
    """The columns of a Parquet file, without the row numbers that pandas may have stored."""
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(pa.BufferReader(source.data)).read()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.file} cannot be read as Parquet ({error}); save it again") from None
    return table.select([at for at, name in enumerate(table.column_names) if name != "__index_level_0__"])


def is_json(source: Source) -> bool:
    """Whether the text opens as a JSON object or list does."""
    opening = "".join("".join(line[:200] for line in source.head if not line.startswith("//")).split())
    return opening.startswith(('{"', "{}", "[{", '["', "[[", "[]"))


def read_json(source: Source) -> Iterator[tuple[int, Any]]:
    """The one value of a JSON file, or each value of JSON Lines, with its line. `1.10` stays `1.10`."""
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object, strict=False)
    line, by_line = 1, True
    try:
        try:
            decoder.decode(next(text for text in source.head if text.strip()))
        except json.JSONDecodeError as error:
            by_line = bool(error.doc[error.pos :].strip())  # not cut short by the end of the line
        for line, text in enumerate(source.open() if by_line else [source.open().read()], 1):
            if text.strip():
                yield line, decoder.decode(text.rstrip())
    except json.JSONDecodeError as error:
        near = quote(error.doc[max(error.pos - 20, 0) : error.pos + 20])
        raise ValueError(
            f"{source.file}, line {line + error.lineno - 1}: this is not valid JSON near {near}: {error.msg}"
        ) from None
    except RecursionError:
        raise ValueError(f"{source.file} is nested too deeply to be read") from None
    except ValueError as error:
        raise ValueError(f"{source.file}: {error}") from None


def record_rows(source: Source, records: Iterable[tuple[int, Any]]) -> tuple[list[str], list[TypedRow]]:
    """JSON objects as a header and rows. Those of a list are numbered by their place in it."""
    header: dict[str, None] = {}
    rows = []
    for start, value in records:
        for line, record in enumerate(value, 1) if isinstance(value, list) else [(start, value)]:
            if not isinstance(record, dict):
                raise ValueError(
                    f"{source.file}, line {start}: {quote(cell_text(record))} is not a row; "
                    'write each as an object, such as {"text": "…"}'
                )
            header |= dict.fromkeys(record)
            rows.append((line, [record.get(name) for name in header]))
    return list(header), rows


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(merged := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, following in pairwise(keys) if key == following)
        raise ValueError(f"one object has the key {quote(twice)} twice; keep one")
    return merged


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _json_value(value: object) -> object:
    return float(value) if isinstance(value, Decimal) else str(value)
