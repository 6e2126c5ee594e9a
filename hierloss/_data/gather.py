"""The user's files and taxonomy into one tree and one set of rows for each split that was given."""

from dataclasses import asdict
from itertools import chain
from os import PathLike
from typing import Any

import numpy as np
from scipy import sparse

from hierloss._core.hierarchy import Hierarchy
from hierloss._data.labels import encode_labels, tree_from_labels
from hierloss._data.rows import Columns, Kind, Rows, as_names, read_rows
from hierloss._data.splits import Split, joined, row_keys
from hierloss._settings import FileData, TextData, as_list
from hierloss.io import read_hierarchy


def gather(data: FileData, kind: Kind) -> tuple[Hierarchy, dict[str, Split], Columns, list[str]]:
    """The tree, the splits that the user gave, the columns that they have, and notes."""
    inputs = data.text if isinstance(data, TextData) else getattr(data, "columns", None)
    columns = Columns(
        None if inputs is None else as_names(inputs),
        as_names(data.label),
        kind,
        data.taxonomy_options.sep,
        data.partial_labels,
    )
    if data.train is None:
        raise ValueError("there is no training file; name one, as in data.train=train.csv")
    found: dict[str, list[Rows]] = {}
    for split in ("train", "val", "test"):
        for source, labels_file in _sources(data, split):
            rows = read_rows(
                source, columns, labelled=True, labels_file=labels_file, name=f"the {split} table"
            )
            columns = columns._replace(inputs=columns.inputs or rows.names)  # later files need the same ones
            found.setdefault(split, []).append(rows)
            _check_alike(rows, found["train"][0])

    if data.taxonomy is None:
        tree = tree_from_labels([rows.labels for rows in chain(*found.values()) if rows.labels])
    elif not isinstance(tree := data.taxonomy, Hierarchy):
        tree = read_hierarchy(data.taxonomy, **asdict(data.taxonomy_options))
    notes: list[str] = []
    given = {
        split: joined([_as_split(rows, tree, kind, notes) for rows in files])
        for split, files in found.items()
    }
    return tree, given, columns, notes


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
