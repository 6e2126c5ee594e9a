"""The labels that a text resembles, as evidence beside what a head has learnt from rows.

A label's *titles* are its name and whatever else the taxonomy says of it. A text is compared with them by its
n-grams and, if there is a text model, by its meaning. In a large taxonomy it is also compared with the mean
n-grams of each label's rows. Labels with few rows or none gain most.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.shortlist import Matches, Search
from hierloss._data.inputs import sampled
from hierloss.encoders._encoder import Encoder, Labelled
from hierloss.encoders._spelling import BUCKETS, WORD_WEIGHT, Spelling

_EACH, _RIVALS = 32, 16  # the labels that a comparison lists, and those that it offers a training row
_RIVAL_GRAMS = 16  # of a training row, by which those are found
_MOST_LABELS = 500  # that one n-gram leads to, so that a text costs the same in any taxonomy
# An n-gram is left out where it weighs less than this, in a vector of length 1:
_IN_TEXT, _IN_LABEL, _IN_ROW = 0.02, 0.015, 0.025
_ROWS_A_LABEL, _AT_ONCE = 200, 8_000_000  # for the means: the most rows, and the characters in a step


class Names(Encoder):
    """Finds a text's `Matches`. A comparison's value is by how much a label's cosine beats the last listed.

    Its tables hold sums for each label, and so for a label with one row most of that row's hashed n-grams.

    Args:
        labels: How many there are.
        means: Whether to compare with the means of their rows too.
        meaning: The width of the text model's features; 0 without one.
        grams: The sizes of the tables, which `fit` finds, and so is `entries`.
    """

    _cpu_tables = ("hashes", "idf", "starts", "columns", "weights", "lengths")
    titles: Tensor  # [labels, meaning]: the direction of each label's titles

    def __init__(
        self, labels: int, *, means: bool, meaning: int = 0, grams: int = 0, entries: int = 0
    ) -> None:
        super().__init__()
        self.labels, self.means, self.each = labels, means, min(_EACH, labels)
        self.comparisons, self._lists, self._search = 1 + 3 * means + bool(meaning), 1 + means, Search()
        self.hashes = torch.zeros(grams, dtype=torch.int32)  # the known n-grams, which count from 1
        self.idf = torch.ones(grams + 1)  # the first is that of the unknown ones
        # A sparse matrix with a row for each list and n-gram, and a column for each label:
        self.starts = torch.zeros(self._lists * (grams + 1) + 1, dtype=torch.int32)
        self.columns, self.weights = torch.zeros(entries, dtype=torch.int32), torch.zeros(entries)
        self.lengths = torch.zeros(labels)  # of the sums that the means are from
        self.register_buffer("titles", torch.zeros(labels, meaning))

    @property
    def options(self) -> dict[str, Any]:
        sizes = {"meaning": self.titles.shape[1], "grams": len(self.hashes), "entries": len(self.columns)}
        return {"labels": self.labels, "means": self.means, **sizes}

    def fit(self, spelling: Spelling, rows: Labelled, earlier: "tuple[Names, Tensor] | None" = None) -> None:
        """`earlier` are names whose means are to be kept, and each label's column there or -1."""
        texts_with = spelling.texts_with(sample := sampled(rows.inputs))
        idf = np.log((2 + len(sample)) / (1 + texts_with)).astype("f4")
        idf[1::2] *= WORD_WEIGHT
        wanted = [rows.is_title] + [_some_of_each_label(rows.labels)] * self.means
        sums = [self._summed(spelling, idf, rows, np.flatnonzero(each)) for each in wanted]
        if earlier and self.means and earlier[0].means:
            sums[1] = sums[1] + earlier[0].sums(earlier[1].numpy())
        self.lengths = torch.from_numpy(_lengths(sums[-1]))

        is_known = texts_with > 1
        for each in sums:
            is_known[each.indices] = True
        known, lists = np.r_[0, np.flatnonzero(is_known)], list[sparse.csr_array]()
        while sums:
            by_gram = _scaled(each := sums.pop(0), 1 / _lengths(each).clip(1e-12)).T.tocsr()[known]
            del each
            lists.append(
                _greatest(by_gram, sparse.eye_array(self.labels, dtype="f4", format="csr"), _MOST_LABELS)
            )
        index = sparse.vstack(lists, format="csr")
        self.hashes, self.idf = torch.from_numpy(known[1:]).int(), torch.from_numpy(idf[known])
        self.starts, self.columns = (torch.from_numpy(x).int() for x in (index.indptr, index.indices))
        self.weights = torch.from_numpy(index.data)
        vars(self).pop("_slots", None)

    def _summed(
        self, spelling: Spelling, idf: np.ndarray, rows: Labelled, used: np.ndarray
    ) -> sparse.csr_array:
        """`[labels, BUCKETS]`: the salient part of the sum of the vectors of each label's `used` rows."""
        sums = sparse.csr_array((self.labels, BUCKETS), dtype="f4")
        for some in _in_steps(rows.inputs, used):
            parts = []
            for counts in spelling.counted([rows.inputs[row] for row in some]):
                counts.data = (1 + np.log(counts.data)) * idf[counts.indices]
                parts.append(_salient(_scaled(counts, 1 / _lengths(counts).clip(1e-12)), _IN_ROW))
            adding = sparse.hstack(
                [sparse.eye_array(self.labels, dtype="f4"), rows.labels[some].T], format="csr"
            )
            sums = adding @ sparse.vstack([sums, *parts], format="csr")  # much quicker than a sum of matrices
            sums = _salient(sums, _IN_LABEL * _lengths(sums))
        return sums

    def sums(self, columns: np.ndarray) -> sparse.csr_array:
        """`[columns, BUCKETS]`: what the means of these labels are from; nothing for -1."""
        means = self._index[len(self.idf) :].T.tocsr()[columns]
        hashes = np.r_[0, self.hashes.numpy()].astype("i4")[means.indices]
        means = sparse.csr_array((means.data, hashes, means.indptr), (len(columns), BUCKETS))
        return _scaled(means, self.lengths.numpy()[columns] * (columns >= 0))

    def by_spelling(self, counts: sparse.csr_array) -> Matches:
        """Of texts, from `Spelling.counted`."""
        query = self._query(counts)
        lists = [self._listed(query, number, self.each) for number in range(self._lists)]
        return self._compared(lists)

    def rivals(self, counts: sparse.csr_array) -> Tensor:
        """`[rows, any]`: labels that training rows could be taken for. The weightiest n-grams find them."""
        if not self.means:
            return torch.zeros(counts.shape[0], 1, dtype=torch.int32)
        query = self._query(counts)
        lengths = np.diff(query.indptr)
        descending = np.append(
            query.data[(np.arange(len(lengths)).repeat(lengths) - query.data / 2).argsort()], 0
        )
        least = descending[query.indptr[:-1] + lengths.clip(1, _RIVAL_GRAMS) - 1]
        return self._listed(_salient(query, least), 1, min(_RIVALS, self.labels))[0].int()

    def by_characters(self, hashes: Tensor) -> Matches:
        """`by_spelling` of `Spelling.hashes_of`, in steps that ONNX has."""
        slots, is_gram = self._slots[hashes].long(), (hashes > 0).float()
        counts = torch.zeros(slots.shape[0], len(self.idf)).scatter_add(1, slots, is_gram).gather(1, slots)
        counts = counts.clamp_min(1)
        weights = torch.where(slots > 0, 1 + counts.log(), counts.sqrt()) * self.idf[slots] * is_gram
        weights = weights / (weights.square() / counts).sum(1, keepdim=True).sqrt().clamp_min(1e-12)
        shares, lists = weights * (weights >= _IN_TEXT) / counts, []
        columns, entries = F.pad(self.columns.long(), (0, 1)), F.pad(self.weights, (0, 1))
        for number in range(self._lists):
            first, end = (self.starts.long()[slots + number * len(self.idf) + x, None] for x in (0, 1))
            places = first + torch.arange(min(_MOST_LABELS, self.labels))
            places = torch.where(places < end, places, len(self.columns))
            terms = (entries[places] * shares[..., None]).flatten(1)
            cosines = torch.zeros(slots.shape[0], self.labels).scatter_add(
                1, columns[places].flatten(1), terms
            )
            best = cosines.topk(self.each)
            lists.append((best.indices, best.values))
        return self._compared(lists)

    def _compared(self, lists: list[tuple[Tensor, Tensor]]) -> Matches:
        """From each list's columns and cosines. The means also tell each label's relative lead and size."""
        found = [Matches(columns, cosines - cosines[:, -1:]) for columns, cosines in lists]
        if self.means:
            columns, leads = found[-1]
            sizes = self.lengths[columns].clamp_min(1).log() * (leads > 0)
            found += [Matches(columns, x / 4) for x in (leads / leads[:, :1].clamp_min(1e-6), sizes)]
        return _joined(found)

    def with_meaning(self, matches: Matches, features: Tensor | None) -> Matches:
        """Those `by_spelling`, and after them those of the text model's features."""
        if features is None:
            return matches
        none = Matches.split(features, 0)[1]
        found = self._search(_Titles(self.titles), F.normalize(features.detach().float()), none, self.each)
        return _joined([matches, Matches(found.columns, found.logits - found.rest)])

    def _query(self, counts: sparse.csr_array) -> sparse.csr_array:
        slots = self._slots.numpy()[counts.indices]
        weights = np.where(slots > 0, 1 + np.log(counts.data), np.sqrt(counts.data)) * self.idf.numpy()[slots]
        query = sparse.csr_array((weights, slots, counts.indptr), (counts.shape[0], len(self.idf)))
        return _salient(_scaled(query, 1 / _lengths(query).clip(1e-12)), _IN_TEXT)

    def _listed(self, query: sparse.csr_array, number: int, count: int) -> tuple[Tensor, Tensor]:
        """The columns and cosines of each row's best labels in one list. Where too few match, they are 0."""
        used, places = np.unique(query.indices, return_inverse=True)  # the product would copy the whole index
        query = sparse.csr_array((query.data, places, query.indptr), (query.shape[0], len(used)))
        found = _greatest(query, self._index[used + number * len(self.idf)], count)
        is_there = np.arange(count) < np.diff(found.indptr)[:, None]
        columns, cosines = np.zeros(is_there.shape, "i8"), np.zeros(is_there.shape, "f4")
        columns[is_there], cosines[is_there] = found.indices, found.data
        return torch.from_numpy(columns), torch.from_numpy(cosines)

    @property
    def _index(self) -> sparse.csr_array:
        tables = self.weights.numpy(), self.columns.numpy(), self.starts.numpy()
        return sparse.csr_array(tables, (len(self.starts) - 1, self.labels))

    @cached_property
    def _slots(self) -> Tensor:
        """Each hash's number among the known; 0 if it is unknown."""
        slots = np.zeros(BUCKETS, "i4")
        slots[self.hashes.numpy()] = np.arange(1, len(self.idf))
        return torch.from_numpy(slots)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        vars(self).pop("_slots", None)


class _Titles(NamedTuple):
    """Vectors as the head of a `Search`."""

    weight: Tensor
    training: bool = False

    @property
    def bias(self) -> Tensor:
        return self.weight.new_zeros(self.weight.shape[0])

    def label_logits(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight)

    def label_vectors(self, columns: Tensor | None = None) -> Tensor:
        return self.weight if columns is None else self.weight[columns]

    def centered(self, features: Tensor) -> Tensor:
        return features


def _joined(lists: list[Matches]) -> Matches:
    return Matches(*(torch.cat(parts, 1) for parts in zip(*lists, strict=True)))


def _greatest(rows: sparse.csr_array, columns: sparse.csr_array, count: int) -> sparse.csr_array:
    """The `count` greatest entries in each row of a product, the greatest first."""
    return sparse.csr_array(
        sp_matmul_topn(*map(sparse.csr_matrix, (rows, columns)), count, sort=True, density=1e-3)
    )


def _lengths(rows: sparse.csr_array) -> np.ndarray:
    squares = sparse.csr_array((rows.data**2, rows.indices, rows.indptr), rows.shape)
    return np.sqrt(squares.sum(1), dtype="f4")


def _scaled(rows: sparse.csr_array, factors: np.ndarray) -> sparse.csr_array:
    """In place, with a factor for each row."""
    rows.data *= factors.repeat(np.diff(rows.indptr))
    return rows


def _salient(rows: sparse.csr_array, least: np.ndarray | float) -> sparse.csr_array:
    """Without the entries below `least`, which may differ from row to row."""
    kept = rows.data >= (least.repeat(np.diff(rows.indptr)) if isinstance(least, np.ndarray) else least)
    starts = np.r_[np.int32(0), kept.cumsum(dtype="i4")][rows.indptr]
    return sparse.csr_array(
        (rows.data[kept], rows.indices[kept].astype("i4", copy=False), starts), rows.shape
    )


def _some_of_each_label(labels: sparse.csr_array) -> np.ndarray:
    """The mask of about `_ROWS_A_LABEL` rows of each label, or of all that it has."""
    chances = labels @ (_ROWS_A_LABEL / labels.sum(0).clip(1))
    return np.random.default_rng(0).random(len(chances)) < chances


def _in_steps(texts: Any, rows: np.ndarray) -> Iterator[np.ndarray]:
    steps = np.fromiter((len(texts[row]) for row in rows), "i8").cumsum() // _AT_ONCE
    return filter(len, np.split(rows, np.flatnonzero(np.diff(steps)) + 1))
