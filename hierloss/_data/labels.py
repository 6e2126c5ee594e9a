"""The labels of a table's rows, as they are written; and a node's name as a text."""

import ast
import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import split_path
from hierloss._data.matching import Label
from hierloss._tables.spelling import tidy
from hierloss._tables.table import Table, cell_text

_CODE = re.compile(r"^[A-Z]{0,2}\d[\d.-]*\s|\.\d+$")  # as in `11-1011 Chief Executives` and `dog.02084071`
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False, "": False}
_LOOSE = re.compile(r"(?<![^ ])[-']+|[-']+(?![^ ,])|--+")  # hyphens and apostrophes that join no letters


@dataclass(frozen=True, eq=False)
class Labels:
    """Row i has the label `distinct[index[i]]`: one cell's text, or a name for each level."""

    file: Path | str
    lines: np.ndarray
    distinct: list[Label]  # each is used
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: np.ndarray) -> "Labels":
        used, index = np.unique(self.index[rows], return_inverse=True)
        return Labels(self.file, self.lines[rows], [self.distinct[at] for at in used], index)


class NoValue(str):
    """In place of a label, a cell of a workbook that holds an error: `B7 (#N/A)`."""


def read_labels(table: Table, columns: Sequence[str], sep: str | None = None) -> Labels:
    """One column holds a path, a code or a name; several hold one level each. A text with `sep` is a path."""
    names = [table.column(name) for name in columns]
    cells = [table.cells[name].combine_chunks().dictionary_encode() for name in names]
    values = [list(map(tidy, column.dictionary.to_pylist())) for column in cells]
    seen: dict[tuple[int, ...], int] = {}
    rows = zip(*(column.indices.to_numpy().tolist() for column in cells), strict=True)
    index = np.fromiter((seen.setdefault(row, len(seen)) for row in rows), np.int64, len(table))
    distinct = [_label([column[at] for column, at in zip(values, row, strict=True)], sep) for row in seen]
    broken = {line: what for (line, name), what in table.broken.items() if name in names}
    for row in np.flatnonzero(np.isin(table.lines, list(broken))):
        index[row] = len(distinct)
        distinct.append(NoValue(broken[table.lines[row]]))
    return Labels(table.file, table.lines, distinct, index).take(np.arange(len(table)))


def members_of(labels: Labels, label_sep: str | None, sep: str | None) -> tuple[Labels, np.ndarray]:
    """The cells' labels one by one, and the row that each is from. Without `label_sep` a cell is one."""
    if not label_sep:
        return labels, np.arange(len(labels))
    distinct: dict[Label, int] = {}
    cells = [
        [distinct.setdefault(x, len(distinct)) for x in _members(cell, label_sep, sep)]
        for cell in labels.distinct
    ]
    rows = np.arange(len(labels)).repeat(np.array(list(map(len, cells)), np.int64)[labels.index])
    index = np.fromiter(chain.from_iterable(cells[at] for at in labels.index.tolist()), np.int64, len(rows))
    return Labels(labels.file, labels.lines[rows], list(distinct), index), rows


def listed_in(cell: Label) -> list[str] | None:
    """The items of a list, a tuple or a set as JSON or Python writes it; None for any other cell."""
    if not isinstance(cell, str):
        return list(cell)
    if cell.startswith(("[", "{", "(", "set()")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            items = ast.literal_eval(cell)
            if isinstance(items, list | tuple | set) or items == {}:
                return (
                    sorted(map(cell_text, items)) if isinstance(items, set) else list(map(cell_text, items))
                )
    return None


def _members(cell: Label, label_sep: str, sep: str | None) -> list[Label]:
    if isinstance(cell, NoValue):
        return [cell]
    pieces = listed_in(cell)
    if pieces == []:
        return []
    texts = list(filter(None, map(tidy, pieces or str(cell).split(label_sep)))) or [""]
    return [split_path(text.strip(sep), sep) if sep and sep in text else text for text in texts]


def read_sets(table: Table, columns: Sequence[str]) -> Labels:
    """One column holds each row's set. Several are each a label's, with 1 in the rows that have it."""
    labels = read_labels(table, columns)
    if len(columns) == 1:
        check_not_flags(labels)
        return labels
    names, sets = [table.column(name) for name in columns], list[Label]()
    for at, cells in enumerate(labels.distinct):
        flags = [_FLAGS.get(cell.lower()) for cell in ([cells] if isinstance(cells, str) else cells)]
        if None in flags:
            raise ValueError(
                f"{table.file}, line {labels.lines[labels.index == at][0]}: with data.label_sep, several "
                f"label columns are each a label's, and must hold 0 or 1; here they hold {cells}"
            )
        sets.append(tuple(name for name, flag in zip(names, flags, strict=False) if flag))
    return Labels(labels.file, labels.lines, sets, labels.index)


def check_not_flags(labels: Labels) -> None:
    """Refuse rows that all have the same number of 0s and 1s, which would be learnt as two labels."""
    rows = [listed_in(cell) or [] for cell in labels.distinct]
    is_table = len(sizes := set(map(len, rows))) == 1 and min(sizes) > 1
    if is_table and all(cell.lower() in _FLAGS for row in rows for cell in row):
        raise ValueError(
            f"{labels.file} has a 0 or a 1 for each label, as in {rows[0][:8]}. List each row's labels by "
            "name; or give each label a column under its name, list those as data.label, and set "
            "data.label_sep to a mark such as |"
        )


def path_of(label: Label) -> tuple[str, ...]:
    return split_path(label) if isinstance(label, str) else label


def name_as_text(tree: Hierarchy, node: int) -> str:
    """A node's name without its code and punctuation; empty if it holds no word."""
    name = tree.names[node]
    if tree.codes and name == tree.codes[node]:
        return ""
    kept = (c if c in "-'," or unicodedata.category(c)[0] in "LMN" else " " for c in _CODE.sub("", name))
    text = " ".join(_LOOSE.sub(" ", "".join(kept)).split()).replace(" ,", "")
    return text if re.search(r"[^\W\d]\D*[^\W\d]|[^\x00-\u2e7f]", text) else ""


def _label(cells: list[str], sep: str | None) -> Label:
    if len(cells) == 1:
        text = cells[0]
        if not text.startswith('["'):
            return split_path(text.strip(sep), sep) if sep and sep in text else text
        try:  # a list of names, from JSON or Parquet
            cells = [tidy(cell_text(name)) for name in json.loads(text)]
        except ValueError:
            return text
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)
