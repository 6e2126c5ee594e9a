"""Which columns of a file are a model's inputs, and how to read them. It loads no torch."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hierloss._data.inputs import Texts
from hierloss._settings import TableOptions
from hierloss._tables.numbers import (
    decimal_mark,
    is_svmlight,
    numbered,
    read_array,
    read_numbers,
    read_svmlight,
)
from hierloss._tables.reading import TableFile, open_table
from hierloss._tables.source import File, Source
from hierloss._tables.table import Table

FINAL, AUDIT = "final code", "audit rows"  # the columns that make a table a review workbook
AUDIT_SIZE = "size of the audit"  # hidden, and on every line, so that deleted lines are noticed
PASSED = "answer that passed"  # hidden; as `model: PATH` or `archive: PATH`, and empty for a flagged row
# Hidden, and on every line: a hash of the month's rows, and the percentage of the next month's that the
# archive should know once it has these lines.
MONTH, OUTLOOK = "key of the month", "percent that will be known"
UNCODABLE = "?"  # the final code of a row that cannot be coded
SUGGESTIONS = [f"suggestion {k}" for k in range(1, 6)]  # short, for people
MEANINGS = [f"meaning of {name}" for name in SUGGESTIONS]  # the same as a whole code or path; hidden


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
    non_answers: Sequence[str] = ()  # texts that say nothing, such as "n/a"
    main: str | None = None  # of several `inputs`, the text that a row must have
    sets: bool = False  # whether a row's label is a set of nodes
    label_sep: str | None = None  # what parts the labels of a set
    decimal: str | None = None  # the decimal mark of the training rows' numbers, if they showed it

    @property
    def allows_gaps(self) -> bool:
        """Whether features may be missing."""
        return self.sets and self.kind == "numbers"

    @property
    def others(self) -> list[str]:
        return [*self.categories, *self.numbers]


class RowFile(NamedTuple):
    """A file whose rows can be read a part at a time."""

    table: TableFile
    inputs_of: Callable[[Table], Any]  # the inputs of one of the table's parts
    names: list[str] | None  # the columns that they come from
    label: list[str]  # the table's columns that hold the labels
    decimal: str | None = None


def is_review(table: Table) -> bool:
    """Whether `hierloss review` wrote it, whatever it has been saved as since."""
    lacking = [name for name in (FINAL, AUDIT) if not table.find(name)]
    if len(lacking) == 1 and table.find(SUGGESTIONS[0]):
        raise ValueError(f"{table.file} is a review workbook without its column {lacking[0]!r}; restore that")
    return not lacking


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
        matrix, lines, written = read_svmlight(source, sets=bool(columns.label_sep))
        if labelled and not any(written):
            raise ValueError(f"{source.file} holds no labels; start each line with one")
        label = columns.label[0] if len(columns.label) == 1 else "label"
        return _numbered_rows(source, matrix, lines, {label: written} if any(written) else {})

    expected = columns.label if labelled or columns.kind != "text" else []
    if columns.label_sep and columns.inputs and len(expected) > 1:
        expected = []  # those are labels, so a row of a review workbook could look like the header
    table = open_table(
        source, [*(columns.inputs or ()), *columns.others, *expected], quoting=options.quoting, keep=keep
    )
    names = input_names(table.empty, columns, labelled)
    for name in columns.others + (columns.label if labelled and not is_review(table.empty) else []):
        table.empty.column(name)
    is_one_cell = columns.kind == "own" and len(names) == 1
    numeric = list(map(table.empty.column, columns.numbers)) if columns.kind == "text" else names
    mark = decimal_mark(table, numeric, columns.decimal) if numeric and not is_one_cell else None

    def inputs_of(part: Table) -> Any:
        if is_one_cell:
            stored: Any = part.typed if source.format == "parquet" else part.cells.columns  # keeps bytes
            return stored[part.header.index(names[0])].to_pylist()
        if columns.kind == "text":
            return Texts.read(part, names, columns.categories, columns.numbers, mark)
        return read_numbers(part, names, mark, gaps=columns.allows_gaps)

    return RowFile(table, inputs_of, columns.inputs or names, columns.label, mark)


def _numbered_rows(source: Source, values: Any, lines: np.ndarray, labels: dict[str, list[str]]) -> RowFile:
    def inputs_of(part: Table) -> Any:
        return values if len(part) == len(lines) else values[np.searchsorted(lines, part.lines)]

    table = numbered(source, lines, labels)
    starts = range(0, len(lines), 4096)
    parts = [table.take(np.arange(0)), *(table.take(np.arange(x, min(x + 4096, len(lines)))) for x in starts)]
    return RowFile(TableFile(source, parts.__iter__, []), inputs_of, None, list(labels))


def input_names(table: Table, columns: Columns, has_labels: bool) -> list[str]:
    if columns.inputs:
        return [table.column(name) for name in columns.inputs]
    if columns.kind == "own" and (text := table.find("text")):
        return [text]
    taken = {table.column(name) if has_labels else table.find(name) for name in columns.label}
    if not (names := [table.column(name) for name in table.header if name.strip() and name not in taken]):
        raise ValueError(f"{table.file} has no feature columns beside its label")
    return names
