"""Labelled files into a tree and the splits of a run."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hierloss._classifier.model import Columns
from hierloss._core.hierarchy import Hierarchy
from hierloss.io import read_hierarchy
from hierloss.io._features import read_features
from hierloss.io._labels import Labels, encode_labels, read_labels, tree_from_labels
from hierloss.io._tables import read_table

File = str | PathLike[str]
_WORD = re.compile(r"[^\W\d_][^\W_]*(?:[-'][^\W\d_]+)*,?")


class Split(NamedTuple):
    """Texts, or rows of a dense or sparse matrix, and their node ids."""

    inputs: Any
    target: Tensor

    def take(self, index: Tensor) -> "Split":
        rows = index.numpy()
        inputs = [self.inputs[row] for row in rows] if isinstance(self.inputs, list) else self.inputs[rows]
        return Split(inputs, self.target[index])


class Splitting(NamedTuple):
    """The shares of the training file that stand in for missing files, and the seed that picks them."""

    val_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0


@dataclass(frozen=True)
class Corpus:
    """A tree and its rows: `train`, `test`, and the validation rows in halves, `tuning` and `held_out`.

    `tuning` picks the epoch, the thresholds and the calibration. `held_out` fits nothing, so that a
    promise of precision can rest on it.
    """

    tree: Hierarchy
    splits: dict[str, Split]
    columns: Columns
    notes: list[str] = field(default_factory=list)
    name_rows: int = 0  # how many of the training rows are the labels' own names

    @property
    def rows(self) -> dict[str, int]:
        size = {name: len(split.target) for name, split in self.splits.items()}
        validation = size["tuning"] + size["held_out"]
        return {"train": size["train"] - self.name_rows, "validation": validation, "test": size["test"]}

    def digest(self) -> str:
        """Changes with the tree and with any row that training sees."""
        digest = hashlib.sha256(self.tree._fingerprint)
        for inputs, target in (self.splits["train"], self.splits["tuning"]):
            digest.update(target.numpy().tobytes())
            if isinstance(inputs, list):
                digest.update("\0".join(inputs).encode(errors="replace"))
            else:
                digest.update((inputs.data if sparse.issparse(inputs) else inputs).tobytes())
        return digest.hexdigest()

    def with_label_names(self) -> "Corpus":
        """The name of each leaf, and of each internal label in use, as one more training row of its own."""
        texts, target = self.splits["train"]
        nodes = torch.cat([self.tree._with_internal_labels(False).labels, target]).unique().tolist()
        codes, names = self.tree.codes, self.tree._lookup.names
        words = {
            node: " ".join(_WORD.findall(names[node]))
            for node in nodes
            if not codes or names[node] != codes[node]
        }
        words = {node: text for node, text in words.items() if re.search(r"[^\W\d]{2}", text)}
        train = Split(
            [*texts, *words.values()], torch.cat([target, torch.tensor(list(words), dtype=torch.long)])
        )
        return replace(self, splits=self.splits | {"train": train}, name_rows=len(words))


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
        if width != expected and not sparse.issparse(rows.values):
            raise ValueError(f"{file} has {width} features, and {files['train']} has {expected}")
    tree, targets = _encode(found, taxonomy, taxonomy_options)
    splits = {name: Split(values[name], targets[name]) for name in values}
    return assemble(tree, splits, Columns(names, labels), splitting, [])


def assemble(
    tree: Hierarchy, given: dict[str, Split], columns: Columns, splitting: Splitting, notes: list[str]
) -> Corpus:
    """Split off what is missing from the training rows, and halve the validation rows."""
    val_fraction, test_fraction, seed = splitting
    if not (val_fraction > 0 and test_fraction >= 0 and val_fraction + test_fraction < 1):
        raise ValueError(
            f"val_fraction must be above 0 and leave rows to train on; "
            f"got {val_fraction}, with {test_fraction} for tests"
        )
    splits, generator = dict(given), torch.Generator().manual_seed(seed)
    rows = len(given["train"].target)
    rest = torch.randperm(rows, generator=generator)
    for name, size in (
        ("val", max(2, round(val_fraction * rows))),
        ("test", int(np.ceil(test_fraction * rows))),
    ):
        if name not in given:
            splits[name], rest = given["train"].take(rest[:size].sort().values), rest[size:]
    splits["train"], val = given["train"].take(rest.sort().values), splits.pop("val")
    if len(rest) < 2 or len(val.target) < 2:
        raise ValueError(
            f"too few rows: {len(rest)} to train on and {len(val.target)} to validate on; each needs 2"
        )
    splits["tuning"], splits["held_out"] = map(
        val.take, torch.randperm(len(val.target), generator=generator).chunk(2)
    )

    used = torch.cat([split.target for split in splits.values()])
    leaves = tree._with_internal_labels(False).labels
    tree = tree._with_internal_labels(not torch.isin(used, leaves).all())
    unseen = torch.cat([leaves, used]).unique()
    if len(unseen := unseen[~torch.isin(unseen, splits["train"].target)]):
        elsewhere = int(torch.isin(unseen, used).sum())
        notes.append(
            f"Labels without training rows: {len(unseen):,}, of which {elsewhere:,} are in other splits."
        )
    return Corpus(tree, splits, columns, notes)


def _encode(
    labels: dict[str, Labels], taxonomy: File | Hierarchy | None, options: Mapping[str, Any] | None
) -> tuple[Hierarchy, dict[str, Tensor]]:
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
