"""A file, a DataFrame or a pair of arrays into inputs and labels, for training and prediction alike."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from hierloss._data.columns import Columns, RowFile, input_names, is_review, open_rows
from hierloss._data.labels import Labels, read_labels
from hierloss._data.records import Record, read_records
from hierloss._data.reviewed import SHEET_COLUMNS, read_review
from hierloss._settings import TableOptions
from hierloss._tables.numbers import decimal_mark, read_numbers
from hierloss._tables.reading import read_table
from hierloss._tables.source import File
from hierloss._tables.spelling import quote_all, tidy
from hierloss._tables.table import Table, frame_table


class Rows(NamedTuple):
    """What was read."""

    inputs: Any  # a list, an array or a sparse matrix
    names: list[str] | None  # the columns that the inputs came from
    labels: Labels | None
    table: Table  # the source's own cells and line numbers
    notes: Sequence[str] = ()  # what was guessed about the file
    audits: np.ndarray | None = (
        None  # of a review workbook: how many rows of the audit sample each stands for
    )

    def take(self, rows: np.ndarray) -> "Rows":
        return self._replace(
            inputs=take_inputs(self.inputs, rows),
            labels=self.labels.take(rows) if self.labels else None,
            table=self.table.take(rows),
            audits=None if self.audits is None else self.audits[rows],
        )

    def sample(self) -> "Rows":
        """The rows that can stand for new ones: all, or a review workbook's audit sample."""
        if self.audits is None:
            return self
        if not self.audits.any():
            raise ValueError(
                f"{self.table.file} has no audit row with a final code. Its other rows were picked for being "
                "hard, so they can only be trained on"
            )
        note = f"{self.table.file}: only the audit sample counts, which has {self.audits.sum():,} rows."
        sampled = self.take(np.arange(len(self.audits)).repeat(self.audits))
        return sampled._replace(notes=[*self.notes, note], audits=None)


def read_rows(
    source: Any,
    columns: Columns,
    *,
    labels_file: File | None = None,
    name: str = "the table",
    options: TableOptions | None = None,
    also: Sequence[str] = (),
) -> Rows:
    """Read the labelled rows of a file, a DataFrame or a pair `(inputs, labels)`.

    Args:
        source: A file's content tells its format. Rows that have been read pass through.
        columns: What to read.
        labels_file: A table with the label columns, row for row, for a file that has none.
        name: What messages call a source that is no file.
        options: For a file of text.
        also: Other columns of a DataFrame whose cells `Rows.table` is to have.
    """
    if isinstance(source, Rows):
        return source
    if isinstance(source, tuple) and len(source) == 2:
        rows, label = _from_pair(
            source[0], _as_cells(source[1]) if columns.label_sep else source[1], columns, name
        )
    elif isinstance(source, pd.DataFrame):
        rows, label = _from_frame(source, columns, name, drop_empty=True, also=also), columns.label
    elif isinstance(source, str | PathLike | RowFile):
        rows, label = _from_file(source, columns, options, labelled=labels_file is None)
    else:
        raise TypeError(
            f"expected a file, a DataFrame or a pair (inputs, labels), got a {type(source).__name__}"
        )
    table = rows.table
    if is_review(table):
        filled, labels, audits, notes = read_review(table)
        return rows.take(filled)._replace(labels=labels, audits=audits, notes=[*rows.notes, *notes])
    if labels_file is not None:
        table, label = read_table(labels_file, expect=columns.label), columns.label
    if len(table) != count(rows.inputs):
        raise ValueError(
            f"{table.file} has {len(table):,} rows of labels and {rows.table.file} has "
            f"{count(rows.inputs):,} of inputs; give one label for each row, in the same order"
        )
    if not len(table):
        raise ValueError(f"{table.file} has no rows")
    return rows._replace(labels=read_labels(table, label, None if columns.label_sep else columns.sep))


def read_unlabelled(source: Any, columns: Columns) -> Rows:
    """Every row of a file or a DataFrame, with all its cells."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(
            source, columns, "the table", drop_empty=False, also=list(map(str, source.columns))
        )
    if not isinstance(source, str | PathLike | RowFile):
        raise TypeError(f"expected a file or a DataFrame, got a {type(source).__name__}")
    return _from_file(source, columns, None, labelled=False)[0]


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


def take_inputs(inputs: Any, rows: np.ndarray) -> Any:
    return [inputs[row] for row in rows] if isinstance(inputs, list) else inputs[rows]


def count(inputs: Any) -> int:
    """The number of rows, which a sparse matrix does not give as its length."""
    return inputs.shape[0] if sparse.issparse(inputs) else len(inputs)


def _from_file(
    file: File | RowFile, columns: Columns, options: TableOptions | None, *, labelled: bool
) -> tuple[Rows, list[str]]:
    if not isinstance(file, RowFile):
        file = open_rows(file, columns, options or TableOptions(), labelled=labelled, keep=True)
    whole = file.table.whole()
    notes = [f"{whole.file}: {note}" for note in file.table.notes]
    return Rows(file.inputs_of(whole), file.names, None, whole, notes), file.label


def _from_frame(
    frame: pd.DataFrame, columns: Columns, name: str, *, drop_empty: bool, also: Sequence[str] = ()
) -> Rows:
    """With `drop_empty`, rows without any value are skipped, as they are in a file."""
    kept = np.flatnonzero(frame.notna().any(axis=1)) if drop_empty else np.arange(len(frame))
    frame = frame.iloc[kept] if len(kept) < len(frame) else frame
    texts = columns.inputs if columns.kind == "text" else None
    table = frame_table(
        frame, name, kept + 1, [*columns.label, *(texts or ()), *columns.others, *SHEET_COLUMNS, *also]
    )
    names = input_names(table, columns, False)
    cells = frame.iloc[:, [table.header.index(column) for column in names]]
    if columns.kind == "text":
        for cell in cells[:100].to_numpy(object).flat:
            if isinstance(cell, bytes) or not (pd.api.types.is_scalar(cell) or isinstance(cell, list)):
                raise ValueError(
                    f"{cell!r:.80} in {name} is no text; for other inputs, pass an encoder of your own"
                )
        mark = decimal_mark([table], list(map(table.column, columns.numbers)))
        inputs: Any = read_records(table, names, columns.categories, columns.numbers, mark)
    elif columns.kind == "own" and len(names) == 1:
        inputs = list(cells.iloc[:, 0])
    elif (inputs := _plain_numbers(cells)) is None:
        written = frame_table(cells, name, table.lines, names)
        inputs = read_numbers(written, names, decimal_mark([written], names), gaps=columns.allows_gaps)
    return Rows(inputs, columns.inputs or names, None, table)


def _from_pair(inputs: Any, labels: Any, columns: Columns, name: str) -> tuple[Rows, list[str]]:
    table = _label_table(labels, name)
    if isinstance(inputs, pd.DataFrame):
        return _from_frame(inputs, columns, name, drop_empty=False)._replace(table=table), table.header
    return Rows(given_inputs(inputs, columns), columns.inputs, None, table), table.header


def _as_cells(sets: Any) -> list[Any]:
    """A list for each row's labels, which becomes one cell."""
    return [x if isinstance(x, str) or not isinstance(x, Iterable) else list(x) for x in sets]


def _label_table(labels: Any, name: str) -> Table:
    if isinstance(labels, Tensor):
        raise TypeError(
            "labels are paths, codes or names, not a tensor; tree.decode turns node ids into paths"
        )
    levels = pd.DataFrame(labels if getattr(labels, "ndim", 1) == 2 else {"label": list(labels)})
    header = [f"level {j + 1}" for j in range(levels.shape[1])]
    return frame_table(levels.set_axis(header, axis=1), name, np.arange(1, len(levels) + 1), header)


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
