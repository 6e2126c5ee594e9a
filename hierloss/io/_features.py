"""Rows of numbers from a table, a NumPy array or an svmlight file."""

import io
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from hierloss.io._labels import Labels, read_labels
from hierloss.io._numbers import read_numbers
from hierloss.io._source import File, Source
from hierloss.io._spelling import quote
from hierloss.io._tables import Table, read_table, table_from

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

_FIRST_PAIR = re.compile(r"(?:^|\s)(?:qid:\S+\s+)?(?=[0-9]+:[-+.0-9])")
_PAIR = re.compile(r"[0-9]{1,9}:[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_SEVERAL_LABELS = re.compile(r"[0-9]+(, ?[0-9]+)+")


@dataclass(frozen=True, eq=False)
class FeatureRows:
    """The rows of a file of features."""

    values: "np.ndarray | csr_matrix"  # float32; in a sparse one, a feature's id is its column
    columns: list[str] | None  # the features' names, if they have any
    labels: Labels | None
    table: Table  # the input's own columns, to write beside the results


def read_features(
    file: File,
    *,
    label: Sequence[str],
    columns: Sequence[str] | None = None,
    labels_file: File | None = None,
    need_labels: bool = True,
) -> FeatureRows:
    """Read a numeric table, a `.npy` array or an svmlight file.

    Args:
        file: Its content tells its format.
        label: The label column, or one for each level.
        columns: A table's feature columns; by default, all named ones but the label's.
        labels_file: A table with the label columns, row for row; an array has no labels of its own.
        need_labels: Whether to read the labels. If not, they may be missing or empty.
    """
    source, names, label_columns = Source(file), None, label
    if source.format == "npy":
        values = _read_array(source)
        table = _numbered(source, np.arange(1, len(values) + 1), {})
        if need_labels and labels_file is None:
            raise ValueError(f"{source.file} is an array and holds no labels; give a labels file with it")
    elif source.format == "text" and _is_svmlight(source):
        label_columns = [label[0] if len(label) == 1 else "label"]
        values, lines, written = _read_svmlight(source)
        table = _numbered(source, lines, {label_columns[0]: written} if any(written) else {})
        if need_labels and labels_file is None and not any(written):
            raise ValueError(f"{source.file} holds no labels; start each line with one")
    else:
        table = table_from(source, [*label, *(columns or ())])
        own_labels = need_labels and labels_file is None
        taken = {table.column(name) if own_labels else table.find(name) for name in label}
        wanted = columns or [name for name in table.header if name.strip() and name not in taken]
        if not (names := [table.column(name) for name in wanted]):
            raise ValueError(f"{source.file} has no feature columns beside its label")
        values = read_numbers(table, names)

    if labels_file is None:
        return FeatureRows(values, names, read_labels(table, label_columns) if need_labels else None, table)
    beside = read_table(labels_file, expect=label)
    if len(beside) != len(table):
        raise ValueError(
            f"{beside.file} has {len(beside):,} rows below its header and {source.file} has {len(table):,}; "
            "give one label for each row, in the same order"
        )
    if names is None:
        table = _numbered(source, table.lines, {beside.column(name): beside.texts([name]) for name in label})
    return FeatureRows(values, names, read_labels(beside, label) if need_labels else None, table)


def _numbered(source: Source, lines: np.ndarray, labels: dict[str, list[str]]) -> Table:
    typed = pa.table({"row": np.arange(1, len(lines) + 1), **labels})
    cells = typed.cast(pa.schema([(name, pa.large_string()) for name in typed.column_names]))
    return Table(source.file, cells, lines, typed.columns)


def _read_array(source: Source) -> np.ndarray:
    try:
        stored = np.load(io.BytesIO(source.data), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{source.file} is not a whole array of plain numbers ({error})") from None
    if stored.ndim != 2 or not stored.shape[1] or stored.dtype.kind not in "biuf":
        raise ValueError(
            f"{source.file} holds {stored.dtype} of shape {list(stored.shape)}; save numbers [rows, features]"
        )
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(stored, np.float32)
    if not (finite := np.isfinite(values)).all():
        row, column = np.unravel_index(finite.argmin(), finite.shape)
        raise ValueError(
            f"{source.file}, row {row + 1}, column {column + 1}: {stored[row, column]} is not a finite number"
        )
    return values


def _is_svmlight(source: Source) -> bool:
    """Whether most lines that are more than a label hold an `id:value` after it."""
    rows = [_COMMENT.sub("", line).split() for line in source.head[:50]]
    rows = [words for words in rows if len(words) > 1 or re.search("[:,;|]", "".join(words))]
    paired = [any(map(_PAIR.fullmatch, words)) for words in rows]
    return bool(paired) and paired[0] and 2 * sum(paired) >= len(paired)


def _read_svmlight(source: Source) -> tuple["csr_matrix", np.ndarray, list[str]]:
    """The values, lines and labels. scikit-learn's reader would turn the label `01` into 1.0."""
    from scipy.sparse import csr_matrix

    ids, numbers, ends = array("i"), array("f"), array("q", [0])
    lines, labels = [], []
    for line, text in enumerate(source.open(), 1):
        if not (text := _COMMENT.sub("", text).strip()):
            continue
        label, rest = [*_FIRST_PAIR.split(text, maxsplit=1), ""][:2]
        pairs = rest.split()
        stray = [word for word in label.split()[1:] if ":" in word]
        if bad := stray or [pair for pair in pairs if not _PAIR.fullmatch(pair)]:
            raise ValueError(f"{source.file}, line {line}: {quote(bad[0])} is not a feature; write id:number")
        if _SEVERAL_LABELS.fullmatch(label.strip()):
            raise ValueError(f"{source.file}, line {line}: {quote(label)} is several labels; keep one")
        fields = rest.replace(":", " ").split()
        if len(set(row := list(map(int, fields[::2])))) < len(row):
            twice = next(a for a, b in pairwise(sorted(row)) if a == b)
            raise ValueError(f"{source.file}, line {line}: the feature {twice} is given twice; keep one")
        ids.extend(row)
        numbers.extend(map(float, fields[1::2]))
        ends.append(len(ids))
        lines.append(line)
        labels.append(label.strip())
    if not (finite := np.isfinite(numbers)).all():
        at = int(finite.argmin())
        line = lines[np.searchsorted(ends, at, side="right") - 1]
        raise ValueError(f"{source.file}, line {line}: the feature {ids[at]} is too large for float32")
    values = csr_matrix((np.asarray(numbers), ids, ends), shape=(len(lines), int(np.max(ids)) + 1))
    values.sort_indices()
    return values, np.array(lines), labels
