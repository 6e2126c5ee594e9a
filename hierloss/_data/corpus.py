"""A tree or a graph and its rows, in the splits of a run, with what the user should know about them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, full_labels
from hierloss._data.columns import Columns, Kind
from hierloss._data.demo import demo_data
from hierloss._data.descriptions import described_rows
from hierloss._data.gather import Gathered, gather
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
from hierloss._taxonomies.words import is_code

UNCHECKED = "the confidences are unchecked, and no precision is promised"
_GROUPS_PER_FOLD = 10  # at least; with fewer, validation rows are split off instead
_FEW_TUNING_ROWS = 100
_READINGS = {False: '"exactly this node"', True: '"somewhere below"'}


@dataclass(frozen=True, eq=False)
class Corpus:
    """A tree and its rows: `train`, `test`, and the validation rows, `tuning` and `held_out`.

    `tuning` picks the epoch, the thresholds and the calibration. `held_out` fits nothing, and only
    backs the promise of precision. With `folds`, the training rows take turns at the first job, and
    at the second too unless the user gave validation rows. A taxonomy alone leaves both empty.
    """

    tree: Any  # a `Hierarchy`, or for sets a `LabelGraph`
    splits: dict[str, Split]
    source: Gathered  # the rows as the user gave them
    trained_on: Tensor  # the keys of the training rows, and of those of the model to start from
    rows: dict[str, int]  # how many of the user's rows train, validate and test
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

    def fold(self, number: int) -> tuple[Tensor, Tensor]:
        """The numbers of the training rows for a model without this fold, and of the fold's own."""
        assert self.folds is not None
        _, _, keys, places = self.splits["train"]
        held = self.folds == number
        trained = ~torch.isin(keys, keys[held]) | (places[:, 0] < 0)
        return trained.nonzero()[:, 0], held.nonzero()[:, 0]

    def with_rows(self, **splits: Split) -> "Corpus":
        """The same but for these splits, and without folds."""
        return replace(self, splits=self.splits | splits, folds=None)

    def truth(self, target: Tensor) -> Tensor:
        """A split's targets as a method takes them: node ids, or each set's labels."""
        return self.source.reader.truth(target)

    def training_classes(self) -> tuple[Tensor, Tensor]:
        """A node for each training row, and the mask of the rows that are a class of that node.

        A set's deepest node stands for it.
        """
        target = self.splits["train"].target
        if self.columns.sets:
            levels = self.tree.levels.tolist()
            deepest = [max(nodes, key=lambda node: (levels[node], node), default=0) for nodes in self._sets]
            return torch.tensor(deepest)[target], target >= 0
        firsts = torch.tensor([*range(len(self.tree)), *(nodes[0] for nodes in self.source.choices)])
        return firsts[target], torch.isin(target, self.tree.labels)

    def training_labels(self) -> sparse.csr_array:
        """`[rows, labels]`: 1 for each label of a training row, by the column of its logit."""
        numbers, of_rows = self.splits["train"].target.unique(return_inverse=True)
        if self.columns.sets:
            nodes, labels = self.truth(numbers).long(), torch.arange(1, len(self.tree))
        else:
            nodes, labels = numbers[:, None], self.tree.labels
        is_label = torch.isin(nodes, labels)
        columns, starts = torch.searchsorted(labels, nodes[is_label]), np.r_[0, is_label.sum(1).cumsum(0)]
        entries = np.ones(len(columns), "f4"), columns.int().numpy(), starts.astype("i4")
        return sparse.csr_array(entries, (len(numbers), len(labels)))[of_rows.numpy()]

    def describe(self) -> str:
        rows = ", ".join(f"{n:,} {split}" for split, n in self.rows.items() if n or split != "validation")
        reading = [self.source.taxonomy.description] if self.source.taxonomy else []
        return "\n".join([*reading, f"Rows: {rows}. {self._describe_labels()}", *self.notes])

    def _describe_labels(self) -> str:
        tree = self.tree
        if not self.columns.sets:
            labels = f"{len(tree.labels):,} labels" + " (internal nodes too)" * tree.internal_labels
            return f"Tree: {len(tree):,} nodes, {labels}, height {tree.height}."
        several = int((tree.edges[:, 1].bincount() > 1).sum())
        size = np.mean([len(self._sets[number]) for number in self.splits["train"].target.tolist()])
        return (
            f"Graph: {len(tree):,} nodes, {several:,} with several parents, height {tree.height}. "
            f"A row has {size:.1f} nodes, with their ancestors."
        )

    @cached_property
    def _sets(self) -> list[tuple[int, ...]]:
        return list(self.source.reader.sets)

    @cached_property
    def digests(self) -> dict[str, str]:
        """These change with the tree and with any row that training sees. Checkpoints hold them."""
        values, layout = hashlib.sha256(self.tree.fingerprint), hashlib.sha256()
        for inputs, target, _, places in (self.splits["train"], self.splits["tuning"]):
            values.update(target.numpy().tobytes())
            if sparse.issparse(inputs):
                values.update(inputs.data.tobytes())
                layout.update(np.concatenate([inputs.indptr, inputs.indices], dtype="<i8").tobytes())
            else:
                is_array = isinstance(inputs, np.ndarray)
                values.update(inputs.tobytes() if is_array else b"\0".join(row_bytes(inputs)))
            if self.columns.others:
                others = [inputs.others(row) for row in np.flatnonzero(places[:, 0] >= 0)]
                values.update(repr(others).encode())
        if meanings := self._sets or self.source.choices:  # of the targets that are not just nodes
            values.update(repr(meanings).encode())
        return {"digest": values.hexdigest(), "sparse_layout": layout.hexdigest()}


def read_corpus(data: DataSettings, kind: Kind, *, earlier: Tensor | None = None, folds: int = 0) -> Corpus:
    """Read, check and split the rows. `kind` is what the encoder takes; the rest is as for `split_corpus`."""
    return split_corpus(read_source(data, kind), data, earlier=earlier, folds=folds)


def read_source(data: DataSettings, kind: Kind, earlier: Columns | None = None) -> Gathered:
    return gather(data, kind, earlier) if isinstance(data, FileData) else gather(demo_data(data), kind)


def split_corpus(
    source: Gathered,
    data: DataSettings,
    *,
    earlier: Tensor | None = None,
    folds: int = 0,
    split: Callable[..., tuple[dict[str, Split], Sequence[str]]] | None = None,
) -> Corpus:
    """Split the rows, and add what the taxonomy says to those for training.

    Args:
        source: The user's rows.
        data: How to split them.
        earlier: The `trained_on` of the model to start from.
        folds: How many to deal the training rows into, in place of splitting validation rows off.
        split: What to call in place of `split_rows`.
    """
    earlier = torch.zeros(0, dtype=torch.long) if earlier is None else earlier
    source = source._replace(notes=list(source.notes))
    given, extra = _scorable(source)
    is_plain = not (split or data.has_sets or len(earlier) or any(len(x.keys) for x in extra.values()))
    if "train" not in given or (is_plain and source.columns.kind == "text" and _are_titles(given["train"])):
        return _of_taxonomy_alone(source, given, data, earlier)
    if len(labels := given["train"].target.unique()) == 1:
        which = "same labels" if data.has_sets else f"label {source.reader.tree.decode(labels)[0]!r}"
        raise ValueError(f"every training row has the {which}; a model needs rows that differ")
    folds = folds if len(given["train"].keys.unique()) >= _GROUPS_PER_FOLD * (folds + 1) else 0
    seen = were_trained_on(given["train"].inputs, given["train"].keys, earlier)
    splits, moved = (split or (split_for_folds if folds else split_rows))(given, data, seen)
    dealt = deal_folds(splits["train"].keys, folds, data.split_seed) if folds else None
    for name, rows in extra.items():  # they only train, and never where they repeat a row that is set aside
        aside = torch.cat([splits[name].keys for name in ("tuning", "held_out", "test")])
        free = ~torch.isin(rows.keys, aside)
        splits["train"] = joined([splits["train"], rows.where(free)])
        if repeats := int((~free).sum()):
            source.notes.append(f"{name} left out for repeating a validation or test row: {repeats:,}.")
    trained_on, counts = (
        torch.cat([splits["train"].keys, earlier, source.months]).unique(),
        _counts_of(splits),
    )

    tree, on_labels = (source.reader.labels, []) if data.has_sets else _tree_in_use(source, splits)
    if source.columns.kind == "text":
        splits["train"] = joined([splits["train"], _described(source, data, tree, splits["train"].target)])
    learnt = torch.cat([trained_on, splits["train"].keys]) if source.texts else trained_on
    source.notes.extend([*moved, *_on_repeats(given, splits, learnt), *on_labels])
    if dealt is not None:
        dealt = torch.nn.functional.pad(dealt, (0, len(splits["train"].keys) - len(dealt)), value=-1)
    return Corpus(tree, splits, source, trained_on, counts, dealt)


def _tree_in_use(source: Gathered, splits: dict[str, Split]) -> tuple[Hierarchy, list[str]]:
    """The tree, with internal labels if a row has one, and notes on its labels."""
    tree, is_partial = source.reader.tree, source.columns.partial_labels
    used = torch.cat([*(x.target for x in splits.values()), *map(torch.tensor, source.choices)])
    used = used[used < len(tree)]
    inner = int((~torch.isin(used, full_labels(tree))).sum())
    source.notes.extend(_on_inner_labels(inner, is_partial))
    tree = tree.with_internal_labels(inner > 0 and not is_partial)
    return tree, _on_labels(tree, splits, used)


def _counts_of(splits: dict[str, Split]) -> dict[str, int]:
    size = {name: len(split.target) for name, split in splits.items()}
    return {"train": size["train"], "validation": size["tuning"] + size["held_out"], "test": size["test"]}


def _scorable(source: Gathered) -> tuple[dict[str, Split], dict[str, Split]]:
    """The given rows on which an answer can be scored, by split; and the other training rows, by kind."""
    tree, given, extra = source.reader.tree, dict(source.splits), dict[str, Split]()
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
            source.notes.extend(_on_partial_branches(tree, labelled.target, given["train"].target))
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


def _described(source: Gathered, data: DataSettings, tree: Any, target: Tensor) -> Split:
    """The names and descriptions of the leaves and of the labels in `target`, as training rows.

    In a graph all nodes have them, and names count unless they are mostly codes.
    """
    reader, names = source.reader, getattr(data, "label_names", False)
    if data.has_sets:
        nodes = [node for node in range(len(tree)) if node != reader.tree.root]
        names = names and 2 * sum(map(is_code, tree.names)) < len(tree)
    else:
        nodes = torch.cat([full_labels(tree), target[torch.isin(target, tree.labels)]]).unique().tolist()
    rows = described_rows(reader.tree, nodes, source.texts, names)
    if source.texts:
        source.notes.append(f"Training rows from the labels' names and descriptions: {len(rows.keys):,}.")
    return rows._replace(target=reader.numbered(rows.target[:, None].tolist())) if data.has_sets else rows


def _are_titles(rows: Split) -> bool:
    return len(rows.target.unique()) == len(rows.target) >= 20


def _of_taxonomy_alone(
    source: Gathered, given: dict[str, Split], data: DataSettings, earlier: Tensor
) -> Corpus:
    """Without coded rows to train on, what the taxonomy says is all that there is."""
    tree, notes = source.reader.tree, source.notes
    train = _described(source, data, tree, full_labels(tree))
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
    if (counts := _counts_of(splits) | {"train": 0})["validation"] == 1:
        raise ValueError("too few rows: 1 to validate on, and that needs 2")
    used = torch.cat([split.target for split in splits.values()])
    notes.append(f"With no coded rows to train on, it learns from {len(train.keys):,} texts of the taxonomy.")
    notes += _on_overlap(given, splits, train.keys)
    if not counts["validation"]:
        notes.append(f"Without data.val it always answers with a full code; {UNCHECKED}.")
    tree = tree.with_internal_labels(not torch.isin(used, full_labels(tree)).all())
    return Corpus(tree, splits, source, earlier, counts)


def _on_repeats(given: dict[str, Split], splits: dict[str, Split], trained_on: Tensor) -> list[str]:
    notes, keys = [], given["train"].keys
    if "val" not in given and (repeats := len(keys) - len(keys.unique())):
        notes.append(f"Rows that repeat an earlier row, and share its split: {repeats:,}.")
        if repeats > 0.9 * len(keys) and len(splits["tuning"].keys):
            notes.append(
                f"There are only {len(keys) - repeats:,} distinct inputs, and those split off are never "
                "trained on. If new rows will repeat them too, give data.val and data.test_fraction=0."
            )
    return notes + _on_overlap(given, splits, trained_on)


def _on_overlap(given: dict[str, Split], splits: dict[str, Split], trained_on: Tensor) -> list[str]:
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
    warning = "Unless new rows do so as often, the figures will be too hopeful."
    return [f"{'; '.join(found)}. {warning}"] if found else []


def _on_labels(tree: Hierarchy, splits: dict[str, Split], used: Tensor) -> list[str]:
    notes, labels = [], torch.cat([full_labels(tree), used]).unique()
    if 0 < (tuning := len(splits["tuning"].target)) < _FEW_TUNING_ROWS:
        notes.append(
            f"Only {tuning} validation rows tune and calibrate, so confidences will be rough. "
            "A larger data.val_fraction helps."
        )
    if len(unseen := labels[~torch.isin(labels, splits["train"].target)]):
        elsewhere = int(torch.isin(unseen, used).sum())
        among = f" Validation or test rows have {elsewhere:,} of them." if elsewhere else ""
        notes.append(f"Labels without training rows: {len(unseen):,}.{among}")
    if tree.height == 1:
        notes.append(
            "The tree is flat. If the labels are codes, add data.taxonomy=FILE, or data.nest_codes=true to "
            "nest them by their digits; if they are paths such as A/B, add data.taxonomy_options.sep=/."
        )
    return notes


def _on_inner_labels(rows: int, partial_labels: bool) -> list[str]:
    note = (
        f"Rows labelled with an inner node: {rows:,}, read as {_READINGS[partial_labels]}. "
        f"For {_READINGS[not partial_labels]}, set data.partial_labels={str(not partial_labels).lower()}."
    )
    return [note] if rows else []


def _on_partial_branches(tree: Hierarchy, target: Tensor, full: Tensor) -> list[str]:
    """`target` has the training rows' labels, and `full` those that are leaves."""
    if not len(unchecked := target[~torch.isin(target, tree.ancestors[full])].unique()):
        return []
    return [
        f"Branches that have only partial labels: {len(unchecked):,}, such as "
        f"{tree.decode(unchecked[:1])[0]!r}. Answers within them are guesses, which no figure covers."
    ]
