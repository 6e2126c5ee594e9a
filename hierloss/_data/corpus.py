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
from hierloss._data.gather import gather
from hierloss._data.labels import name_as_text
from hierloss._data.rows import Columns, Kind
from hierloss._data.splits import Split, joined, row_bytes, row_keys, split_rows, were_trained_on
from hierloss._settings import DataSettings, FileData
from hierloss._taxonomies.taxonomy import Taxonomy

_FEW_TUNING_ROWS = 100
_READINGS = {False: '"exactly this node"', True: '"somewhere below"'}


@dataclass(frozen=True, eq=False)
class Corpus:
    """A tree and its rows: `train`, `test`, and the validation rows in halves, `tuning` and `held_out`.

    `tuning` picks the epoch, the thresholds and the calibration. `held_out` fits nothing, so that a
    promise of precision can rest on it.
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
    tree, given, columns, notes, taxonomy = gather(data if isinstance(data, FileData) else demo_data(), kind)
    partial_rows = None
    if columns.partial_labels:
        given, partial_rows = _without_partial_rows(given, tree, notes)
    if len(labels := given["train"].target.unique()) == 1:
        raise ValueError(
            f"every training row has the label {tree.decode(labels)[0]!r}; a model needs two or more"
        )
    earlier = torch.zeros(0, dtype=torch.long) if earlier is None else earlier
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
    notes += [*moved, *_notes_on_repeats(given, splits, trained_on), *_notes_on_labels(tree, splits, used)]
    if "val" not in given:  # repeats are not independent evidence, and here they all land in one half
        splits["held_out"] = splits["held_out"].distinct()
    if kind == "text" and getattr(data, "label_names", False):
        splits["train"] = _with_label_names(splits["train"], tree)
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
    return [*notes, f"{'; '.join(found)}. {warning}"] if found else notes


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


def _with_label_names(train: Split, tree: Hierarchy) -> Split:
    """The name of each leaf, and of each internal label in use, as one more training row."""
    nodes = torch.cat([tree.leaves, train.target[torch.isin(train.target, tree.labels)]]).unique().tolist()
    words = {node: text for node in nodes if node and (text := name_as_text(tree, node))}
    texts = list(words.values())
    return joined(
        [train, Split(texts, torch.tensor(list(words), dtype=torch.long), row_keys(texts, as_text=True))]
    )
