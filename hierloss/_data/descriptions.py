"""What a taxonomy says about its labels, as training rows."""

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import Columns
from hierloss._data.inputs import Texts
from hierloss._data.labels import name_as_text, read_labels
from hierloss._data.splits import Split, plain_text, row_keys
from hierloss._data.targets import LabelCheck, LabelReader, encode_labels
from hierloss._tables.reading import as_table
from hierloss._tables.spelling import fold, quote, quote_all, tidy
from hierloss._taxonomies.words import says

_BREAK = re.compile(r"[\r\n;|•]+|(?<=\w\w\.)\s+(?=[A-Z])")  # between the items of a list, or sentences
_ELSEWHERE = re.compile(  # from an item with these words on, a note is about other labels
    r"\b(exclu(des?|ded|sions?|ye)\d?|not included?|cross-references?|ne comprend pas|umfasst nicht"
    r"|no (comprende|incluye))\b|\b(excl\.?|excluding|classified elsewhere)\s*:",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d_]{2}|[^\x00-\u2e7f]")


def read_descriptions(
    source: Any, tree: Hierarchy, columns: Columns, skip_invalid: bool
) -> tuple[list[tuple[int, str]], str]:
    """The `(node, text)` pairs of a table with a label in each row, and a note on how it was read.

    The labels are in the training rows' label columns if it has them, or else in `code` or its first column.
    """
    table = as_table(source, "the descriptions")
    label = next(x for x in (columns.label, ["code"], table.header[:1]) if all(map(table.find, x)))
    label = [table.column(name) for name in label]
    if label[0] in (tree.codes or ()) or ">" in label[0]:
        raise ValueError(f"{table.file} starts with the label {label[0]!r}; add a header, such as label,text")
    labels = read_labels(table, label, columns.sep)
    check = LabelCheck([labels], tree)
    valid = np.flatnonzero(~check.faulty(labels))
    if not (skip_invalid and len(valid)):
        misplaced = f"The labels of descriptions go in the first column, or in {quote_all(columns.label)}."
        check.refuse("data.skip_invalid=true trains on the other rows." if len(valid) else misplaced)
    used = {
        name: cells
        for name, cells in zip(table.header, table.take(valid).cells.to_pydict().values(), strict=False)
        if name not in label and _describes(name, cells)
    }
    if not used:
        raise ValueError(f"{table.file} has no column of text beside its labels, {quote_all(label)}")
    nodes = encode_labels(labels.take(valid), tree).tolist()
    pairs = [pair for cells in used.values() for pair in zip(nodes, cells, strict=True)]
    note = f"Read {table.file} with the labels in {quote_all(label)} and texts in {quote_all(used)}."
    if left_out := check.counts(labels):
        note += f" Rows left out for their label: {left_out}."
    return pairs, note


def read_rulings(
    source: Any, reader: LabelReader, columns: Columns, notes: list[str]
) -> tuple[list[str], torch.Tensor]:
    """The texts of a coding index and their nodes. Its columns are as in training, or text and label."""
    table, names = as_table(source, "the rulings"), [columns.main] if columns.main else columns.inputs or []
    text = names if all(map(table.find, names)) else ["text"]
    label = next((x for x in (columns.label, ["code"]) if all(map(table.find, x))), ["label"])
    text, label = ([table.column(name) for name in each] for each in (text, label))
    table = table.take(np.flatnonzero([bool(x) for x in table.texts(text)]))
    if not len(table):
        raise ValueError(f"{table.file} has no row with a text")
    labels, texts = read_labels(table, label, columns.sep), table.texts(text)
    reader.check([labels]).refuse("Mend them in data.rulings.", can_list=False)
    nodes, first = reader.read(labels), dict[str, int]()
    for row, cell in enumerate(texts):
        if nodes[before := first.setdefault(fold(cell), row)] != nodes[row]:
            raise ValueError(
                f"{table.file} rules {quote(cell)} in two ways, on lines {table.lines[before]} and "
                f"{table.lines[row]}; keep one"
            )
    notes.append(f"Rulings in {table.file}: {len(first):,}.")
    return texts, nodes


def _describes(header: str, cells: list[str]) -> bool:
    """Whether a column can hold what each row's label covers."""
    if not any(map(_WORD.search, cells)) or len(cells) > len(set(cells)) == 1:
        return False
    is_other = says(re.sub("(?i)index|unnamed", "", header), "parent", "exclusion", "aside")
    return not (is_other or _ELSEWHERE.search(header.replace("_", " ") + ":"))


def described_rows(
    tree: Hierarchy, labels: list[int], texts: Iterable[tuple[int, str]], names: bool
) -> Split:
    """A row for each sentence or listed item about one of the `labels` and, with `names`, for its name."""
    wanted = set(labels)
    pairs = [(node, name_as_text(tree, node)) for node in labels if names and node != tree.root]
    pairs += [(node, item) for node, text in texts if node in wanted for item in _items(text)]
    distinct: dict[tuple[int, str], str] = {}
    for node, text in pairs:
        if text:
            distinct.setdefault((node, plain_text(text)), text)
    inputs = Texts.of(list(distinct.values()))
    target = torch.tensor([node for node, _ in distinct], dtype=torch.long)
    return Split(inputs, target, row_keys(inputs, as_text=True), torch.full((len(inputs), 2), -1))


def _items(text: str) -> Iterator[str]:
    r"""The sentences and listed items of a text, up to any that it excludes.

    >>> list(_items("Examples:\n- Baker; pastry cook.\nExcludes: chefs"))
    ['Baker', 'pastry cook']
    """
    for part in takewhile(lambda part: not _ELSEWHERE.search(part), _BREAK.split(text)):
        item = re.sub(r"^([-–*]|\(?\w\)) ", "", tidy(part)).rstrip(".")
        if _WORD.search(item) and not item.endswith(":"):
            yield item
