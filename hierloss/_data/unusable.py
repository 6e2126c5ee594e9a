"""`hierloss check`: the rows of a labelled table that training would refuse, leave out or be confused by."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import join_path
from hierloss._data.columns import is_review
from hierloss._data.labels import Labels, path_of, read_labels
from hierloss._data.problems import LabelCheck
from hierloss._data.reviewed import read_review
from hierloss._data.splits import plain_text
from hierloss._tables.spelling import fold, quote_all
from hierloss._tables.table import Table

_HINTS = 200  # the unknown labels that get the hint of a similar name


class Problems(NamedTuple):
    rows: np.ndarray  # those that have a problem
    found: pd.DataFrame  # for each, its `line`, its `problem` and the `reason`


def labelled_rows(table: Table, columns: Sequence[str], sep: str | None) -> tuple[Table, Labels]:
    """A table and its labels; of a review workbook, the lines that have a final code."""
    if not is_review(table):
        return table, read_labels(table, columns, sep)
    filled, labels, *_ = read_review(table)
    return table.take(filled), labels


def find_problems(
    labels: Labels, texts: list[str] | None, tree: Hierarchy | None, retired: Mapping[str, str]
) -> Problems:
    check = LabelCheck([labels], tree, retired)
    faults = {
        label: (
            kind.removeprefix("with ") if " " in kind else f"{kind} label",
            check.reason(label, with_hint=at < _HINTS),
        )
        for at, (label, kind) in enumerate(check.kinds.items())
    }
    found = {
        int(row): faults[labels.distinct[labels.index[row]]] for row in np.flatnonzero(check.faulty(labels))
    }
    groups: dict[str, list[int]] = {}
    for row, text in enumerate(texts or ()):
        if not text:
            found.setdefault(row, ("no text", "the text is empty, so training leaves the row out"))
        elif row not in found:
            groups.setdefault(plain_text(text), []).append(row)

    nodes = [str(check.nodes.get(label) or fold(join_path(path_of(label)))) for label in labels.distinct]
    for rows in groups.values():
        if len(rows) > 1 and len(uses := Counter(nodes[labels.index[row]] for row in rows)) > 1:
            spelt = {nodes[at]: join_path(path_of(labels.distinct[at])) for at in labels.index[rows]}
            listed = quote_all((spelt[node] for node, _ in uses.most_common()), most=5)
            first = labels.lines[rows[0]]
            reason = f"{len(rows):,} rows have this text, first on line {first}, with the labels {listed}"
            found |= dict.fromkeys(rows, ("one text, several labels", reason))
    order = np.array(sorted(found), np.int64)
    frame = pd.DataFrame([found[row] for row in order.tolist()], columns=["problem", "reason"], dtype=object)
    frame.insert(0, "line", labels.lines[order])
    return Problems(order, frame)
