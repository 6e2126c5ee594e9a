"""A file, a table, a pair of arrays or a review workbook into inputs and labels, for any use."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from hierloss._data.columns import (
    AUDIT,
    AUDIT_SIZE,
    FINAL,
    MEANINGS,
    MONTH,
    OUTLOOK,
    PASSED,
    SUGGESTIONS,
    UNCODABLE,
    Columns,
    RowFile,
    input_names,
    is_review,
    open_rows,
)
from hierloss._data.inputs import Texts, count, take_inputs
from hierloss._data.labels import Label, Labels, listed_in, read_labels, read_sets
from hierloss._settings import TableOptions
from hierloss._tables.numbers import decimal_mark, read_numbers
from hierloss._tables.reading import read_table
from hierloss._tables.source import File
from hierloss._tables.spelling import as_number, fold, quote, quote_all, tidy
from hierloss._tables.table import Table, cell_text, frame_table, read_parquet_folder
from hierloss._taxonomies.words import is_code

SHEET_COLUMNS = [FINAL, AUDIT, AUDIT_SIZE, PASSED, MONTH, OUTLOOK, *SUGGESTIONS, *MEANINGS]


class Rows(NamedTuple):
    """What was read."""

    inputs: Any  # see `hierloss._data.inputs`
    names: list[str] | None  # the columns that the inputs came from
    labels: Labels | None
    table: Table  # the source's own cells and line numbers
    notes: Sequence[str] = ()  # what was guessed about the file
    audits: np.ndarray | None = None  # of a review workbook: the audited rows that each line stands for
    gap: int = 0  # and how many of its audited rows were deleted or left empty
    decimal: str | None = None  # the decimal mark of its numbers, if they show it

    def take(self, rows: np.ndarray) -> "Rows":
        return self._replace(
            inputs=take_inputs(self.inputs, rows),
            labels=self.labels.take(rows) if self.labels else None,
            table=self.table.take(rows),
            audits=None if self.audits is None else self.audits[rows],
        )

    def months(self) -> list[str]:
        """Of a workbook, the key of its month. A model that trains on it keeps that as an input's."""
        return sorted(set(self.table.texts([MONTH])) - {""}) if self.table.find(MONTH) else []

    def outlook(self) -> float | None:
        """Of a whole review workbook, the share of new rows that the archive should know with its lines."""
        is_there = self.audits is not None and not self.gap and self.table.find(OUTLOOK)
        percent = as_number(self.table.texts([OUTLOOK])[0]) if is_there else None
        return None if percent is None else min(float(percent) / 100, 1)

    def sample(self, *, whole: bool = False) -> "Rows":
        """The rows that stand for new ones: all, or a workbook's audit, which may have to be `whole`."""
        if self.audits is None:
            return self
        if whole and self.gap:
            raise ValueError(
                f"{self.table.file} backs no promise, as {self.gap:,} of its audit rows were deleted or have "
                f"no final code, and they may be the hard ones. Fill in every line, with {UNCODABLE} where a "
                "row cannot be coded"
            )
        if not self.audits.any():
            raise ValueError(
                f"{self.table.file} has no audit row with a final code. Its other rows were picked for being "
                "hard, so they can only be trained on"
            )
        sampled = self.take(np.arange(len(self.audits)).repeat(self.audits))
        return sampled._replace(audits=None)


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
    name = str(source) if isinstance(source, str | PathLike) else name
    source = as_frame(source)
    if isinstance(source, tuple) and len(source) == 2:
        rows, label = _from_pair(as_frame(source[0]), as_frame(source[1]), columns, name)
    elif isinstance(source, pd.DataFrame):
        rows, label = _from_frame(source, columns, name, drop_empty=True, also=also), columns.label
    elif isinstance(source, str | PathLike | RowFile):
        rows, label = _from_file(source, columns, options, labelled=labels_file is None)
    else:
        raise TypeError(f"expected a file, a table or a pair (inputs, labels), got a {_type_of(source)}")
    table = rows.table
    if is_review(table):
        filled, labels, audits, gap, notes = read_review(table, columns.label_sep)
        return rows.take(filled)._replace(labels=labels, audits=audits, gap=gap, notes=[*rows.notes, *notes])
    if labels_file is not None:
        table, label = read_table(labels_file, expect=columns.label), columns.label
    if len(table) != count(rows.inputs):
        raise ValueError(
            f"{table.file} has {len(table):,} rows of labels and {rows.table.file} has "
            f"{count(rows.inputs):,} of inputs; give one label for each row, in the same order"
        )
    if not len(table):
        raise ValueError(f"{table.file} has no rows")
    return rows._replace(labels=labels_in(table, label, columns))


def labels_in(table: Table, names: Sequence[str], columns: Columns) -> Labels:
    return read_sets(table, names) if columns.label_sep else read_labels(table, names, columns.sep)


def as_frame(source: Any) -> Any:
    """A folder of Parquet files, or a table of polars, Arrow or `datasets`, as pandas has it.

    Anything else stays as it is.
    """
    if isinstance(source, str | PathLike) and (folder := Path(source).expanduser()).is_dir():
        return read_parquet_folder(folder).to_pandas()
    if not hasattr(source, "to_pandas"):
        return source
    frame = source.to_pandas()
    for name, feature in getattr(source, "features", {}).items():
        if names := getattr(feature, "names", None):  # a ClassLabel, which has -1 for none
            frame[name] = frame[name].map(dict(enumerate(names)))
        elif names := getattr(getattr(feature, "feature", None), "names", None):
            frame[name] = [None if row is None else [names[x] for x in row] for row in frame[name]]
    return frame


def read_unlabelled(source: Any, columns: Columns) -> Rows:
    """Every row of a file or a DataFrame, with all its cells."""
    if isinstance(source := as_frame(source), pd.DataFrame):
        names = list(map(str, source.columns))
        return _from_frame(source, columns, "the table", drop_empty=False, also=names)
    if not isinstance(source, str | PathLike | RowFile):
        raise TypeError(f"expected a file or a table, got a {_type_of(source)}")
    return _from_file(source, columns, None, labelled=False)[0]


def given_labels(labels: Any, name: str, sep: str | None) -> Labels:
    """Labels from Python: one for each row, or a column for each level."""
    table = _label_table(labels, name)
    return read_labels(table, table.header, sep)


def given_inputs(inputs: Any, columns: Columns) -> Any:
    """Inputs from Python, in the form that `read_rows` gives them."""
    if isinstance(inputs, str | PathLike):
        raise TypeError(f"expected a list, a column or a DataFrame, got the one text or path {inputs!r}")
    if isinstance(inputs := as_frame(inputs), pd.DataFrame):
        return _from_frame(inputs, columns, "the table", drop_empty=False).inputs
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        raise TypeError(f"expected a list, a column or a DataFrame, got a {type(inputs).__name__}")
    if columns.kind == "text":
        if isinstance(inputs, Texts):
            return inputs
        texts = Texts.of([_checked_text(text) for text in inputs])
        if columns.others and texts:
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


def _from_file(
    file: File | RowFile, columns: Columns, options: TableOptions | None, *, labelled: bool
) -> tuple[Rows, list[str]]:
    if not isinstance(file, RowFile):
        file = open_rows(file, columns, options or TableOptions(), labelled=labelled, keep=True)
    whole = file.table.whole()
    notes = [f"{whole.file}: {note}" for note in file.table.notes]
    return Rows(file.inputs_of(whole), file.names, None, whole, notes, decimal=file.decimal), file.label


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
    mark = None
    if columns.kind == "text":
        for cell in cells[:100].to_numpy(object).flat:
            if isinstance(cell, bytes) or not (pd.api.types.is_scalar(cell) or isinstance(cell, list)):
                raise ValueError(
                    f"{cell!r:.80} in {name} is no text; for other inputs, pass an encoder of your own"
                )
        mark = decimal_mark([table], list(map(table.column, columns.numbers)), columns.decimal)
        inputs: Any = Texts.read(table, names, columns.categories, columns.numbers, mark)
    elif columns.kind == "own" and len(names) == 1:
        inputs = list(cells.iloc[:, 0])
    elif (inputs := _plain_numbers(cells)) is None:
        written = frame_table(cells, name, table.lines, names)
        mark = decimal_mark([written], names, columns.decimal)
        inputs = read_numbers(written, names, mark, gaps=columns.allows_gaps)
    return Rows(inputs, columns.inputs or names, None, table, decimal=mark)


def _from_pair(inputs: Any, labels: Any, columns: Columns, name: str) -> tuple[Rows, list[str]]:
    if not columns.label_sep:
        table = _label_table(labels, name)
    elif isinstance(labels, pd.DataFrame):
        table = frame_table(labels, name, np.arange(1, len(labels) + 1), list(map(str, labels.columns)))
    else:  # each row's labels become one cell
        rows = labels.toarray() if sparse.issparse(labels) else labels
        table = _label_table([list(x) if isinstance(x, np.ndarray) else x for x in rows], name)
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


def _plain_numbers(cells: pd.DataFrame) -> np.ndarray | None:
    """The cells as they are, if all are finite numbers and need no reading."""
    if all(map(pd.api.types.is_numeric_dtype, cells.dtypes)):
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(cells.to_numpy(np.float32, na_value=np.nan, copy=True))
        return values if np.isfinite(values).all() else None
    return None


def _checked_text(text: Any) -> str:
    """A number or a date is read as it is in a table."""
    if isinstance(text, bytes) or not pd.api.types.is_scalar(text):
        raise TypeError(f"expected a text, got {text!r:.80}")
    return "" if pd.isna(text) else tidy(cell_text(text))


def _type_of(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")


def read_review(
    table: Table, label_sep: str | None = None
) -> tuple[np.ndarray, Labels, np.ndarray, int, list[str]]:
    """The rows that have a final code, their labels, `Rows.audits` and `Rows.gap`, and notes."""
    meanings = _meanings(table)

    def meant(cell: str) -> Label:
        """Of a set, any member may be a suggestion."""
        if label_sep and label_sep in cell and fold(cell) not in meanings and listed_in(cell) is None:
            return tuple(meanings.get(fold(x), x) for x in cell.split(label_sep))
        whole = meanings.get(fold(cell), cell)
        return (whole,) if label_sep and whole != cell else whole

    labels, audits = read_labels(table, [FINAL]), _counts(table, AUDIT)
    is_done = np.array([label != "" for label in labels.distinct], bool)[labels.index]
    is_filled = is_done & (np.array(table.texts([FINAL]), object) != UNCODABLE)
    if not is_filled.any():
        raise ValueError(f"{table.file} is a review workbook in which no row has a {FINAL!r} yet")
    labels.distinct[:] = [meant(x) if type(x) is str else x for x in labels.distinct]
    notes = [
        f"{table.file} is a review workbook; {is_filled.sum():,} of its {len(table):,} lines are coded. "
        f"Figures rest only on its audit sample, which has {audits[is_filled].sum():,} rows."
    ]
    drawn = _counts(table, AUDIT_SIZE).max() if table.find(AUDIT_SIZE) else audits.sum()
    if gap := max(int(drawn - audits[is_done].sum()), 0):
        notes.append(
            f"{table.file}: audit rows that were deleted or have no final code: {gap:,} of {drawn:,}. They "
            "may be the hard ones, so this audit backs no promise."
        )
    filled = np.flatnonzero(is_filled)
    return filled, labels.take(filled), audits[filled], gap, notes


def _meanings(table: Table) -> dict[str, str]:
    """The label that each suggestion stands for. A code is read off its start, where it keeps its zeros."""
    meanings = {}
    for shown, hidden in zip(SUGGESTIONS, MEANINGS, strict=True):
        texts = table.texts([shown]) if table.find(shown) else []
        for text, whole in zip(texts, table.texts([hidden]) if table.find(hidden) else texts, strict=False):
            code, dash, _ = text.partition(" – ")
            has_code = dash and is_code(code) and (not table.find(hidden) or is_code(whole))
            meanings[fold(text)] = code if has_code else whole
    return meanings


def _counts(table: Table, column: str) -> np.ndarray:
    counts = []
    for line, cell in zip(table.lines, table.texts([column]), strict=True):
        if (number := as_number(cell or "0")) is None or number > 10**6 or number % 1:
            raise ValueError(
                f"{table.file}, line {line}: {column!r} holds {quote(cell)}, which is no count of rows; "
                "restore what the workbook had"
            )
        counts.append(int(number))
    return np.array(counts, np.int64)
