"""Rows of a table in memory with every cell as text, and the formats whose cells have types."""

import datetime
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from hierloss._tables.delimited import HEADER_WITHIN
from hierloss._tables.source import Source, check_size
from hierloss._tables.spelling import fold, nearest, quote, quote_all, tidy

TypedRow = tuple[int, list[Any]]
_FIXED = re.compile(r"[#,]*(0+)(?:\.(0+))?")  # a number format such as 000 or #,##0.00
_PICTURE = re.compile(r'(?:0|[- ]|\\[-./ A-Z]|"[-./ A-Z]+")+')  # and one such as 00-0000 or "C"00\.0


@dataclass(frozen=True, slots=True)
class Formatted:
    """A workbook's cell that has a number format."""

    value: Any
    format: str | int  # or the number of one that spreadsheets have built in

    @property
    def shown(self) -> str | None:
        """The number with the zeros and marks that its format adds; None if it adds none, or rounds it.

        >>> Formatted(11, "000").shown, Formatted(10.2, "0.00").shown, Formatted(111011, "00-0000").shown
        ('011', '10.20', '11-1011')
        """
        picture = re.sub("_.|;.*", "", self.format) if isinstance(self.format, str) else "0"
        if type(self.value) not in (int, float) or picture.lstrip("#,") == "0":
            return None
        if fixed := _FIXED.fullmatch(picture):
            text = f"{self.value:0{len(picture.lstrip('#,'))}.{len(fixed[2] or '')}f}"
            return text if float(text) == self.value else None
        if _PICTURE.fullmatch(picture) and 0 <= self.value < 10 ** picture.count("0") and not self.value % 1:
            digits = f"{self.value:0{picture.count('0')}.0f}"
            return re.sub(r'[\\"]', "", picture).replace("0", "{}").format(*digits)
        return None


class Form(NamedTuple):
    """How a table was written, which is how it is written again with its answers."""

    delimiter: str = ","
    encoding: str = "utf-8"
    decimal: str | None = None  # None: as its cells show
    line_end: str = "\r\n"
    sheet: str | None = None
    other_sheets: Sequence[str] = ()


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
        case Formatted():
            return value.shown or cell_text(value.value)
        case float() if value != value:
            return ""
        case datetime.datetime() if value.time() == datetime.time() and value.tzinfo is None:
            return value.date().isoformat()
        case np.ndarray() | np.generic():
            return cell_text(value.tolist())
        case set() | frozenset():  # in braces, since a list may be a path
            return "{" + cell_text(sorted(map(cell_text, value)))[1:-1] + "}"
        case list() | tuple() | dict():
            return json.dumps(value, ensure_ascii=False, default=_json_value)
    return str(int_if_whole(value))


def read_parquet(source: Source) -> Iterator[pa.Table]:
    """A Parquet file in at least one piece, without the row numbers that pandas may have stored."""
    from pyarrow import parquet

    try:
        with source.binary() as stream:
            check_size(source.file, _unpacked_size(source.file, stream))
            file, size = parquet.ParquetFile(stream), 0
            kept = [at for at, name in enumerate(file.schema_arrow.names) if name != "__index_level_0__"]
            yield file.schema_arrow.empty_table().select(kept)
            for batch in file.iter_batches(4096):
                check_size(source.file, size := size + batch.nbytes)
                yield pa.Table.from_batches([batch]).select(kept)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.file} cannot be read as Parquet ({error}); save it again") from None


def _unpacked_size(name: Path, stream: Any) -> int:
    """The bytes that a Parquet file would fill, found without writing out the values that it repeats."""
    from pyarrow import parquet

    about = parquet.read_metadata(stream)
    groups = list(map(about.row_group, range(about.num_row_groups)))
    chunks = [
        (group.column(at), about.schema.column(at)) for group in groups for at in range(about.num_columns)
    ]
    check_size(
        name, size := sum(max(x.total_uncompressed_size, x.num_values * (y.length or 4)) for x, y in chunks)
    )
    repeating = list(
        {x.path_in_schema for x, _ in chunks if x.physical_type == "BYTE_ARRAY" and x.has_dictionary_page}
    )
    file, repeated = parquet.ParquetFile(stream, read_dictionary=repeating), 0
    for group in range(len(groups)):
        arrays = [
            chunk for column in file.read_row_group(group, repeating).columns for chunk in column.chunks
        ]
        for array in arrays:  # the list grows as it is walked
            if pa.types.is_dictionary(array.type):
                repeated += pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
            elif array.type.num_fields:
                arrays += array.flatten() if pa.types.is_struct(array.type) else [array.values]
    return max(size, repeated)


def read_parquet_folder(folder: Path) -> pa.Table:
    """The shards of one table, as Spark and Dask write them; with any columns in its folders' names."""
    from pyarrow import dataset

    files = [
        x for x in sorted(folder.rglob("*.parquet")) if x.is_file() and not x.name.startswith((".", "_"))
    ]
    if not files:
        raise ValueError(f"{folder} is a folder without Parquet files; name a file")
    if len(splits := {x.stem.partition("-")[0] for x in files} & {"train", "validation", "test"}) > 1:
        raise ValueError(f"{folder} holds the files of {quote_all(sorted(splits))}; list those of one split")
    try:
        shards = dataset.dataset(list(map(str, files)), format="parquet")
        columns = sorted({tuple(sorted(shard.physical_schema.names)) for shard in shards.get_fragments()})
        if len(columns) > 1:
            raise ValueError(f"{folder} holds files with different columns: {columns[0]} and {columns[1]}")
        check_size(folder, sum(_unpacked_size(folder, file) for file in files))
        keys = [part.partition("=")[0] for part in files[0].relative_to(folder).parts[:-1] if "=" in part]
        as_text = dataset.partitioning(pa.schema((key, pa.string()) for key in keys), flavor="hive")
        return dataset.dataset(shards.files, partitioning=as_text, partition_base_dir=str(folder)).to_table()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{folder} cannot be read as Parquet files ({error})") from None


def is_json(source: Source) -> bool:
    """Whether the text opens as a JSON object or list does."""
    opening = "".join("".join(line[:200] for line in source.head if not line.startswith("//")).split())
    return opening.startswith(('{"', "{}", "[{", '["', "[[", "[]"))


def read_json(source: Source) -> Iterator[tuple[int, Any]]:
    """The one value of a JSON file, or each value of JSON Lines, with its line. `1.10` stays `1.10`."""
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_without_repeats, strict=False)
    line, by_line = 1, True
    try:
        try:
            decoder.decode(next(text for text in source.head if text.strip()))
        except json.JSONDecodeError as error:
            by_line = bool(error.doc[error.pos :].strip())  # not cut short by the end of the line
        for line, text in enumerate(source.lines() if by_line else ["".join(source.lines())], 1):
            if text.strip():
                yield line, decoder.decode(text.rstrip())
    except json.JSONDecodeError as error:
        near = quote(error.doc[max(error.pos - 20, 0) : error.pos + 20])
        raise ValueError(
            f"{source.file}, line {line + error.lineno - 1}: this is not valid JSON near {near}: {error.msg}"
        ) from None
    except RecursionError:
        raise ValueError(f"{source.file} is nested too deeply to be read") from None
    except KeyError as error:
        raise ValueError(
            f"{source.file}: one object has the key {quote(*error.args)} twice; keep one"
        ) from None


def read_records(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each JSON object with its line. Those of a list are numbered by their place in it."""
    for start, value in read_json(source):
        for line, record in enumerate(value, 1) if isinstance(value, list) else [(start, value)]:
            if not isinstance(record, dict):
                raise ValueError(
                    f"{source.file}, line {start}: {quote(cell_text(record))} is not a row; "
                    'write each as an object, such as {"text": "…"}'
                )
            yield line, record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, or a `KeyError` for a key that it has twice."""
    if len(merged := dict(pairs)) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise KeyError(next(key for key, following in pairwise(keys) if key == following))
    return merged


def python_values(column: pa.ChunkedArray | list[Any]) -> list[Any]:
    if isinstance(column, list):
        return column
    if column.type == pa.float32():  # 0.1, not 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()


def int_if_whole(value: object) -> object:
    """A float as an int, if it is one."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _json_value(value: object) -> object:
    return float(value) if isinstance(value, Decimal) and Decimal(repr(float(value))) == value else str(value)


@dataclass(frozen=True, eq=False)
class Table:
    """The rows of a file. Every cell is text, as it was written."""

    file: Path | str  # or what to call a DataFrame
    cells: pa.Table
    lines: np.ndarray  # the line, or the row of the sheet, on which each row starts
    typed: Sequence[pa.ChunkedArray | list[Any]] | None = None  # each column's values, if they have types
    broken: Mapping[tuple[int, str], str] = field(default_factory=dict)  # see `Sheet`; by line and header
    form: Form = Form()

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
        if not near and isinstance(self.file, Path) and self.file.suffix != ".parquet":
            hint = f" (the limit on rows above a header is {HEADER_WITHIN - 1})"
        raise ValueError(
            f"{self.file} has no column {name!r}; its columns are {quote_all(self.header, most=20)}{hint}"
        )

    def texts(self, columns: Sequence[str]) -> list[str]:
        """Each row's cells in these columns, tidied, with the non-empty ones joined by a full stop."""
        cells = [map(tidy, _values(self.cells[self.column(name)])) for name in columns]
        return [". ".join(filter(None, row)) for row in zip(*cells, strict=True)]

    def are_numbers(self, at: int, *, bare: bool = False) -> np.ndarray:
        """The mask of a column's cells that are stored as numbers; if `bare`, in no format with zeros."""
        column = self.typed[at] if self.typed else self.cells.column(at)
        if not isinstance(column, list):
            is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
            return np.asarray(column.is_valid()) & is_numeric
        values = (x.value if type(x) is Formatted and not (bare and x.shown) else x for x in column)
        in_json = (type(x) is Decimal and not (bare and str(x).endswith("0")) for x in column)
        return np.array([a or type(x) in (int, float) for a, x in zip(in_json, values, strict=True)], bool)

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
    typed = [
        cells.astype(object).where(cells.notna(), None).tolist()
        if fold(column) in folded
        else pa.chunked_array([pa.nulls(len(frame))])
        for column, (_, cells) in zip(header, frame.items(), strict=True)
    ]
    columns = [pa.array(map(cell_text, x), pa.large_string()) if isinstance(x, list) else x for x in typed]
    return Table(name, pa.table(columns, names=header), lines, typed)


def _values(column: pa.ChunkedArray) -> Iterable[Any]:
    for start in range(0, len(column), 10_000):
        yield from column.slice(start, 10_000).to_pylist()
