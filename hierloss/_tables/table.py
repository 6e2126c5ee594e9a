"""Rows of a table in memory with every cell as text, and the formats whose cells have types."""

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from hierloss._tables.delimited import HEADER_WITHIN
from hierloss._tables.source import Source, check_size
from hierloss._tables.spelling import fold, nearest, quote, quote_all, tidy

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
            file, size = parquet.ParquetFile(stream), 0
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(source.file, sum(group.total_byte_size for group in groups))
            kept = [at for at, name in enumerate(file.schema_arrow.names) if name != "__index_level_0__"]
            yield file.schema_arrow.empty_table().select(kept)
            for batch in file.iter_batches(4096):
                check_size(source.file, size := size + batch.nbytes)
                yield pa.Table.from_batches([batch]).select(kept)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{source.file} cannot be read as Parquet ({error}); save it again") from None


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
        keys = [part.partition("=")[0] for part in files[0].relative_to(folder).parts[:-1] if "=" in part]
        as_text = dataset.partitioning(pa.schema((key, pa.string()) for key in keys), flavor="hive")
        shards = dataset.dataset(shards.files, partitioning=as_text, partition_base_dir=str(folder))
        groups = (group for shard in shards.get_fragments() for group in shard.row_groups)
        check_size(folder, sum(group.total_byte_size for group in groups))
        return shards.to_table()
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


def int_if_whole(value: object) -> object:
    """A float as an int, if it is one."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _json_value(value: object) -> object:
    return float(value) if isinstance(value, Decimal) else str(value)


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
