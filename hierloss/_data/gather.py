"""The user's files and taxonomy into one tree and one set of rows for each split that was given."""

from itertools import chain
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from hierloss._core.hierarchy import Hierarchy
from hierloss._data.descriptions import read_descriptions
from hierloss._data.labels import Labels
from hierloss._data.problems import LabelCheck
from hierloss._data.rows import Columns, Kind, Rows, as_names, read_rows
from hierloss._data.splits import Split, joined, row_keys
from hierloss._data.targets import encode_labels, tree_from_codes, tree_from_labels
from hierloss._settings import FileData, TableOptions, TextData, as_list
from hierloss._tables.spelling import fold
from hierloss._taxonomies.taxonomy import Taxonomy, read_taxonomy


class Gathered(NamedTuple):
    tree: Hierarchy
    splits: dict[str, Split]  # those that the user gave
    columns: Columns
    notes: list[str]
    taxonomy: Taxonomy | None  # if the tree is from a file
    texts: list[tuple[int, str]]  # what it and `data.descriptions` say about the nodes


def gather(data: FileData, kind: Kind) -> Gathered:
    inputs = data.text if isinstance(data, TextData) else getattr(data, "columns", None)
    columns = Columns(
        None if inputs is None else as_names(inputs),
        as_names(data.label),
        kind,
        data.taxonomy_options.sep,
        data.partial_labels,
        *(_other_columns(data, key) for key in ("categories", "numbers")),
    )
    if taken := {*map(fold, columns.label)} & {*map(fold, columns.others)}:
        raise ValueError(f"{min(taken)!r} holds the labels, so it cannot be one of the columns to learn from")
    if data.train is None and (data.taxonomy is None or kind != "text" or columns.others):
        raise ValueError("there is no training file; name one, as in data.train=train.csv")
    taxonomy, tree = None, data.taxonomy
    if not isinstance(tree, Hierarchy | None):
        tree = (taxonomy := read_taxonomy(tree, data.taxonomy_options)).tree
    options = TableOptions(data.encoding, data.quoting)
    found: dict[str, list[Rows]] = {}
    for split in ("train", "val", "test"):
        for source, labels_file in _sources(data, split):
            rows = read_rows(
                source, columns, labels_file=labels_file, name=f"the {split} table", options=options
            )
            columns = columns._replace(inputs=columns.inputs or rows.names)  # later files need the same ones
            found.setdefault(split, []).append(rows)
            _check_alike(rows, next(iter(found.values()))[0])

    notes = [note for rows in chain(*found.values()) for note in rows.notes]
    check = LabelCheck(_labels(found), tree, taxonomy.retired if taxonomy else {})
    if not data.skip_invalid:
        check.refuse("data.skip_invalid=true trains on the other rows.")
    found = {split: [_valid(rows, check, notes) for rows in files] for split, files in found.items()}
    if tree is None and data.nest_codes:
        tree = tree_from_codes(_labels(found), None if data.nest_codes is True else data.nest_codes)
    elif tree is None:
        tree = tree_from_labels(_labels(found))
    given = {
        split: joined([_as_split(rows, tree, kind, notes) for rows in files])
        for split, files in found.items()
    }
    said = taxonomy.texts if taxonomy and kind == "text" and getattr(data, "label_names", False) else {}
    texts = [(node, text) for node, each in said.items() for _, text in each]
    for source in as_list(getattr(data, "descriptions", None)):
        pairs, reading = read_descriptions(source, tree, columns, data.skip_invalid)
        texts += pairs
        notes.append(reading)
    return Gathered(tree, given, columns, notes, taxonomy, texts)


def _other_columns(data: FileData, key: str) -> list[str]:
    return as_names(names) if (names := getattr(data, key, None)) else []


def _labels(found: dict[str, list[Rows]]) -> list[Labels]:
    return [rows.labels for rows in chain(*found.values()) if rows.labels]


def _valid(rows: Rows, check: LabelCheck, notes: list[str]) -> Rows:
    """Rows with a bad label are left out, with a note."""
    assert rows.labels is not None
    if not (faulty := check.faulty(rows.labels)).any():
        return rows
    if faulty.all():
        tree = check.matcher.tree if check.matcher else None
        LabelCheck([rows.labels], tree, check.retired).refuse("That is all of them.")
    notes.append(
        f"{rows.labels.file}: rows left out for their label: {check.counts(rows.labels)}; first on line "
        f"{rows.labels.lines[faulty][0]}."
    )
    kept = np.flatnonzero(~faulty)
    inputs = [rows.inputs[row] for row in kept] if isinstance(rows.inputs, list) else rows.inputs[kept]
    return rows._replace(inputs=inputs, labels=rows.labels.take(kept), table=rows.table.take(kept))


def _sources(data: FileData, split: str) -> list[tuple[Any, Any]]:
    """Each of a split's sources, with its file of labels if it has one."""
    sources, labels = as_list(getattr(data, split)), as_list(getattr(data, f"{split}_labels", None))
    if sources and isinstance(sources[0], tuple) and all(isinstance(x, str | PathLike) for x in sources[0]):
        sources = list(sources[0])  # a tuple of files, not a pair
    if getattr(data, split) is not None and not sources:
        raise ValueError(f"data.{split} is an empty list; name at least one file")
    if labels and len(labels) != len(sources):
        raise ValueError(f"data.{split}_labels needs one file for each of the {len(sources)} in data.{split}")
    return list(zip(sources, labels or [None] * len(sources), strict=True))


def _check_alike(rows: Rows, first: Rows) -> None:
    def form(inputs: Any) -> str:
        if isinstance(inputs, np.ndarray):
            return f"{' × '.join(map(str, inputs.shape[1:])) or 1} features"
        return "sparse features" if sparse.issparse(inputs) else "one cell a row"

    if form(rows.inputs) != form(first.inputs):
        raise ValueError(
            f"{rows.table.file} has {form(rows.inputs)}, and {first.table.file} has {form(first.inputs)}"
        )


def _as_split(rows: Rows, tree: Hierarchy, kind: Kind, notes: list[str]) -> Split:
    """Rows without a text are left out, with a note."""
    assert rows.labels is not None
    keys = row_keys(rows.inputs, as_text=kind == "text")
    split = Split(rows.inputs, encode_labels(rows.labels, tree), keys)
    if kind != "text" or all(rows.inputs):
        return split
    has_text = np.array([bool(text) for text in rows.inputs])
    if not has_text.any():
        raise ValueError(f"{rows.table.file} has no rows with a text")
    lines = rows.table.lines[~has_text]
    notes.append(
        f"{rows.table.file}: rows left out for having no text: {len(lines):,}, first on line {lines[0]}."
    )
    return split.take(np.flatnonzero(has_text))
