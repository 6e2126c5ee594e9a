"""A tree and its rows, in the splits of a run."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss._data import format_1
from hierloss._data.demo import demo_data
from hierloss._data.descriptions import described_rows
from hierloss._data.gather import Gathered, gather
from hierloss._data.records import Record
from hierloss._data.rows import Columns, Kind
from hierloss._data.splits import Split, halves, joined, row_bytes, split_rows, were_trained_on
from hierloss._settings import DataSettings, FileData
from hierloss._taxonomies.taxonomy import Taxonomy

UNCHECKED = "the confidences are unchecked, and no precision is promised"
_FEW_TUNING_ROWS = 100
_READINGS = {False: '"exactly this node"', True: '"somewhere below"'}


@dataclass(frozen=True, eq=False)
class Corpus:
    """A tree and its rows: `train`, `test`, and the validation rows in halves, `tuning` and `held_out`.

    `tuning` picks the epoch, the thresholds and the calibration. `held_out` fits nothing, so that a
    promise of precision can rest on it. A taxonomy alone leaves both empty.
    """

    tree: Hierarchy
    splits: dict[str, Split]
    columns: Columns
    trained_on: Tensor  # the keys of the training rows, and of those of the model to start from
    rows: dict[str, int]  # how many of the user's rows train, validate and test
    notes: list[str]  # what the user should know about them
    by_position: Callable[[], "Corpus"]  # reads the same rows, split as format 1 did
    taxonomy: Taxonomy | None = None  # if the tree is from a file

    def describe(self) -> str:
        tree, rows = self.tree, ", ".join(f"{count:,} {split}" for split, count in self.rows.items())
        labels = f"{len(tree.labels):,} labels" + (" (internal nodes too)" if tree.internal_labels else "")
        size = f"Rows: {rows}. Tree: {len(tree):,} nodes, {labels}, height {tree.height}."
        return "\n".join([*([self.taxonomy.description] if self.taxonomy else []), size, *self.notes])

    @cached_property
    def digests(self) -> dict[str, str]:
        """These change with the tree and with any row that training sees. Checkpoints hold them."""
        values, layout = hashlib.sha256(self.tree.fingerprint), hashlib.sha256()
        for inputs, target, _ in (self.splits["train"], self.splits["tuning"]):
            values.update(target.numpy().tobytes())
            if sparse.issparse(inputs):
                values.update(inputs.data.tobytes())
                layout.update(np.concatenate([inputs.indptr, inputs.indices], dtype="<i8").tobytes())
            else:
                values.update(b"\0".join(row_bytes(inputs)) if isinstance(inputs, list) else inputs.tobytes())
            if self.columns.others:
                values.update(repr([vars(row) for row in inputs if isinstance(row, Record)]).encode())
        return {"digest": values.hexdigest(), "sparse_layout": layout.hexdigest()}


def read_corpus(
    data: DataSettings, kind: Kind, *, earlier: Tensor | None = None, by_position: bool = False
) -> Corpus:
    """Read, check and split the rows.

    Args:
        data: The files, their columns and how to split them.
        kind: What the encoder takes.
        earlier: The `trained_on` of the model to start from.
        by_position: Whether to split as format 1 did, in order to resume one of its runs.
    """
    found = gather(data if isinstance(data, FileData) else demo_data(data), kind)
    tree, given, columns, notes, taxonomy, _ = found
    earlier = torch.zeros(0, dtype=torch.long) if earlier is None else earlier
    may_be_titles = kind == "text" and not by_position and not len(earlier)
    if "train" not in given or (may_be_titles and _are_titles(given["train"])):
        return _of_taxonomy_alone(found, data, earlier)
    partial_rows = None
    if columns.partial_labels:
        given, partial_rows = _without_partial_rows(given, tree, notes)
    if len(labels := given["train"].target.unique()) == 1:
        raise ValueError(
            f"every training row has the label {tree.decode(labels)[0]!r}; a model needs two or more"
        )
    split = format_1.split_by_position if by_position else split_rows
    splits, moved = split(given, data, were_trained_on(given["train"], earlier))
    if partial_rows is not None:  # they only train, and never where they repeat a row that is set aside
        aside = torch.cat([splits[name].keys for name in ("tuning", "held_out", "test")])
        free = (~torch.isin(partial_rows.keys, aside)).nonzero()[:, 0]
        splits["train"] = joined([splits["train"], partial_rows.take(free)])
        if repeats := len(partial_rows.keys) - len(free):
            notes.append(f"Partial rows left out for repeating a validation or test row: {repeats:,}.")
    trained_on = torch.cat([splits["train"].keys, earlier]).unique()

    size = {name: len(split.target) for name, split in splits.items()}
    rows = {"train": size["train"], "validation": size["tuning"] + size["held_out"], "test": size["test"]}
    used = torch.cat([split.target for split in splits.values()])
    if inner := int((~torch.isin(used, tree.leaves)).sum()):
        taken, other = _READINGS[columns.partial_labels], _READINGS[not columns.partial_labels]
        notes.append(
            f"Rows labelled with an inner node: {inner:,}, read as {taken}. "
            f"For {other}, set data.partial_labels={str(not columns.partial_labels).lower()}."
        )
    tree = tree.with_internal_labels(inner > 0 and not columns.partial_labels)
    on_labels = _notes_on_labels(tree, splits, used)
    if kind == "text":
        in_use = splits["train"].target[torch.isin(splits["train"].target, tree.labels)]
        found = found._replace(texts=[]) if by_position else found  # format 1 took the names alone
        splits["train"] = joined([splits["train"], _described(found, data, torch.cat([tree.leaves, in_use]))])
    learnt = torch.cat([trained_on, splits["train"].keys]) if found.texts else trained_on
    notes += [*moved, *_notes_on_repeats(given, splits, learnt), *on_labels]
    if "val" not in given:  # repeats are not independent evidence, and here they all land in one half
        splits["held_out"] = splits["held_out"].distinct()
    again = partial(read_corpus, data, kind, earlier=earlier, by_position=True)
    return Corpus(tree, splits, columns, trained_on, rows, notes, again, taxonomy)


def _without_partial_rows(
    given: dict[str, Split], tree: Hierarchy, notes: list[str]
) -> tuple[dict[str, Split], Split]:
    """The rows whose labels are leaves, and the other training rows, on which no answer can be scored."""
    is_full = {name: torch.isin(rows.target, tree.leaves) for name, rows in given.items()}
    for name in sorted(given.keys() - {"train"}):
        if not is_full[name].any():
            raise ValueError(f"data.{name} has only partial labels, which no answer can be scored on")
        if left_out := int((~is_full[name]).sum()):
            notes.append(f"Rows left out of data.{name} because their labels are partial: {left_out:,}.")
    target = given["train"].target
    reached = torch.isin(target, tree.ancestors[target[is_full["train"]]])
    if len(unchecked := target[~reached].unique()):
        notes.append(
            f"Branches that have only partial labels: {len(unchecked):,}, such as "
            f"{tree.decode(unchecked[:1])[0]!r}. Answers within them are guesses, which no figure covers."
        )
    full = {name: rows.take(is_full[name].nonzero()[:, 0]) for name, rows in given.items()}
    return full, given["train"].take((~is_full["train"]).nonzero()[:, 0])


def _notes_on_repeats(given: dict[str, Split], splits: dict[str, Split], trained_on: Tensor) -> list[str]:
    notes, keys = [], given["train"].keys
    if "val" not in given and (repeats := len(keys) - len(keys.unique())):
        notes.append(f"Rows that repeat an earlier row, and share its split: {repeats:,}.")
        if repeats > 0.9 * len(keys):
            notes.append(
                f"There are only {len(keys) - repeats:,} distinct inputs, and those split off are never "
                "trained on. If new rows will repeat them too, give data.val and data.test_fraction=0."
            )
    return notes + _notes_on_overlap(given, splits, trained_on)


def _notes_on_overlap(given: dict[str, Split], splits: dict[str, Split], trained_on: Tensor) -> list[str]:
    val, test = torch.cat([splits["tuning"].keys, splits["held_out"].keys]), splits["test"].keys
    found = [
        f"{count:,} of {len(rows):,} {name} rows repeat {other} row"
        for name, rows, other, count in (
            ("validation", val, "a training", int(torch.isin(val, trained_on).sum())),
            ("validation", val, "another validation", len(val) - len(val.unique()) if "val" in given else 0),
            ("test", test, "a training", int(torch.isin(test, trained_on).sum())),
            ("test", test, "a validation", int(torch.isin(test, val).sum())),
        )
        if count
    ]
    warning = "Unless new rows do so as often, the figures and --precision will be too hopeful."
    return [f"{'; '.join(found)}. {warning}"] if found else []


def _notes_on_labels(tree: Hierarchy, splits: dict[str, Split], used: Tensor) -> list[str]:
    notes, labels = [], torch.cat([tree.leaves, used]).unique()
    if (tuning := len(splits["tuning"].target)) < _FEW_TUNING_ROWS:
        notes.append(
            f"Only {tuning} validation rows tune and calibrate, so confidences will be rough. "
            "A larger data.val_fraction helps."
        )
    if len(unseen := labels[~torch.isin(labels, splits["train"].target)]):
        elsewhere = int(torch.isin(unseen, used).sum())
        notes.append(
            f"Labels without training rows: {len(unseen):,}, of which {elsewhere:,} are in other splits."
        )
    if tree.height == 1:
        notes.append(
            "The tree is flat. If the labels are codes, add data.taxonomy=FILE, or data.nest_codes=true to "
            "nest them by their digits; if they are paths such as A/B, add data.taxonomy_options.sep=/."
        )
    return notes


def _described(found: Gathered, data: DataSettings, labels: Tensor) -> Split:
    """The names and descriptions of these labels as training rows, with a note if there are descriptions."""
    rows = described_rows(
        found.tree, labels.unique().tolist(), found.texts, getattr(data, "label_names", False)
    )
    if found.texts:
        found.notes.append(f"Training rows from the labels' names and descriptions: {len(rows.keys):,}.")
    return rows


def _are_titles(rows: Split) -> bool:
    return len(rows.target.unique()) == len(rows.target) >= 20


def _of_taxonomy_alone(found: Gathered, data: DataSettings, earlier: Tensor) -> Corpus:
    """Without coded rows to train on, what the taxonomy says is all that there is."""
    tree, given, columns, notes, taxonomy, _ = found
    train = _described(found, data, tree.leaves)
    if "train" in given:
        notes.append("Each label has just one row, so the rows are taken for titles, and none is split off.")
        of_leaves = torch.isin(given["train"].target, tree.leaves)
        if inner := int((~of_leaves).sum()):
            notes.append(f"Titles of inner nodes, which are not trained on: {inner:,}.")
        train = joined([given["train"].take(of_leaves.nonzero()[:, 0]), train])
    if len(train.target.unique()) < 2:
        raise ValueError(
            "there is no training file, and no titles of labels to learn from; "
            "add data.train=FILE or data.descriptions=FILE"
        )
    if columns.partial_labels:
        given, _ = _without_partial_rows(given | {"train": train}, tree, notes)
    none = train.take(np.arange(0))
    tuning, held_out = halves(given.get("val", none), data.split_seed)
    splits = {"train": train, "tuning": tuning, "held_out": held_out, "test": given.get("test", none)}
    if len(tuning.keys) + len(held_out.keys) == 1:
        raise ValueError("too few rows: 1 to validate on, and that needs 2")
    used = torch.cat([split.target for split in splits.values()])
    tree = tree.with_internal_labels(not torch.isin(used, tree.leaves).all())
    rows = {"train": 0, "validation": len(tuning.keys) + len(held_out.keys), "test": len(splits["test"].keys)}
    notes.append(f"With no coded rows to train on, it learns from {len(train.keys):,} texts of the taxonomy.")
    notes += _notes_on_overlap(given, splits, train.keys)
    if not rows["validation"]:
        notes.append(f"Without data.val it always answers with a full code; {UNCHECKED}.")
    again = partial(read_corpus, data, "text", earlier=earlier)
    return Corpus(tree, splits, columns, earlier, rows, notes, again, taxonomy)
