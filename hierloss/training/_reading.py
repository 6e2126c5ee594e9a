"""Labelled files into a corpus."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import torch
from scipy import sparse
from torch import Tensor

from hierloss._classifier.model import Columns
from hierloss._core.hierarchy import Hierarchy
from hierloss.io import read_hierarchy
from hierloss.io._features import read_features
from hierloss.io._labels import Labels, encode_labels, read_labels, tree_from_labels
from hierloss.io._tables import read_table
from hierloss.training._corpus import Corpus, Split, Splitting, assemble

File = str | PathLike[str]


def read_text_corpus(
    files: Mapping[str, File | None],
    *,
    text: str | Sequence[str],
    label: str | Sequence[str],
    taxonomy: File | Hierarchy | None,
    taxonomy_options: Mapping[str, Any] | None,
    splitting: Splitting,
) -> Corpus:
    """Read the tables `train`, and perhaps `val` and `test`. Rows without a text are left out, and noted."""
    texts, labels = _as_list(text), _as_list(label)
    tables = {name: read_table(file, expect=[*texts, *labels]) for name, file in _given(files).items()}
    inputs = {name: table.texts(texts) for name, table in tables.items()}
    tree, targets = _encode(
        {name: read_labels(t, labels) for name, t in tables.items()}, taxonomy, taxonomy_options
    )
    splits, notes = {}, []
    for name, table in tables.items():
        has_text = torch.tensor([bool(row) for row in inputs[name]], dtype=torch.bool)
        splits[name] = Split(inputs[name], targets[name]).take(has_text.nonzero()[:, 0])
        if len(lines := table.lines[~has_text.numpy()]):
            notes.append(
                f"{table.file}: rows left out for having no text: {len(lines):,}, first on line {lines[0]}."
            )
        if not has_text.any():
            raise ValueError(f"{table.file} has no rows with a text")
    return assemble(tree, splits, Columns(texts, labels), splitting, notes)


def read_feature_corpus(
    files: Mapping[str, File | None],
    label_files: Mapping[str, File | None],
    *,
    columns: str | Sequence[str] | None,
    label: str | Sequence[str],
    taxonomy: File | Hierarchy | None,
    taxonomy_options: Mapping[str, Any] | None,
    splitting: Splitting,
) -> Corpus:
    """The same for numeric tables, arrays and svmlight files."""
    names, labels = None if columns is None else _as_list(columns), _as_list(label)
    values: dict[str, Any] = {}
    found = {}
    for name, file in _given(files).items():
        rows = read_features(file, label=labels, columns=names, labels_file=label_files[name])
        assert rows.labels is not None
        names, values[name], found[name] = names or rows.columns, rows.values, rows.labels
        if not len(rows.labels):
            raise ValueError(f"{file} has no rows")
        width, expected = rows.values.shape[1], values["train"].shape[1]
        if width != expected and not (sparse.issparse(rows.values) and sparse.issparse(values["train"])):
            raise ValueError(f"{file} has {width} features, and {files['train']} has {expected}")
    tree, targets = _encode(found, taxonomy, taxonomy_options)
    splits = {name: Split(values[name], targets[name]) for name in values}
    return assemble(tree, splits, Columns(names, labels), splitting, [])


def _encode(
    labels: dict[str, Labels], taxonomy: File | Hierarchy | None, options: Mapping[str, Any] | None
) -> tuple[Hierarchy, dict[str, Tensor]]:
    if sep := (options or {}).get("sep"):
        labels = {name: rows.split_at(sep) for name, rows in labels.items()}
    if taxonomy is None:
        tree = tree_from_labels(list(labels.values()))
    else:
        tree = taxonomy if isinstance(taxonomy, Hierarchy) else read_hierarchy(taxonomy, **options or {})
    return tree, {name: encode_labels(rows, tree) for name, rows in labels.items()}


def _given(files: Mapping[str, File | None]) -> dict[str, File]:
    if files["train"] is None:
        raise ValueError("there is no training file; name one, as in data.train=train.csv")
    return {name: file for name, file in files.items() if file is not None}


def _as_list(columns: str | Sequence[str]) -> list[str]:
    if not columns:
        raise ValueError("name at least one column")
    return [columns] if isinstance(columns, str) else list(columns)
