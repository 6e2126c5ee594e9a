"""A file, a DataFrame or a pair of arrays into inputs and labels, for training and prediction alike."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from hierloss._data.labels import Labels, read_labels
from hierloss._data.records import Record, read_records
from hierloss._settings import TableOptions
from hierloss._tables.numbers import (
    decimal_mark,
    is_svmlight,
    numbered,
    read_array,
    read_numbers,
    read_svmlight,
)
from hierloss._tables.reading import TableFile, open_table, read_table
from hierloss._tables.source import File, Source
from hierloss._tables.spelling import quote_all, tidy
from hierloss._tables.table import Table, frame_table

# Tidied texts; rows of numbers; or, for a module of the user's, either numbers or one column's cells.
Kind = Literal["text", "numbers", "own"]


class Columns(NamedTuple):
    """Where a table has its inputs and labels. A model keeps those of its training rows."""

    inputs: list[str] | None  # None: all but the label's, or a file without column names
    label: list[str]  # one column, or one for each level
    kind: Kind
    sep: str | None = None  # what separates the names in a label, if not `>`
    partial_labels: bool = False  # whether an inner node as a label means "somewhere below"
    categories: Sequence[str] = ()  # other columns to learn from, read as categories
    numbers: Sequence[str] = ()  # and those read as numbers

    @property
    def others(self) -> list[str]:
        return [*self.categories, *self.numbers]


class Rows(NamedTuple):
    """What was read."""

    inputs: Any  # a list, an array or a sparse matrix
    names: list[str] | None  # the columns that the inputs came from
    labels: Labels | None
    table: Table  # the source's own cells and line numbers
    notes: Sequence[str] = ()  # what was guessed about the file


class RowFile(NamedTuple):
    """A file whose rows can be read a part at a time."""

    table: TableFile
    inputs_of: Callable[[Table], Any]  # the inputs of one of the table's parts
    names: list[str] | None  # the columns that they come from
    label: list[str]  # the table's columns that hold the labels


def read_rows(
    source: Any,
    columns: Columns,
    *,
    labels_file: File | None = None,
    name: str = "the table",
    options: TableOptions | None = None,
) -> Rows:
    """Read the labelled rows of a file, a DataFrame or a pair `(inputs, labels)`.

    Args:
        source: A file's content tells its format. Rows that have been read pass through.
        columns: What to read.
        labels_file: A table with the label columns, row for row, for a file that has none.
        name: What messages call a source that is no file.
        options: For a file of text.
    """
    if isinstance(source, Rows):
        return source
    if isinstance(source, tuple) and len(source) == 2:
        rows, label = _from_pair(*source, columns, name)
    elif isinstance(source, pd.DataFrame):
        rows, label = _from_frame(source, columns, name, drop_empty=True), columns.label
    elif isinstance(source, str | PathLike):
        file = open_rows(source, columns, options or TableOptions(), labelled=labels_file is None, keep=True)
        whole, label = file.table.whole(), file.label
        rows = Rows(
            file.inputs_of(whole), file.names, None, whole, [f"{source}: {x}" for x in file.table.notes]
        )
    else:
        raise TypeError(
            f"expected a file, a DataFrame or a pair (inputs, labels), got a {type(source).__name__}"
        )
    table = rows.table
    if labels_file is not None:
        table, label = read_table(labels_file, expect=columns.label), columns.label
    if len(table) != count(rows.inputs):
        raise ValueError(
            f"{table.file} has {len(table):,} rows of labels and {rows.table.file} has "
            f"{count(rows.inputs):,} of inputs; give one label for each row, in the same order"
        )
    if not len(table):
        raise ValueError(f"{table.file} has no rows")
    return rows._replace(labels=read_labels(table, label, columns.sep))


def given_labels(labels: Any, name: str, sep: str | None) -> Labels:
    """Labels from Python: one for each row, or a column for each level."""
    table = _label_table(labels, name)
    return read_labels(table, table.header, sep)


def given_inputs(inputs: Any, columns: Columns) -> Any:
    """Inputs from Python, in the form that `read_rows` gives them."""
    if isinstance(inputs, pd.DataFrame):
        return _from_frame(inputs, columns, "the table", drop_empty=False).inputs
    if isinstance(inputs, str | PathLike):
        raise TypeError(f"expected a list, a column or a DataFrame, got the one text or path {inputs!r}")
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        raise TypeError(f"expected a list, a column or a DataFrame, got a {type(inputs).__name__}")
    if columns.kind == "text":
        texts = [_checked_text(text) for text in inputs]
        if columns.others and not all(isinstance(text, Record) for text in texts):
            warnings.warn(
                f"these texts come without the model's other columns, {quote_all(columns.others)}, which "
                "therefore count as missing; pass a DataFrame that has them",
                stacklevel=3,
            )
        return texts
    if sparse.issparse(inputs):
        return sparse.csr_array(inputs, dtype=np.float32)
    if isinstance(inputs, Tensor):
        inputs = inputs.detach().cpu().numpy()
    if columns.kind == "numbers":
        return np.asarray(inputs, np.float32)
    return inputs if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "biuf" else list(inputs)


def count(inputs: Any) -> int:
    """The number of rows, which a sparse matrix does not give as its length."""
    return inputs.shape[0] if sparse.issparse(inputs) else len(inputs)


def as_names(columns: Any) -> list[str]:
    """One column's name, or several, as a list."""
    names = [columns] if isinstance(columns, str | int) else list(() if columns is None else columns)
    if not names or "" in names:
        raise ValueError(f"name at least one column, got {columns!r}")
    return [str(name) for name in names]


def open_rows(
    file: File, columns: Columns, options: TableOptions, *, labelled: bool, keep: bool = False
) -> RowFile:
    """Open a table, an array or an svmlight file. `keep` holds a table's rows, to be quicker."""
    source = Source(file, options.encoding)
    if columns.kind != "text" and source.format == "npy":
        values = read_array(source, any_shape=columns.kind == "own")
        if labelled:
            raise ValueError(f"{source.file} is an array and holds no labels; give a labels file with it")
        return _numbered_rows(source, values, np.arange(1, len(values) + 1), {})
    if columns.kind != "text" and source.format == "text" and is_svmlight(source):
        matrix, lines, written = read_svmlight(source)
        if labelled and not any(written):
            raise ValueError(f"{source.file} holds no labels; start each line with one")
        label = columns.label[0] if len(columns.label) == 1 else "label"
        return _numbered_rows(source, matrix, lines, {label: written} if any(written) else {})

    expected = columns.label if labelled or columns.kind != "text" else []
    table = open_table(
        source, [*(columns.inputs or ()), *columns.others, *expected], quoting=options.quoting, keep=keep
    )
    names = _input_names(table.empty, columns, labelled)
    is_one_cell = columns.kind == "own" and len(names) == 1
    numeric = list(map(table.empty.column, columns.numbers)) if columns.kind == "text" else names
    mark = decimal_mark(table, numeric) if numeric and not is_one_cell else None

    def inputs_of(part: Table) -> Any:
        if is_one_cell:
            stored: Any = (
                part.typed if source.format == "parquet" else part.cells.columns
            )  # which keeps bytes
            return stored[part.header.index(names[0])].to_pylist()
        if columns.kind == "text":
            return read_records(part, part.texts(names), columns.categories, columns.numbers, mark)
        return read_numbers(part, names, mark)

    return RowFile(table, inputs_of, columns.inputs or names, columns.label)


def _numbered_rows(source: Source, values: Any, lines: np.ndarray, labels: dict[str, list[str]]) -> RowFile:
    def inputs_of(part: Table) -> Any:
        return values if len(part) == len(lines) else values[np.searchsorted(lines, part.lines)]

    table = numbered(source, lines, labels)
    starts = range(0, len(lines), 4096)
    parts = [table.take(np.arange(0)), *(table.take(np.arange(x, min(x + 4096, len(lines)))) for x in starts)]
    return RowFile(TableFile(source, parts.__iter__, []), inputs_of, None, list(labels))


def _from_frame(frame: pd.DataFrame, columns: Columns, name: str, *, drop_empty: bool) -> Rows:
    """With `drop_empty`, rows without any value are skipped, as they are in a file."""
    kept = np.flatnonzero(frame.notna().any(axis=1)) if drop_empty else np.arange(len(frame))
    frame = frame.iloc[kept] if len(kept) < len(frame) else frame
    texts = columns.inputs if columns.kind == "text" else None
    table = frame_table(frame, name, kept + 1, [*columns.label, *(texts or ()), *columns.others])
    names = _input_names(table, columns, False)
    cells = frame.iloc[:, [table.header.index(column) for column in names]]
    if columns.kind == "text":
        for cell in cells[:100].to_numpy(object).flat:
            if isinstance(cell, bytes) or not (pd.api.types.is_scalar(cell) or isinstance(cell, list)):
                raise ValueError(
                    f"{cell!r:.80} in {name} is no text; for other inputs, pass an encoder of your own"
                )
        mark = decimal_mark([table], list(map(table.column, columns.numbers)))
        inputs: Any = read_records(table, table.texts(names), columns.categories, columns.numbers, mark)
    elif columns.kind == "own" and len(names) == 1:
        inputs = list(cells.iloc[:, 0])
    elif (inputs := _plain_numbers(cells)) is None:
        written = frame_table(cells, name, table.lines, names)
        inputs = read_numbers(written, names, decimal_mark([written], names))  # or names the bad cell
    return Rows(inputs, columns.inputs or names, None, table)


def _from_pair(inputs: Any, labels: Any, columns: Columns, name: str) -> tuple[Rows, list[str]]:
    table = _label_table(labels, name)
    if isinstance(inputs, pd.DataFrame):
        return _from_frame(inputs, columns, name, drop_empty=False)._replace(table=table), table.header
    return Rows(given_inputs(inputs, columns), columns.inputs, None, table), table.header


def _label_table(labels: Any, name: str) -> Table:
    if isinstance(labels, Tensor):
        raise TypeError(
            "labels are paths, codes or names, not a tensor; tree.decode turns node ids into paths"
        )
    levels = pd.DataFrame(labels if getattr(labels, "ndim", 1) == 2 else {"label": list(labels)})
    header = [f"level {j + 1}" for j in range(levels.shape[1])]
    return frame_table(levels.set_axis(header, axis=1), name, np.arange(1, len(levels) + 1), header)


def _input_names(table: Table, columns: Columns, has_labels: bool) -> list[str]:
    if columns.inputs:
        return [table.column(name) for name in columns.inputs]
    if columns.kind == "own" and (text := table.find("text")):
        return [text]
    taken = {table.column(name) if has_labels else table.find(name) for name in columns.label}
    if not (names := [table.column(name) for name in table.header if name.strip() and name not in taken]):
        raise ValueError(f"{table.file} has no feature columns beside its label")
    return names


def _plain_numbers(cells: pd.DataFrame) -> np.ndarray | None:
    """The cells as they are, if all are finite numbers and need no reading."""
    if all(map(pd.api.types.is_numeric_dtype, cells.dtypes)):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(cells.to_numpy(np.float32, na_value=np.nan, copy=True))
        return values if np.isfinite(values).all() else None
    return None


def _checked_text(text: object) -> str:
    if isinstance(text, str):
        return text if isinstance(text, Record) else tidy(text)
    if pd.isna(text) is True:
        return ""
    raise TypeError(f"expected a text, got {text!r}")
