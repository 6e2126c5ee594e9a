"""Which rows train, validate and test.

A row's key is a hash of its normalised input. Rows with one key are a group of repeats, and a group's
split follows from its key and the split seed. So repeats stay together, and new rows move no old ones.
"""

import os
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hierloss._data.inputs import count, join_inputs, take_inputs
from hierloss._settings import DataSettings

_TRAIN, _TUNING, _HELD_OUT, _TEST = range(4)
_SEEN = "kept in training because the model to start from was trained on them"
_LAST_OF_LABEL = "kept in training because their label would have had none"


class Split(NamedTuple):
    """Rows: their inputs, node ids and keys, and where they were read."""

    inputs: Any  # see `hierloss._data.inputs`
    target: Tensor
    keys: Tensor
    places: Tensor  # [rows, 2]: the number of the file and the line; -1 for a text of the taxonomy

    @property
    def addresses(self) -> Tensor:
        """`places` as one number. The audited rows of a workbook's line share theirs."""
        return self.places[:, 0] * 2**40 + self.places[:, 1]

    def take(self, index: Tensor | np.ndarray) -> "Split":
        rows = np.asarray(index)
        return Split(take_inputs(self.inputs, rows), self.target[rows], self.keys[rows], self.places[rows])

    def where(self, mask: Tensor) -> "Split":
        return self.take(mask.nonzero()[:, 0])


def first_of_each(keys: Tensor) -> np.ndarray:
    return np.sort(np.unique(keys.numpy(), return_index=True)[1])


def joined(parts: list[Split]) -> Split:
    """The rows of all parts, in order."""
    if len(parts) == 1:
        return parts[0]
    inputs, *columns = zip(*parts, strict=True)
    return Split(join_inputs(inputs), *map(torch.cat, columns))


def row_keys(inputs: Any, *, as_text: bool) -> Tensor:
    """A 63-bit hash of each input, always negative. Saved models hold these, so they must never change.

    A text's case, spacing and punctuation do not count.
    """
    if isinstance(inputs, np.ndarray):
        inputs = inputs + inputs.dtype.type(0)  # which turns −0 into 0
    elif sparse.issparse(inputs):
        inputs = inputs.sorted_indices()
        inputs.eliminate_zeros()
    rows = (plain_text(text).encode(errors="replace") for text in inputs) if as_text else row_bytes(inputs)
    return torch.from_numpy(_digests(rows).view("<i8") | np.int64(-(2**63)))


def _digests(rows: Iterator[bytes]) -> np.ndarray:
    return np.fromiter((blake2b(row, digest_size=8).digest() for row in rows), "V8").view("<u8")


class _WithoutPunctuation(dict[int, int | None]):
    """For `str.translate`. Letters, digits, accents and symbols outside ASCII stay."""

    def __missing__(self, code: int) -> int | None:
        kind = unicodedata.category(chr(code))
        dropped = kind[0] in "PZ" or kind in ("Cc", "Cf") or (kind[0] == "S" and code < 128)
        return self.setdefault(code, None if dropped else code)


_WITHOUT_PUNCTUATION = _WithoutPunctuation()


def plain_text(text: str) -> str:
    """What all repeats of a text have in common.

    >>> plain_text("Fish & Chips, Take-Away.")
    'fishchipstakeaway'
    """
    return unicodedata.normalize("NFKC", text).casefold().translate(_WITHOUT_PUNCTUATION)


def row_bytes(inputs: Any) -> Iterator[bytes]:
    """Each input's exact content."""
    if sparse.issparse(inputs):
        for start, end in pairwise(inputs.indptr):
            yield inputs.indices[start:end].astype("<i8").tobytes() + inputs.data[start:end].tobytes()
        return
    for row in inputs:
        if isinstance(row, bytes):
            yield row
        elif isinstance(row, str | os.PathLike):
            yield str(row).encode(errors="replace")
        elif (values := np.asarray(row)).dtype.kind in "biuf":
            yield values.tobytes()
        else:
            raise ValueError(f"an input must be a text, a path, bytes or an array, got {row!r:.80}")


def were_trained_on(inputs: Any, keys: Tensor, trained_on: Tensor) -> Tensor:
    """The mask of the rows that a model has seen."""
    seen = torch.isin(keys, trained_on)
    if (trained_on >= 0).any():  # keys are negative; a row may also be known by its exact input's CRC-32
        seen |= torch.isin(torch.tensor([zlib.crc32(row) for row in row_bytes(inputs)]), trained_on)
    return seen


def split_rows(
    given: dict[str, Split], data: DataSettings, seen: Tensor
) -> tuple[dict[str, Split], list[str]]:
    """`train`, `tuning`, `held_out` and `test`, and notes on any row that had to be placed otherwise.

    Args:
        given: `train`, and perhaps `val` and `test`. What is missing is split off the training rows.
        data: The fractions and the split seed.
        seen: A mask of the training rows that the model to start from was trained on.
    """
    fractions = data.shares(len(seen))
    val_share, test_share = (
        0 if name in given else x for name, x in zip(("val", "test"), fractions, strict=True)
    )
    if ("val" not in given and not val_share) or val_share + test_share >= 1:
        raise ValueError(
            "the fractions must leave rows to train and to validate on, "
            f"got val_fraction={fractions[0]} and test_fraction={fractions[1]}"
        )
    groups = _Groups(given["train"], seen.numpy(), data.split_seed, val_share, test_share)
    moved = groups.keep_in_training(by_label=not data.has_sets)
    for half in () if "val" in given else (_TUNING, _HELD_OUT):
        moved["moved to validation, which would have had too few"] += groups.fill(half)

    names = {"train": _TRAIN, "tuning": _TUNING, "held_out": _HELD_OUT, "test": _TEST}
    parts = groups.part[groups.of_row]
    splits = {name: given["train"].take(np.flatnonzero(parts == part)) for name, part in names.items()}
    splits["test"] = given.get("test", splits["test"])
    if "val" in given:
        splits["tuning"], splits["held_out"] = halves(given["val"], data.split_seed)

    train, tuning, held_out = (count(splits[name].inputs) for name in ("train", "tuning", "held_out"))
    if train < 2 or not tuning or not held_out:
        raise ValueError(
            f"too few rows: {train} to train on and {tuning + held_out} to validate on, and each needs 2. "
            "Rows with the same input stay together"
            + (", and those that the model to start from has seen stay in training" if seen.any() else "")
        )
    return splits, _notes_on(moved)


def split_for_folds(
    given: dict[str, Split], data: DataSettings, seen: Tensor
) -> tuple[dict[str, Split], list[str]]:
    """As `split_rows`, but with no `tuning` rows, and with the user's `val`, if any, as `held_out`."""
    if (test_share := 0 if "test" in given else data.shares(len(seen))[1]) >= 1:
        raise ValueError(f"test_fraction={data.test_fraction} leaves no rows to train on")
    groups = _Groups(given["train"], seen.numpy(), data.split_seed, 0, test_share)
    moved = groups.keep_in_training(by_label=not data.has_sets)
    is_test = torch.from_numpy(groups.part[groups.of_row] == _TEST)
    train, test, none = (given["train"].where(mask) for mask in (~is_test, is_test, is_test & False))
    splits = {
        "train": train,
        "tuning": none,
        "held_out": given.get("val", none),
        "test": given.get("test", test),
    }
    return splits, _notes_on(moved)


def deal_folds(keys: Tensor, folds: int, seed: int) -> Tensor:
    """Each row's fold. A group of repeats has one, and the folds have equally many groups."""
    distinct, groups = np.unique(keys.numpy(), return_inverse=True)
    return torch.from_numpy(_draws(distinct, seed + 1).argsort().argsort()[groups] % folds)


def _draws(keys: np.ndarray, seed: int) -> np.ndarray:
    """A random 64-bit number for each key, which depends on nothing else but the seed."""
    return _digests(b"%d %d" % (seed, key) for key in keys)


def _notes_on(moved: dict[str, int]) -> list[str]:
    return [f"Rows {why}: {rows:,}." for why, rows in moved.items() if rows]


def halves(rows: Split, seed: int) -> list[Split]:
    """A sample of the user's is halved row by row, so that each half is a sample too."""
    order = np.random.RandomState(seed % 2**32).permutation(len(rows.target))
    return [rows.take(np.sort(order[at::2])) for at in (0, 1)]


class _Groups:
    """The groups of repeats among some rows, and the part of the run that each is in.

    Its methods make the exceptions to the rule of the hash, and count the rows that they move.
    """

    def __init__(self, rows: Split, seen: np.ndarray, seed: int, val_share: float, test_share: float) -> None:
        keys, self.of_row, self.sizes = np.unique(rows.keys.numpy(), return_inverse=True, return_counts=True)
        self.target, self.seen = rows.target.numpy(), np.isin(np.arange(len(keys)), self.of_row[seen])
        numbers = _draws(keys, seed)
        place, half = (numbers >> 11) / 2**53, np.where(numbers % 2, _TUNING, _HELD_OUT)
        # The two shares lie at opposite ends of [0, 1), so that changing one moves no row of the other.
        self.part = np.select([place < test_share, place >= 1 - val_share], [_TEST, half], _TRAIN)

    def keep_in_training(self, *, by_label: bool) -> Counter[str]:
        """Rows that were seen and, `by_label`, one group of each target. For sets that would be most rows."""
        moved = Counter({_SEEN: self._move(np.flatnonzero(self.seen & (self.part != _TRAIN)), _TRAIN)})
        moved[_LAST_OF_LABEL] = self._give_each_label_one() if by_label else 0
        return moved

    def _give_each_label_one(self) -> int:
        """A label without a training row gets the first of its groups."""
        lacking = ~np.isin(self.target, self.target[self.part[self.of_row] == _TRAIN])
        chosen, covered = [], set[int]()
        for group, labels in self._labels(lacking).items():
            if not labels <= covered:
                chosen.append(group)
                covered |= labels
        return self._move(chosen, _TRAIN)

    def fill(self, half: int) -> int:
        """An empty half of the validation rows gets one group: if it can, not a label's last in training."""
        if half in self.part:
            return 0
        training = self._labels(self.part[self.of_row] == _TRAIN)
        uses, members = Counter(chain(*training.values())), Counter(self.part.tolist())
        free = [
            g
            for g in np.flatnonzero(~self.seen).tolist()
            if self.part[g] == _TEST or members[self.part[g]] > 1
        ]
        spare = [group for group in free if all(uses[label] > 1 for label in training.get(group, ()))]
        return self._move((spare or free)[:1], half)

    def _labels(self, rows: np.ndarray) -> dict[int, set[int]]:
        """The labels of a mask of rows, by group and in the groups' order."""
        labels: dict[int, set[int]] = {}
        for group, label in sorted(zip(self.of_row[rows].tolist(), self.target[rows].tolist(), strict=True)):
            labels.setdefault(group, set()).add(label)
        return labels

    def _move(self, groups: Any, part: int) -> int:
        self.part[groups] = part
        return int(self.sizes[groups].sum())
