"""Rows of numbers: from columns of text in any spreadsheet's locale, a NumPy array or an svmlight file."""

import json
import re
import warnings
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from hierloss._tables.source import Source
from hierloss._tables.spelling import quote, tidy
from hierloss._tables.table import Table

_EXPONENT = r"([eE][-+]?[0-9]+)?"
_NOTATIONS = {  # by decimal mark
    ".": re.compile(rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([, '’][0-9]{{3}})+)(\.[0-9]*)?|\.[0-9]+){_EXPONENT}"),
    ",": re.compile(rf"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([. '’][0-9]{{3}})+)(,[0-9]*)?|,[0-9]+){_EXPONENT}"),
}
_GROUPED = re.compile(r"-?(0|[1-9][0-9]{0,2}(\.[0-9]{3})*)")
_GAPS = {"", "-", "–", ".", "?", "na", "n/a", "#n/a", "nan", "null", "none"}
_TRUTH = {"true": "1", "false": "0"}
_FIRST_PAIR = re.compile(r"(?:^|\s)(?:qid:\S+\s+)?(?=[0-9]+:[-+.0-9])")
_PAIR = re.compile(r"[0-9]{1,9}:[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_COMMENT = re.compile(r"(?:^|\s)#.*")
_SIZES = re.compile(r"\s*[0-9]+\s+[0-9]+\s+[0-9]+\s*")  # of rows, features and labels, as a first line
_SEVERAL_LABELS = re.compile(r"[0-9]+(, ?[0-9]+)+")


def read_numbers(table: Table, columns: Sequence[str], mark: str | None, *, gaps: bool = False) -> np.ndarray:
    """The finite float32 values `[rows, columns]` of these columns, given the table's `decimal_mark`.

    With `gaps`, a cell that is empty or says `NA` or the like is NaN.
    """
    values = np.empty((len(table), len(columns)), np.float32)
    for at, name in enumerate(columns):
        if mark != "," and table.typed is None and _may_be_thousands(table.cells[name][:200].to_pylist()):
            warnings.warn(
                f"{table.file}, column {name!r}: the points are read as decimal points; "
                "if they separate thousands, save the numbers without them",
                stacklevel=1,
            )
        if mark is None:
            values[:, at] = pc.cast(table.cells[name], pa.float32()).to_numpy()
            continue
        cells = table.cells[name].combine_chunks().dictionary_encode()
        numbers = [_number(_plain(text), mark) for text in cells.dictionary.to_pylist()]
        with np.errstate(over="ignore"):
            values[:, at] = np.array(numbers)[cells.indices.to_numpy()]
    finite = np.isfinite(values)
    for at, name in enumerate(columns) if gaps else ():
        finite[:, at] |= np.array([text.casefold() in _GAPS for text in table.texts([name])], bool)
    if not finite.all():
        row, at = divmod(int(finite.argmin()), len(columns))
        text = table.cells[columns[at]][row].as_py()
        problem = f"{quote(text)} is not a finite number" if text.strip() else "the cell is empty"
        raise ValueError(
            f"{table.file}, line {table.lines[row]}, column {columns[at]!r}: {problem}; "
            f"give a number{' without a unit' if gaps else ', or leave this column out of the features'}"
        )
    return values


def decimal_mark(parts: Iterable[Table], columns: Sequence[str], usual: str | None = None) -> str | None:
    """The one decimal mark of a table, or None if all its numbers are written as programs write them.

    `1,234` and `1.234` could have either mark. Another cell settles it, or else the `usual` mark does.
    """
    if usual != ",":
        with suppress(pa.ArrowInvalid):
            for table in parts:
                for name in columns:
                    pc.cast(table.cells[name], pa.float32())
            return None
    examples: dict[str, str] = {}  # the first cell that only ".", only "," or both (".,") can read
    for table, name in ((table, name) for table in parts for name in columns):
        stored = set(table.cells[name].filter(table.are_numbers(table.header.index(name))).to_pylist())
        for text in table.cells[name].unique().to_pylist():
            marks = "." if text in stored and "." in text else marks_of(text)
            if marks not in examples and (len(marks) == 1 or "," in text or (usual == "," and "." in text)):
                line = table.lines[pc.index(table.cells[name], text).as_py()]
                examples[marks] = f"line {line}, column {name!r}: {quote(text)}"
    if "." in examples and "," in examples:
        raise ValueError(
            f"{table.file} mixes decimal commas ({examples[',']}) and points ({examples['.']}); use one"
        )
    if ".," in examples and "." not in examples and "," not in examples:
        cell = f"{table.file}, {examples['.,']}"
        if not usual:
            raise ValueError(
                f"{cell} could have a decimal comma or a thousands separator; save the numbers with a "
                "decimal point and no separators"
            )
        warnings.warn(f"{cell} is read with {usual!r} as the decimal mark, as in training", stacklevel=1)
    return next((mark for mark in ",." if mark in examples), usual or ".")


def marks_of(text: str) -> str:
    """The decimal marks with which a text is a number: none, one or both."""
    return "".join(mark for mark, notation in _NOTATIONS.items() if notation.fullmatch(_plain(text)))


def _may_be_thousands(cells: list[str]) -> bool:
    """Whether these look like `650` and `4.272`: small whole numbers, and others with groups of three."""
    numbers = [text for text in map(str.strip, cells) if text.casefold() not in _GAPS]
    return all(map(_GROUPED.fullmatch, numbers)) and len({"." in text for text in numbers}) == 2


def _plain(text: str) -> str:
    return _TRUTH.get(text.strip().lower()) or tidy(text).replace("−", "-")


def _number(text: str, mark: str) -> float:
    if not _NOTATIONS[mark].fullmatch(text):
        return np.nan
    return float(re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(",", "."))


def numbered(source: Source, lines: np.ndarray, labels: dict[str, list[str]]) -> Table:
    """The table of row numbers, and any labels, that stands for an array or svmlight file in the output."""
    typed = pa.table({"row": np.arange(1, len(lines) + 1), **labels})
    cells = typed.cast(pa.schema([(name, pa.large_string()) for name in typed.column_names]))
    return Table(source.file, cells, lines, typed.columns)


def read_array(source: Source, *, any_shape: bool) -> np.ndarray:
    """The float32 values `[rows, features]` or, with `any_shape`, `[rows, ...]`."""
    try:
        with source.binary() as stream:
            stored = np.load(stream, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ValueError(f"{source.file} is not a whole array of plain numbers ({error})") from None
    has_rows = stored.ndim == 2 or (stored.ndim > 2 and any_shape)
    if not (has_rows and stored.shape[1] and stored.dtype.kind in "biuf"):
        raise ValueError(
            f"{source.file} holds {stored.dtype} of shape {list(stored.shape)}; save numbers [rows, features]"
        )
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(stored, np.float32)
    if not (finite := np.isfinite(values)).all():
        row, column = divmod(int(finite.argmin()), finite[0].size)
        value = stored[row].flat[column]
        raise ValueError(f"{source.file}, row {row + 1}, column {column + 1}: {value} is not a finite number")
    return values


def is_svmlight(source: Source) -> bool:
    """Whether most lines that are more than a label hold an `id:value` after it."""
    rows = [_COMMENT.sub("", line).split() for line in source.head[:50] if not _SIZES.fullmatch(line)]
    rows = [words for words in rows if len(words) > 1 or re.search("[:,;|]", "".join(words))]
    paired = [any(map(_PAIR.fullmatch, words)) for words in rows]
    return bool(paired) and paired[0] and 2 * sum(paired) >= len(paired)


def read_svmlight(source: Source, *, sets: bool = False) -> tuple[csr_array, np.ndarray, list[str]]:
    """An svmlight file's values, lines and labels. scikit-learn would read the label `01` as 1.0.

    With `sets`, commas part a row's labels, of which it may have none; each row's are given as a JSON list.
    """
    ids, numbers, ends = array("i"), array("f"), array("q", [0])
    lines: list[int] = []
    labels, stated = [], None
    for line, text in enumerate(source.lines(), 1):
        if not (text := _COMMENT.sub("", text).strip()):
            continue
        if not lines and _SIZES.fullmatch(text):
            stated = int(text.split()[0])
            continue
        label, rest = [*_FIRST_PAIR.split(text, maxsplit=1), ""][:2]
        pairs = rest.split()
        stray = [word for word in label.split()[1:] if ":" in word]
        if bad := stray or [pair for pair in pairs if not _PAIR.fullmatch(pair)]:
            raise ValueError(f"{source.file}, line {line}: {quote(bad[0])} is not a feature; write id:number")
        if not sets and _SEVERAL_LABELS.fullmatch(label.strip()):
            raise ValueError(
                f"{source.file}, line {line}: {quote(label)} is several labels; keep one, or train on sets "
                "of labels with data.label_sep=,"
            )
        fields = rest.replace(":", " ").split()
        if len(set(row := list(map(int, fields[::2])))) < len(row):
            twice = next(a for a, b in pairwise(sorted(row)) if a == b)
            raise ValueError(f"{source.file}, line {line}: the feature {twice} is given twice; keep one")
        ids.extend(row)
        numbers.extend(map(float, fields[1::2]))
        ends.append(len(ids))
        lines.append(line)
        labels.append(label.strip())
    if stated not in (None, len(lines)):
        raise ValueError(
            f"{source.file} has {len(lines):,} rows, and its first line says {stated:,}; if no rows are "
            "missing, remove that line"
        )
    if sets and any(labels):
        labels = [json.dumps(re.findall(r"[^,]+", label)) for label in labels]
    if not (finite := np.isfinite(numbers)).all():
        at = int(finite.argmin())
        line = lines[np.searchsorted(ends, at, side="right") - 1]
        raise ValueError(f"{source.file}, line {line}: the feature {ids[at]} is too large for float32")
    values = csr_array((np.asarray(numbers), ids, ends), shape=(len(lines), int(np.max(ids)) + 1))
    values.sort_indices()
    return values, np.array(lines), labels
