"""The labels of a table's rows, into a tree and into node ids; and a label's name into a text."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import nodes_from_paths
from hierloss._core.paths import split_path
from hierloss._data.matching import Label, Matcher
from hierloss.io._builders import MAX_DEPTH, checked_hierarchy, too_deep
from hierloss.io._cells import cell_text
from hierloss.io._spelling import commonest, fold, quote, tidy
from hierloss.io._tables import Table

_CODE = re.compile(r"^[A-Z]{0,2}\d[\d.-]*\s|\.\d+$")  # as in `11-1011 Chief Executives` and `dog.02084071`
_LOOSE = re.compile(r"(?<![^ ])[-']+|[-']+(?![^ ,])|--+")  # hyphens and apostrophes that join no letters


@dataclass(frozen=True, eq=False)
class Labels:
    """Row i has the label `distinct[index[i]]`: one cell's text, or a name for each level."""

    file: Path | str
    lines: np.ndarray
    distinct: list[Label]  # in the order of their first rows
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def error(self, faulty: Sequence[int], problem: str) -> ValueError:
        """The error for the first row that has one of the faulty distinct labels."""
        rows = np.flatnonzero(np.isin(self.index, faulty))
        more = len(rows) - 1
        others = f" ({more:,} more {'row has' if more == 1 else 'rows have'} a bad label)" if more else ""
        return ValueError(f"{self.file}, line {self.lines[rows[0]]}: {problem}{others}")


def read_labels(table: Table, columns: Sequence[str], sep: str | None = None) -> Labels:
    """One column holds a path, a code or a name; several hold one level each. A text with `sep` is a path."""
    cells = [table.cells[table.column(name)].combine_chunks().dictionary_encode() for name in columns]
    values = [list(map(tidy, column.dictionary.to_pylist())) for column in cells]
    seen: dict[tuple[int, ...], int] = {}
    rows = zip(*(column.indices.to_numpy().tolist() for column in cells), strict=True)
    index = np.fromiter((seen.setdefault(row, len(seen)) for row in rows), np.int64, len(table))
    distinct = [_label([column[at] for column, at in zip(values, row, strict=True)]) for row in seen]
    labels = Labels(table.file, table.lines, distinct, index)
    if faulty := [at for at, label in enumerate(distinct) if not label or "" in _levels(label)]:
        if label := distinct[faulty[0]]:
            raise labels.error(faulty, f"the label {list(label)} skips a level; fill it in")
        raise labels.error(faulty, "the label is empty; fill it in or remove the row")
    paths = [
        split_path(x.strip(sep), sep) if sep and isinstance(x, str) and sep in x else x for x in distinct
    ]
    return replace(labels, distinct=paths)


def tree_from_labels(all: Sequence[Labels]) -> Hierarchy:
    """The tree of every label's path, with internal labels if a row has one.

    Names that differ only in case or spacing are one node, spelt as in most of its rows.
    """
    spellings: dict[tuple[str, ...], Counter[str]] = {}
    ends = set()
    for labels in all:
        paths = [split_path(label) if isinstance(label, str) else label for label in labels.distinct]
        if faulty := [at for at, path in enumerate(paths) if "" in path]:
            label = quote(str(labels.distinct[faulty[0]]))
            raise labels.error(faulty, rf"the label {label} holds an empty name; write a > in a name as \>")
        for at, (path, rows) in enumerate(zip(paths, np.bincount(labels.index).tolist(), strict=True)):
            if len(path) > MAX_DEPTH:
                raise labels.error([at], too_deep(len(path)))
            ends.add(key := tuple(map(fold, path)))
            for level, name in enumerate(path, 1):
                spellings.setdefault(key[:level], Counter())[name] += rows
    files = ", ".join(str(labels.file) for labels in all)
    if not ends:
        raise ValueError(f"{files}: there are no rows to take labels from")
    names = {key: commonest(uses) for key, uses in spellings.items()}
    spelt = ([names[key[:level]] for level in range(1, len(key) + 1)] for key in ends)
    internal = any(key[:-1] in ends for key in spellings)
    try:
        return checked_hierarchy(nodes_from_paths(spelt, ">"), internal_labels=internal)
    except ValueError as error:
        raise ValueError(f"{files}: {error}") from None


def encode_labels(labels: Labels, tree: Hierarchy) -> Tensor:
    """The node id of each row, internal nodes included."""
    matcher = Matcher(tree)
    found = [matcher.find(label) for label in labels.distinct]
    if faulty := [at for at, nodes in enumerate(found) if len(nodes) != 1]:
        raise labels.error(faulty, matcher.explain(labels.distinct[faulty[0]]))
    return torch.tensor([nodes[0] for nodes in found], dtype=torch.long)[torch.from_numpy(labels.index)]


def name_as_text(tree: Hierarchy, node: int) -> str:
    """A node's name without its code and punctuation; empty if it holds no word."""
    name = tree.names[node]
    if tree.codes and name == tree.codes[node]:
        return ""
    kept = (c if c in "-'," or unicodedata.category(c)[0] in "LMN" else " " for c in _CODE.sub("", name))
    text = " ".join(_LOOSE.sub(" ", "".join(kept)).split()).replace(" ,", "")
    return text if re.search(r"[^\W\d]\D*[^\W\d]|[^\x00-\u2e7f]", text) else ""


def _label(cells: list[str]) -> Label:
    if len(cells) == 1:
        if not cells[0].startswith('["'):
            return cells[0]
        try:  # a list of names, from JSON or Parquet
            cells = [tidy(cell_text(name)) for name in json.loads(cells[0])]
        except ValueError:
            return cells[0]
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def _levels(label: Label) -> tuple[str, ...]:
    return (label,) if isinstance(label, str) else label
