"""A tree and its rows, in the splits of a run."""

import hashlib
import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from scipy import sparse
from torch import Tensor

from hierloss._classifier.model import Columns
from hierloss._core.hierarchy import Hierarchy
from hierloss.training._names import name_as_text

_FEW_TUNING_ROWS = 100


class Split(NamedTuple):
    """Texts, or rows of a dense or sparse matrix, and their node ids."""

    inputs: Any
    target: Tensor

    def take(self, index: Tensor) -> "Split":
        rows = index.numpy()
        inputs = [self.inputs[row] for row in rows] if isinstance(self.inputs, list) else self.inputs[rows]
        return Split(inputs, self.target[index])

    def checksums(self) -> Tensor:
        """A number for each row's input, to know it again in another split or run."""
        inputs = self.inputs
        if isinstance(inputs, list):
            rows = (text.encode(errors="replace") for text in inputs)
        elif sparse.issparse(inputs):
            spans = (slice(*ends) for ends in pairwise(inputs.indptr))
            rows = (
                inputs.indices[span].astype("i8").tobytes() + inputs.data[span].tobytes() for span in spans
            )
        else:
            rows = (row.tobytes() for row in inputs)
        return torch.tensor([zlib.crc32(row) for row in rows], dtype=torch.long)


class Splitting(NamedTuple):
    """The shares of the training file that stand in for missing files, and the seed that picks them."""

    val_fraction: float = 0.1
    test_fraction: float = 0.1
    split_seed: int = 0
    trained_on: Tensor | None = None  # the checksums of rows that the model to start from has seen


@dataclass(frozen=True)
class Corpus:
    """A tree and its rows: `train`, `test`, and the validation rows in halves, `tuning` and `held_out`.

    `tuning` picks the epoch, the thresholds and the calibration. `held_out` fits nothing, so that a
    promise of precision can rest on it.
    """

    tree: Hierarchy
    splits: dict[str, Split]
    columns: Columns
    trained_on: Tensor  # the checksums of the training rows, and of those of the model to start from
    notes: list[str] = field(default_factory=list)
    name_rows: int = 0  # how many of the training rows are the labels' own names

    @property
    def rows(self) -> dict[str, int]:
        size = {name: len(split.target) for name, split in self.splits.items()}
        validation = size["tuning"] + size["held_out"]
        return {"train": size["train"] - self.name_rows, "validation": validation, "test": size["test"]}

    def digest(self) -> str:
        """Changes with the tree and with any row that training sees."""
        digest = hashlib.sha256(self.tree.fingerprint)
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
        nodes = torch.cat([self.tree.with_internal_labels(False).labels, target]).unique().tolist()
        words = {node: text for node in nodes if node and (text := name_as_text(self.tree, node))}
        train = Split(
            [*texts, *words.values()], torch.cat([target, torch.tensor(list(words), dtype=torch.long)])
        )
        return replace(self, splits=self.splits | {"train": train}, name_rows=len(words))


def assemble(
    tree: Hierarchy, given: dict[str, Split], columns: Columns, splitting: Splitting, notes: list[str]
) -> Corpus:
    """Split off what is missing from the training rows, and halve the validation rows."""
    generator = torch.Generator().manual_seed(splitting.split_seed)
    earlier = torch.zeros(0, dtype=torch.long) if splitting.trained_on is None else splitting.trained_on
    splits = _split_off(given, splitting, earlier, generator)
    trained_on = torch.cat([splits["train"].checksums(), earlier]).unique()
    for name in ("val", "test"):
        if repeats := int(torch.isin(splits[name].checksums(), trained_on).sum()):
            notes.append(
                f"{repeats:,} of {len(splits[name].target):,} {name} rows repeat a training row. "
                "Unless new rows do so as often, the figures and --precision will be too hopeful."
            )
    val = splits.pop("val")
    splits["tuning"], splits["held_out"] = map(
        val.take, torch.randperm(len(val.target), generator=generator).chunk(2)
    )
    if (tuning := len(splits["tuning"].target)) < _FEW_TUNING_ROWS:
        notes.append(
            f"Only {tuning} validation rows tune and calibrate, so confidences will be rough. "
            "A larger data.val_fraction helps."
        )

    used = torch.cat([split.target for split in splits.values()])
    leaves = tree.with_internal_labels(False).labels
    tree = tree.with_internal_labels(not torch.isin(used, leaves).all())
    unseen = torch.cat([leaves, used]).unique()
    if len(unseen := unseen[~torch.isin(unseen, splits["train"].target)]):
        elsewhere = int(torch.isin(unseen, used).sum())
        notes.append(
            f"Labels without training rows: {len(unseen):,}, of which {elsewhere:,} are in other splits."
        )
    return Corpus(tree, splits, columns, trained_on, notes)


def _split_off(
    given: dict[str, Split], splitting: Splitting, earlier: Tensor, generator: torch.Generator
) -> dict[str, Split]:
    """`train`, `val` and `test`. A row that an `earlier` model trained on stays a training row."""
    train, splits = given["train"], dict(given)
    rows = len(train.target)
    fractions = {"val": splitting.val_fraction, "test": splitting.test_fraction}
    wanted = {name: share * rows for name, share in fractions.items() if name not in given}
    if wanted.get("val", 1) <= 0 or wanted.get("test", 0) < 0 or sum(wanted.values()) >= rows:
        raise ValueError(f"the fractions must leave rows to train and to validate on, got {fractions}")
    order = torch.randperm(rows, generator=generator)
    seen = (
        torch.isin(train.checksums()[order], earlier) if len(earlier) else torch.zeros(rows, dtype=torch.bool)
    )
    fresh, taken = order[~seen], 0
    supply = min(1, len(fresh) / max(sum(wanted.values()), 1))
    for name, size in wanted.items():
        count = max(round(size * supply), 2 if name == "val" else 0)
        splits[name], taken = train.take(fresh[taken : taken + count].sort().values), taken + count
    splits["train"] = train.take(torch.cat([fresh[taken:], order[seen]]).sort().values)
    if min(sizes := [len(splits[name].target) for name in ("train", "val")]) < 2:
        unseen = " that the model to start from has not seen" if seen.any() else ""
        raise ValueError(
            f"too few rows: {sizes[0]} to train on and {sizes[1]} to validate on{unseen}; each needs 2"
        )
    return splits
