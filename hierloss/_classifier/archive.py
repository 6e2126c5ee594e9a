"""The labels that coders have given to texts, kept by the texts' hashes."""

from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._data.inputs import Texts
from hierloss._data.splits import Split, first_of_each
from hierloss.encoders._spelling import MOST_CHARACTERS, code_points

# Saved models depend on these, and on `hash_characters`.
_PRIME, _BASES, _STRIDE = 2**31 - 1, (1_103_515_245, 1_664_525_011), 48_271
RULED = 1.0  # the agreement of a ruling; that of any other label is less
_MOST_AGREEMENT = 0.9999
_STRENGTHS = torch.logspace(3, -3, 61, dtype=torch.float64)  # the values of α that are tried
_RARE_SHARE = 0.25  # of the texts; where copies leave fewer that occur just once, the next rarest join them


class Archive(NamedTuple):
    """A label for each text. Its case and spacing do not count, and its row's other columns do."""

    hashes: Tensor  # ascending
    nodes: Tensor
    agreement: Tensor  # the chance that coders would give the label again
    rows: Tensor  # how many have the text
    mixed: Tensor  # whether they have several labels
    disputed: Tensor  # whether this one lacks a majority, or the newest decision; it is then always flagged

    @staticmethod
    def of_rulings(texts: Sequence[str], nodes: Tensor) -> "Archive":
        ones = torch.ones_like(nodes)
        return Archive(hash_texts(texts), nodes, ones * RULED, ones, ones == 0, ones == 0)

    @staticmethod
    def first_of(*archives: "Archive") -> "Archive":
        """The entries of all, each text's from the first that has it."""
        columns = [torch.cat(column) for column in zip(*archives, strict=True)]
        first = np.unique(columns[0].numpy(), return_index=True)[1]
        return Archive(*(column[first] for column in columns))

    def where(self, mask: Tensor) -> "Archive":
        return Archive(*(column[mask] for column in self))

    def otherwise(self, others: "Archive", keep: Tensor) -> "Archive":
        """Row by row, these entries where the mask says to `keep` them, and else the others."""
        return Archive(*(mine.where(keep, other) for mine, other in zip(self, others, strict=True)))

    def recall(self, hashes: Tensor, root: int) -> "Archive":
        """The entry of each hash. One that is not here has the root, an agreement of inf and no rows."""
        none = torch.zeros_like(hashes)
        if not len(self.hashes):
            return Archive(hashes, none + root, none + torch.inf, none, none > 0, none > 0)
        last = len(self.hashes) - 1
        if torch.compiler.is_exporting():  # ONNX has no search of its own
            at = none
            for bit in reversed(range(last.bit_length())):
                further = (at + 2**bit).clamp_max(last)
                at = torch.where(self.hashes[further] <= hashes, further, at)
        else:
            at = torch.searchsorted(self.hashes, hashes).clamp_max(last)
        found = (self.hashes[at] == hashes) & (self.nodes[at] != root)
        nodes, agreement = self.nodes[at].where(found, root), self.agreement[at].where(found, torch.inf)
        return Archive(
            hashes, nodes, agreement, self.rows[at] * found, self.mixed[at] & found, self.disputed[at] & found
        )

    def overruled(self, hashes: Tensor, nodes: Tensor, root: int) -> "Archive":
        """With each text whose label the last of these decisions contradicts in dispute. Rulings stand."""
        known = self.recall(hashes, root)
        last = torch.zeros_like(known.disputed)
        last[len(hashes) - 1 - first_of_each(hashes.flip(0))] = True
        against = last & (known.agreement < RULED) & (known.nodes != nodes)
        changed = known._replace(nodes=nodes, agreement=1 / (known.rows + 1), mixed=against, disputed=against)
        return Archive.first_of(changed.where(against), self)


class Records:
    """The labelled rows that an archive is made of, each also as the others of its text would answer it.

    A text with n rows gets their commonest label. If c of them have it, and a model that has not seen the
    text gives it the probability p, its agreement is (c + αp) / (n + α). α is fitted to the repeated rows:
    the largest that predicts them about as well as any. So without repeats the agreement is just p.

    Args:
        rows: In the order in which they were coded.
        p: That of each row's label.
        is_random: The mask of the rows that are like new ones, as those picked for review are not.

    Attributes:
        archive: An entry for each text.
        left_out: An entry for each row, from the other rows of its text.
        is_rare: The mask of one row for each of the rarest texts. Those are like texts that are yet to come.
    """

    def __init__(self, rows: Split, p: Tensor, is_random: Tensor, root: int) -> None:
        self.rows, self.is_random, self.hashes = rows, is_random, hash_texts(rows.inputs)
        hashes, text, n = self.hashes.unique(return_inverse=True, return_counts=True)
        width = int(rows.target.max()) + 1
        pairs, pair, c = (text * width + rows.target).unique(return_inverse=True, return_counts=True)
        p = torch.zeros(len(pairs)).scatter_reduce(0, pair, p.float(), "mean", include_self=False).double()
        support = c + p / 2  # the model only breaks ties
        order = torch.from_numpy(np.lexsort((-support.numpy(), (pairs // width).numpy())))
        labels = (pairs // width).bincount()
        starts = labels.cumsum(0) - labels
        best, second = order[starts], order[starts + (labels > 1)]

        is_overtaken = (pair == best[text]) & (support[second] > support[best] - 1)[text]
        chosen = torch.where(is_overtaken, second[text], best[text])
        others, agreeing = n[text] - 1, c[chosen] - (chosen == pair).long()
        judged = is_random & (others > 0)
        alpha = _fit_strength(*(x[judged] for x in (agreeing, others, p[chosen], chosen == pair)))

        def entries(hashes: Tensor, pair: Tensor, c: Tensor, n: Tensor) -> Archive:
            agreement = ((c + alpha * p[pair]) / (n + alpha)).float().clamp_max(_MOST_AGREEMENT)
            nodes = (pairs[pair] % width).where(n > 0, root)
            return Archive(hashes, nodes, agreement.where(n > 0, torch.inf), n, c < n, (n > 0) & (2 * c <= n))

        self.archive = entries(hashes, best, c[best], n)
        self.left_out = entries(self.hashes, chosen, agreeing, others)
        self.is_rare = torch.zeros_like(is_random)
        self.is_rare[first_of_each(self.hashes)] = True
        self.is_rare &= is_random
        sizes = n[text[self.is_rare]].sort().values
        self.is_rare &= n[text] <= sizes[int(_RARE_SHARE * len(sizes)) :][:1].sum()


def _fit_strength(c: Tensor, n: Tensor, p: Tensor, is_right: Tensor) -> float:
    """The largest α whose log-likelihood is within 1 of the best."""
    chances = (((c + alpha * p) / (n + alpha)).clamp(1e-4, _MOST_AGREEMENT) for alpha in _STRENGTHS)
    fits = torch.stack([chance.where(is_right, 1 - chance).log().sum() for chance in chances])
    return float(_STRENGTHS[fits >= fits.max() - 1][0])


def hash_texts(texts: Sequence[str], *, with_numbers: bool = True) -> Tensor:
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    hashes, order = torch.empty(len(texts), dtype=torch.long), lengths.argsort()
    for start in range(0, len(texts), 256):  # of similar lengths, which saves padding
        rows = order[start : start + 256]
        hashes[rows] = hash_characters(code_points([texts[row] for row in rows.tolist()]), lower_case())
    table = Texts.of(texts)
    numbers = table.numbers + 0 if with_numbers else table.numbers[:, :0]  # + 0 turns −0 into 0
    has_others = table.categories.shape[1] + numbers.shape[1] > 0
    for row in np.flatnonzero((lengths > MOST_CHARACTERS) | has_others).tolist():
        rest = (
            " ".join(texts[row][MOST_CHARACTERS:].lower().split()),
            (*table.categories[row], *numbers[row].tolist()),
        )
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
