"""The labels of a table's rows, as they are written; and a node's name as a text."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import split_path
from hierloss._data.matching import Label
from hierloss._tables.spelling import tidy
from hierloss._tables.table import Table, cell_text

_CODE = re.compile(r"^[A-Z]{0,2}\d[\d.-]*\s|\.\d+$")  # as in `11-1011 Chief Executives` and `dog.02084071`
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
