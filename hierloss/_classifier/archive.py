"""The texts that the archive has always given one label, as hashes."""

from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._data.inputs import Texts
from hierloss.encoders._spelling import MOST_CHARACTERS, code_points

# Saved models depend on these, and on `hash_characters`.
_PRIME, _BASES, _STRIDE = 2**31 - 1, (1_103_515_245, 1_664_525_011), 48_271
_MOST_USES = 4  # texts that the archive has more often share one figure of agreement
_PRIOR, _PRIOR_ROWS = 0.99, 50  # the agreement that is assumed where the archive has too few repeats to tell


class Archive(NamedTuple):
    """A text counts word for word, but for its case and spacing, and together with its row's categories.

    A label's agreement is the chance that coders would give it again: the share of the archive's rows that
    agreed with as many unanimous earlier ones.
    """

    hashes: Tensor  # ascending
    nodes: Tensor
    agreement: Tensor

    @staticmethod
    def of(texts: Sequence[str], target: Tensor, root: int, earlier: "Archive | None" = None) -> "Archive":
        """The archive of these labelled texts, with the entries that an `earlier` one has for others."""
        hashes, groups, sizes = hash_texts(texts).unique(return_inverse=True, return_counts=True)
        order, starts = groups.argsort(stable=True), sizes.cumsum(0) - sizes
        groups, target = groups[order], target[order]
        before, agrees = torch.arange(len(order)) - starts[groups], target == target[starts][groups]
        # Of each text, how many rows agree from the first on:
        unanimous = sizes.scatter_reduce(0, groups[~agrees], before[~agrees], "amin")
        tried = (before > 0) & (before <= unanimous[groups])
        tries, hits = (
            before[rows].clamp_max(_MOST_USES).bincount(minlength=_MOST_USES + 1)[1:]
            for rows in (tried, tried & agrees)
        )
        agreement = (hits + _PRIOR * _PRIOR_ROWS) / (tries + _PRIOR_ROWS)
        entries = hashes, target[starts], agreement[sizes.clamp_max(_MOST_USES) - 1]
        columns = [column[unanimous == sizes] for column in entries]
        if earlier:
            others = ~torch.isin(earlier.hashes, hashes) & (earlier.nodes != root)
            columns = [torch.cat([new, old[others]]) for new, old in zip(columns, earlier, strict=True)]
        return Archive(*(column[columns[0].argsort()] for column in columns))

    def recall(self, hashes: Tensor, root: int) -> tuple[Tensor, Tensor]:
        """Each hash's node and agreement; the root and inf for one that is not here."""
        if not len(self.hashes):
            return torch.full_like(hashes, root), torch.full(hashes.shape, torch.inf)
        last = len(self.hashes) - 1
        if torch.compiler.is_exporting():  # ONNX has no search of its own
            at = torch.zeros_like(hashes)
            for bit in reversed(range(last.bit_length())):
                further = (at + 2**bit).clamp_max(last)
                at = torch.where(self.hashes[further] <= hashes, further, at)
        else:
            at = torch.searchsorted(self.hashes, hashes).clamp_max(last)
        found = (self.hashes[at] == hashes) & (self.nodes[at] != root)
        return torch.where(found, self.nodes[at], root), torch.where(found, self.agreement[at], torch.inf)


def hash_texts(texts: Sequence[str]) -> Tensor:
    hashes, order = torch.empty(len(texts), dtype=torch.long), np.argsort([len(text) for text in texts])
    for start in range(0, len(texts), 256):  # of similar lengths, which saves padding
        rows = order[start : start + 256]
        hashes[rows] = hash_characters(code_points([texts[row] for row in rows]), lower_case())
    for row, (text, categories) in enumerate(zip(texts, Texts.of(texts).categories, strict=True)):
        rest = " ".join(text[MOST_CHARACTERS:].lower().split()), tuple(categories)
        if any(rest):
            hashes[row] ^= int.from_bytes(blake2b(ascii(rest).encode(), digest_size=7).digest())
    return hashes


def hash_characters(characters: Tensor, lowered: Tensor) -> Tensor:
    """62 bits for each row of 0-padded code points, in steps that ONNX has; see `lower_case`."""
    last = len(lowered) - 1
    letters = torch.where(characters > last, characters, lowered[characters.clamp_max(last)].long())
    is_letter = letters > 0
    place = is_letter.long().cumsum(1)
    starts_word = F.pad(letters, (1, 0))[:, :-1] == 0
    terms = (2 * letters + starts_word.long()) * _STRIDE % _PRIME
    halves = []
    for base in _BASES:
        mixed = (terms + place * base) % _PRIME
        mixed = (mixed * mixed + base) % _PRIME
        halves.append((mixed * mixed % _PRIME * is_letter).sum(1) % _PRIME)
    return halves[0] * 2**31 + halves[1]


@cache
def lower_case() -> Tensor:
    """The first code points in lower case, with 0 for white space. Later ones stay as they are."""
    codes = [0 if chr(code).isspace() else ord(chr(code).lower()[0]) for code in range(0x3001)]
    with torch.inference_mode(False):
        return torch.tensor(codes, dtype=torch.int32, device="cpu")
