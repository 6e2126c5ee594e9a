"""A text's characters as features, which need no download and know no language; and typos to train on."""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from hierloss._data.inputs import sample_of
from hierloss.encoders._bags import BagEncoder

# Saved models depend on these, and on how `_buckets` hashes.
MOST_CHARACTERS, BUCKETS, _PRIME, _FACTOR = 2000, 2**20, 2**31 - 1, 1_664_525

_MOST_GRAMS, WORD_WEIGHT = 2**15 - 1, 1.5
_SHORT, _AT_ONCE, _HASHED_AT_ONCE = 100, 500_000, 16_000  # characters; the last fit the processor's cache
_WORD = re.compile(r"[^\W\d_]{4,}")
_VOWELS = re.compile("[aeiouy]", re.IGNORECASE)
_ACCENTS = re.compile("[\u0300-\u036f]")
_FURTHER = 0.1  # the chance of a slip in each word but the one that is sure to have one


class Spelling(BagEncoder):
    """The TF-IDF-weighted sum of a vector for each word, pair of words, and 2- to 5-gram within a word.

    Case, accents and most punctuation do not count. A gram is known by its hash alone, and the commonest
    of the training texts get a vector. It reads the first `longest` characters of a text, or with None all.
    """

    _cpu_tables = ("folding", "slots", "idf")

    def __init__(self, width: int, items: int = 1, longest: int | None = MOST_CHARACTERS) -> None:
        super().__init__(width, dropout=0.6, gain=2 / 3)
        self.longest = longest
        # What each character counts as; 0 if it parts words.
        self.folding = torch.zeros(2**16, dtype=torch.int32)
        self.slots = torch.zeros(BUCKETS, dtype=torch.int16)  # a hash's row of `vectors`; 0 if it is unknown
        self.idf = torch.zeros(items)  # row 0 has no weight
        self.resize(items)

    @property
    def options(self) -> dict[str, Any]:
        return {"width": self.out_features, "items": len(self.idf), "longest": self.longest}

    def fit_statistics(self, inputs: Sequence[str], target: Tensor) -> None:
        self.folding.copy_(torch.tensor(_folding()))
        texts_with = self.texts_with(inputs)
        hashes, uses = map(torch.from_numpy, (texts_with.nonzero()[0], texts_with[texts_with > 0]))
        commonest = uses.argsort(descending=True, stable=True)[:_MOST_GRAMS]
        known, idf = hashes[commonest], 1 + ((1 + len(inputs)) / (1 + uses[commonest])).log()
        self.idf = F.pad(idf * torch.where(known % 2 == 1, WORD_WEIGHT, 1), (1, 0))
        self.slots.zero_()[known] = torch.arange(1, len(self.idf), dtype=torch.int16)
        self.resize(len(self.idf))

    def remarks_on(self, texts: Sequence[str]) -> list[str]:
        """A note if it was fitted to other texts: it has room for more grams, yet lacks many of these."""
        if len(self.idf) > _MOST_GRAMS:
            return []
        counts = self.counted(texts[:: 1 + len(texts) // 2000])
        if (unknown := torch.cat([*map(self.unknown_shares, counts)])[:, 0].mean()) < 0.2:
            return []
        return [
            f"The earlier model does not know {unknown:.0%} of these texts' n-grams, and cannot learn them. "
            "A run without start_from may do better."
        ]

    def texts_with(self, texts: Sequence[str]) -> np.ndarray:
        """How many of the texts have each hash."""
        texts_with = np.zeros(BUCKETS, np.int64)
        for counts in self.counted(texts):
            np.add.at(texts_with, counts.indices, 1)
        return texts_with

    def counted(self, texts: Sequence[str]) -> Iterator[sparse.csr_array]:
        """`[rows, BUCKETS]`: how often a text has each hash, for some rows at a time; at least once."""
        lengths = np.array([len(text) for text in texts], np.int64).clip(1, self.longest)
        steps = (lengths + 100).cumsum() // _AT_ONCE
        for rows in np.split(np.arange(len(texts)), np.flatnonzero(np.diff(steps)) + 1):
            order, parts = rows[lengths[rows].argsort()], [sparse.csr_array((0, BUCKETS), dtype=np.float32)]
            waiting = order
            while len(waiting):  # rows of similar lengths, which saves padding
                size = 1 + _HASHED_AT_ONCE // lengths[waiting[-1]]
                waiting, alike = waiting[:-size], waiting[-size:]
                parts.insert(
                    0, _counted(self.hashes_of(code_points([texts[x] for x in alike], self.longest)))
                )
            yield parts[0] if len(rows) == 1 else sparse.vstack(parts, format="csr")[order.argsort()]

    def hashes_of(self, characters: Tensor) -> Tensor:
        """Those of the grams of code points `[rows, characters]`, with 0s among them."""
        return _buckets(characters[:, : self.longest], self.folding)

    def unknown_shares(self, counts: sparse.csr_array) -> Tensor:
        """`[rows, 2]`: the share of a text's n-grams that have no vector, and that of its words and pairs."""
        rows = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
        kinds = 4 * rows + 2 * (counts.indices & 1) + (self.slots.numpy()[counts.indices] > 0)
        sums = np.bincount(kinds, counts.data, 4 * counts.shape[0]).reshape(-1, 2, 2)
        return torch.from_numpy(1 - sums[..., 1] / sums.sum(2).clip(1)).float()

    def weigh(self, inputs: Sequence[str]) -> sparse.csr_array:
        return sparse.vstack(list(map(self.weigh_counts, self.counted(inputs))), format="csr")

    def weigh_counts(self, counts: sparse.csr_array) -> sparse.csr_array:
        slots = self.slots.numpy()[counts.indices]
        starts, known = np.r_[np.int32(0), (slots > 0).cumsum(dtype="i4")][counts.indptr], slots > 0
        values = (1 + np.log(counts.data[known])) * self.idf.numpy()[slots[known]]
        weights = sparse.csr_array((values, slots[known], starts), (counts.shape[0], len(self.idf)))
        weights.sort_indices()
        squares = sparse.csr_array((weights.data**2, weights.indices, starts), weights.shape)
        weights.data /= np.sqrt(squares.sum(1)).repeat(np.diff(starts))
        return weights

    def weigh_hashes(self, hashes: Tensor) -> Tensor:
        """`weigh` of `hashes_of`, in steps that ONNX has."""
        slots = self.slots.int()[hashes].long()
        counts = torch.zeros(slots.shape[0], len(self.idf)).scatter_add(1, slots, (slots > 0).float())
        return F.normalize((1 + counts.clamp_min(1).log()) * (counts > 0) * self.idf)


def _counted(hashes: Tensor) -> sparse.csr_array:
    """`[rows, BUCKETS]`: how often each row has each hash but 0."""
    ordered = np.sort(hashes.int().numpy())
    starts = np.r_[0, np.count_nonzero(ordered, axis=1).cumsum()].astype(np.int32)
    counts = sparse.csr_array(
        (np.ones(starts[-1], "f4"), ordered[ordered > 0], starts), (len(hashes), BUCKETS)
    )
    counts.sum_duplicates()
    return counts


def code_points(texts: Sequence[str], longest: int | None = MOST_CHARACTERS) -> Tensor:
    """`[rows, characters]`, padded with 0."""
    cut = np.array([text[:longest] for text in texts], dtype=np.str_)
    return torch.from_numpy(cut.view(np.int32).reshape(len(texts), -1)).long()


def _buckets(characters: Tensor, folding: Tensor) -> Tensor:
    """The hashes of each row's grams, with 0s among them. Those of words and their pairs are odd."""
    last = len(folding) - 1
    folded = torch.where(characters > last, characters, folding[characters.clamp_max(last)].long())
    padded = F.pad(folded, (1, 4))
    at = [padded[:, shift : shift - 4 or None] for shift in range(5)]  # a gram's first, second… character
    grams, hashes, within_word = [], [at[0] + 1], at[1] > 0
    for size in range(2, 6):
        hashes.append(_mixed(hashes[-1], at[size - 1]))
        within_word = within_word & (at[max(size - 2, 1)] > 0)
        counted = within_word | (at[0] > 0) if size == 2 else within_word
        grams.append(_bucket(_mixed(hashes[-1], size), 0) * counted)

    # A word's hash is the sum of those of the three characters around each of its own.
    is_letter = at[1] > 0
    word = (is_letter & (at[0] == 0)).long().cumsum(1)
    words = torch.zeros_like(word).scatter_add(1, word, hashes[2] * hashes[2] % _PRIME * is_letter) % _PRIME
    following = F.pad(words, (0, 1))[:, 1:]
    pairs = _bucket(_mixed(words, following), 1) * ((words > 0) & (following > 0))
    return torch.cat([*grams, _bucket(words, 1) * (words > 0), pairs], 1)


def _mixed(hashes: Tensor, values: Tensor | int) -> Tensor:
    return (hashes * _FACTOR + values) % _PRIME


def _bucket(hashes: Tensor, parity: int) -> Tensor:
    return hashes % (BUCKETS // 2 - 1) * 2 + 2 + parity


@cache
def _folding() -> list[int]:
    """Models save this table, since Unicode's own change from one Python to the next."""

    def folded(character: str) -> int:
        if unicodedata.category(character)[0] in "CPZ" and character not in "%#&":
            return 0
        plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", character.lower()))
        plain = plain if len(plain) == 1 else character.lower()[0]
        stroked = re.match(r"LATIN SMALL LETTER (?:DOTLESS (.)$|(.) WITH)", unicodedata.name(plain, ""))
        return ord((stroked[1] or stroked[2] if stroked else plain).casefold()[0])

    return [folded(chr(code)) for code in range(2**16)]


def mistyped_rows(texts: Sequence[str]) -> dict[int, str]:
    """A mistyped copy of each short text, by its row, or of a sample. A long text can spare a word."""
    copies = {
        row: mistyped(texts[row]) for row in sample_of(len(texts)).tolist() if len(texts[row]) <= _SHORT
    }
    return {row: copy for row, copy in copies.items() if copy != texts[row]}


def mistyped(text: str) -> str:
    """`text` with at least one long word misspelt, abbreviated or half typed, and at times without accents.

    A text is always mistyped in the same way, so a cache of embeddings serves for the copies too.

    >>> mistyped("Sales representative"), mistyped("Bakery manager")
    ('Saales representative', 'Bakeyr manager')
    """
    chance = random.Random(f"0 {text}".encode(errors="replace"))
    starts = [word.start() for word in _WORD.finditer(text)]
    chosen = {*chance.sample(starts, min(1, len(starts))), *(x for x in starts if chance.random() < _FURTHER)}
    text = _WORD.sub(lambda word: _slip(word[0], chance) if word.start() in chosen else word[0], text)
    if chance.random() < 0.3:
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", text)))
    return text


def _slip(word: str, chance: random.Random) -> str:
    at, stray = chance.randrange(1, len(word)), chance.choice(word[1:])
    start, cut = word[:at], word[: chance.randrange(3, len(word))]
    return chance.choice(
        [
            start + word[at + 1 :],  # a letter dropped,
            start + word[at - 1 :],  # doubled,
            start[:-1] + word[at] + start[-1] + word[at + 1 :],  # swapped,
            start + stray + word[at + 1 :],  # replaced
            start + stray + word[at:],  # or added
            cut + chance.choice(["", "."]),
            chance.choice([cut, word[0] + _VOWELS.sub("", word[1:])]),
        ]
    )
