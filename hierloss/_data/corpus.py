"""A tree and its rows, in the splits of a run."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, full_labels
from hierloss._data import format_1, remarks
from hierloss._data.columns import Columns, Kind
from hierloss._data.demo import demo_data
from hierloss._data.descriptions import described_rows
from hierloss._data.gather import Gathered, gather
from hierloss._data.records import Record
from hierloss._data.splits import (
    Split,
    deal_folds,
    halves,
    joined,
    row_bytes,
    split_for_folds,
    split_rows,
    were_trained_on,
)
from hierloss._settings import DataSettings, FileData

UNCHECKED = "the confidences are unchecked, and no precision is promised"
_GROUPS_PER_FOLD = 10  # at least; with fewer, validation rows are split off instead


@dataclass(frozen=True, eq=False)
class Corpus:
    """A tree and its rows: `train`, `test`, and the validation rows, `tuning` and `held_out`.

    `tuning` picks the epoch, the thresholds and the calibration. `held_out` fits nothing, so that a
    promise of precision can rest on it. With `folds`, the training rows take turns at the first job, and
    at the second too unless the user gave validation rows. A taxonomy alone leaves both empty.
    """

    tree: Hierarchy
    splits: dict[str, Split]
    source: Gathered  # the rows as the user gave them
    trained_on: Tensor  # the keys of the training rows, and of those of the model to start from
    rows: dict[str, int]  # how many of the user's rows train, validate and test
    by_position: Callable[[], "Corpus"]  # reads the same rows, split as format 1 did
    folds: Tensor | None = None  # each training row's fold, or -1 if it can only be trained on

    @property
    def columns(self) -> Columns:
        return self.source.columns

    @property
    def notes(self) -> list[str]:
        """What the user should know about the rows."""
        return self.source.notes

    @property
    def has_tuning_rows(self) -> bool:
        return len(self.splits["tuning"].keys) > 0

    @property
    def fold_count(self) -> int:
        return 0 if self.folds is None else int(self.folds.max()) + 1

    def was_given(self, split: str) -> bool:
        """Whether a split is a sample of the user's own, rather than cut from the training rows."""
        return {"tuning": "val", "held_out": "val"}.get(split, split) in self.source.splits.keys() - {"train"}

    def fold(self, *numbers: int) -> tuple[Tensor, Tensor]:
        """The numbers of the training rows for a model without these folds, and of the folds' own."""
        assert self.folds is not None
        _, _, keys, places = self.splits["train"]
        held = torch.isin(self.folds, torch.tensor(numbers))
        trained = ~torch.isin(keys, keys[held]) | (places[:, 0] < 0)
        return trained.nonzero()[:, 0], held.nonzero()[:, 0]

    def with_rows(self, **splits: Split) -> "Corpus":
        """The same but for these splits, and without folds."""
        return replace(self, splits=self.splits | splits, folds=None)

    def training_classes(self) -> tuple[Tensor, Tensor]:
        """A node for each training row, and the mask of the rows that are a class of that node."""
        target = self.splits["train"].target
        firsts = torch.tensor([*range(len(self.tree)), *(nodes[0] for nodes in self.source.choices)])
        return firsts[target], torch.isin(target, self.tree.labels)

    def describe(self) -> str:
        rows = ", ".join(f"{n:,} {split}" for split, n in self.rows.items() if n or split != "validation")
        reading = [self.source.taxonomy.description] if self.source.taxonomy else []
        return "\n".join([*reading, f"Rows: {rows}. {self.describe_labels()}", *self.notes])

    def describe_labels(self) -> str:
        labels = f"{len(self.tree.labels):,} labels" + " (internal nodes too)" * self.tree.internal_labels
        return f"Tree: {len(self.tree):,} nodes, {labels}, height {self.tree.height}."

    @cached_property
    def label_digest(self) -> bytes:
        """What the targets stand for, where they are not just nodes."""
        return repr(self.source.choices).encode() if self.source.choices else b""

    @cached_property
    def digests(self) -> dict[str, str]:
        """These change with the tree and with any row that training sees. Checkpoints hold them."""
        values, layout = hashlib.sha256(self.tree.fingerprint), hashlib.sha256()
        for inputs, target, *_ in (self.splits["train"], self.splits["tuning"]):
            values.update(target.numpy().tobytes())
            if sparse.issparse(inputs):
                values.update(inputs.data.tobytes())
                layout.update(np.concatenate([inputs.indptr, inputs.indices], dtype="<i8").tobytes())
            else:
                values.update(b"\0".join(row_bytes(inputs)) if isinstance(inputs, list) else inputs.tobytes())
            if self.columns.others:
                others = [(row.categories, row.numbers) for row in inputs if isinstance(row, Record)]
                values.update(repr(others).encode())
        values.update(self.label_digest)
        return {"digest": values.hexdigest(), "sparse_layout": layout.hexdigest()}


def read_corpus(
    data: DataSettings,
    kind: Kind,
    *,
    earlier: Tensor | None = None,
    by_position: bool = False,
    folds: int = 0,
) -> Corpus:
    """Read, check and split the rows. `kind` is what the encoder takes; the rest is as for `split_corpus`."""
    return split_corpus(read_source(data, kind), data, earlier=earlier, by_position=by_position, folds=folds)


def read_source(data: DataSettings, kind: Kind) -> Gathered:
    return gather(data if isinstance(data, FileData) else demo_data(data), kind)


def split_corpus(
    source: Gathered,
    data: DataSettings,
    *,
    earlier: Tensor | None = None,
    by_position: bool = False,
    folds: int = 0,
) -> Corpus:
    """Split the rows, and add what the taxonomy says to those for training.

    Args:
        source: The user's rows.
        data: How to split them.
        earlier: The `trained_on` of the model to start from.
        by_position: Whether to split as format 1 did, in order to resume one of its runs.
        folds: How many to deal the training rows into, in place of splitting validation rows off.
    """
    earlier = torch.zeros(0, dtype=torch.long) if earlier is None else earlier
    again = partial(split_corpus, source, data, earlier=earlier, by_position=True)
    source = source._replace(notes=list(source.notes), texts=[] if by_position else source.texts)
    tree, (given, extra), is_text = source.tree, _scorable(source), source.columns.kind == "text"
    may_be_titles = is_text and not (by_position or len(earlier) or any(len(x.keys) for x in extra.values()))
    if "train" not in given or (may_be_titles and _are_titles(given["train"])):
        return _of_taxonomy_alone(source, given, data, earlier, again)
    if len(labels := given["train"].target.unique()) == 1:
        raise ValueError(
            f"every training row has the label {tree.decode(labels)[0]!r}; a model needs two or more"
        )
    folds = folds if len(given["train"].keys.unique()) >= _GROUPS_PER_FOLD * (folds + 1) else 0
    split = format_1.split_by_position if by_position else split_for_folds if folds else split_rows
    splits, moved = split(given, data, were_trained_on(given["train"].inputs, given["train"].keys, earlier))
    dealt = deal_folds(splits["train"].keys, folds, data.split_seed) if folds else None
    for name, rows in extra.items():  # they only train, and never where they repeat a row that is set aside
        aside = torch.cat([splits[name].keys for name in ("tuning", "held_out", "test")])
        free = ~torch.isin(rows.keys, aside)
        splits["train"] = joined([splits["train"], rows.where(free)])
        if repeats := int((~free).sum()):
            source.notes.append(f"{name} left out for repeating a validation or test row: {repeats:,}.")
    trained_on, counts = torch.cat([splits["train"].keys, earlier]).unique(), counts_of(splits)

    used = torch.cat([*(x.target for x in splits.values()), *map(torch.tensor, source.choices)])
    used = used[used < len(tree)]
    inner = int((~torch.isin(used, full_labels(tree))).sum())
    source.notes.extend(remarks.on_inner_labels(inner, source.columns.partial_labels))
    tree = tree.with_internal_labels(inner > 0 and not source.columns.partial_labels)
    on_labels = remarks.on_labels(tree, splits, used)
    if is_text:
        in_use = splits["train"].target[torch.isin(splits["train"].target, tree.labels)]
        splits["train"] = joined(
            [splits["train"], _described(source, data, torch.cat([full_labels(tree), in_use]))]
        )
    learnt = torch.cat([trained_on, splits["train"].keys]) if source.texts else trained_on
    source.notes.extend([*moved, *remarks.on_repeats(given, splits, learnt), *on_labels])
    if "val" not in given:  # repeats are not independent evidence, and here they all land in one half
        splits["held_out"] = splits["held_out"].distinct()
    if dealt is not None:
        dealt = torch.nn.functional.pad(dealt, (0, len(splits["train"].keys) - len(dealt)), value=-1)
    return Corpus(tree, splits, source, trained_on, counts, again, dealt)


def counts_of(splits: dict[str, Split]) -> dict[str, int]:
    size = {name: len(split.target) for name, split in splits.items()}
    return {"train": size["train"], "validation": size["tuning"] + size["held_out"], "test": size["test"]}


def _scorable(source: Gathered) -> tuple[dict[str, Split], dict[str, Split]]:
    """The given rows on which an answer can be scored, by split; and the other training rows, by kind."""
    tree, given, extra = source.tree, dict(source.splits), dict[str, Split]()
    if "picked" in given:
        extra["Reviewed rows"] = given.pop("picked")
    if source.choices:
        given, extra["Rows of split codes"] = _set_apart(
            given, lambda target: target < len(tree), "codes that were split", source.notes
        )
        source.notes.append(
            "Rows whose code was split are trained on as one of its parts, and are never scored. With "
            "--precision, a part that no validation row has is flagged until `hierloss calibrate` has run."
        )
    if source.columns.partial_labels:
        labelled = given.get("train")
        given, rest = _set_apart(
            given, lambda x: torch.isin(x, full_labels(tree)), "partial labels", source.notes
        )
        if labelled is not None and rest is not None:
            extra["Partial rows"] = rest
            source.notes.extend(remarks.on_partial_branches(tree, labelled.target, given["train"].target))
    if extra and not len(given["train"].keys):
        raise ValueError(
            f"data.train has only {' and '.join(extra).lower()}, on which no answer can be scored; "
            "add other rows"
        )
    return given, extra


def _set_apart(
    given: dict[str, Split], keeps: Callable[[Tensor], Tensor], others: str, notes: list[str]
) -> tuple[dict[str, Split], Any]:
    """The rows whose target it `keeps`, and the other training rows if there are any at all."""
    kept = {name: keeps(rows.target) for name, rows in given.items()}
    for name in sorted(given.keys() - {"train"}):
        if not kept[name].any():
            raise ValueError(f"data.{name} has only {others}, which no answer can be scored on")
        if left_out := int((~kept[name]).sum()):
            notes.append(f"Rows left out of data.{name} because they have {others}: {left_out:,}.")
    rest = given["train"].where(~kept["train"]) if "train" in given else None
    return {name: rows.where(kept[name]) for name, rows in given.items()}, rest


def _described(source: Gathered, data: DataSettings, labels: Tensor) -> Split:
    """The names and descriptions of these labels as training rows, with a note if there are descriptions."""
    rows = described_rows(
        source.tree, labels.unique().tolist(), source.texts, getattr(data, "label_names", False)
    )
    if source.texts:
        source.notes.append(f"Training rows from the labels' names and descriptions: {len(rows.keys):,}.")
    return rows


def _are_titles(rows: Split) -> bool:
    return len(rows.target.unique()) == len(rows.target) >= 20


def _of_taxonomy_alone(
    source: Gathered,
    given: dict[str, Split],
    data: DataSettings,
    earlier: Tensor,
    again: Callable[[], Corpus],
) -> Corpus:
    """Without coded rows to train on, what the taxonomy says is all that there is."""
    tree, notes = source.tree, source.notes
    train = _described(source, data, full_labels(tree))
    if "train" in given:
        notes.append("Each label has just one row, so the rows are taken for titles, and none is split off.")
        of_leaves = torch.isin(given["train"].target, full_labels(tree))
        if inner := int((~of_leaves).sum()):
            notes.append(f"Titles of inner nodes, which are not trained on: {inner:,}.")
        train = joined([given["train"].where(of_leaves), train])
    if len(train.target.unique()) < 2:
        raise ValueError(
            "there is no training file, and no titles of labels to learn from; "
            "add data.train=FILE or data.descriptions=FILE"
        )
    none = train.take(np.arange(0))
    tuning, held_out = halves(given.get("val", none), data.split_seed)
    splits = {"train": train, "tuning": tuning, "held_out": held_out, "test": given.get("test", none)}
    if (counts := counts_of(splits) | {"train": 0})["validation"] == 1:
        raise ValueError("too few rows: 1 to validate on, and that needs 2")
    used = torch.cat([split.target for split in splits.values()])
    notes.append(f"With no coded rows to train on, it learns from {len(train.keys):,} texts of the taxonomy.")
    notes += remarks.on_overlap(given, splits, train.keys)
    if not counts["validation"]:
        notes.append(f"Without data.val it always answers with a full code; {UNCHECKED}.")
    tree = tree.with_internal_labels(not torch.isin(used, full_labels(tree)).all())
    return Corpus(tree, splits, source, earlier, counts, again)
