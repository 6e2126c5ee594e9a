"""Texts as people type them in a hurry, for a model to train on."""

import random
import re
import unicodedata

from hierloss._data.records import Record

_SHORT = 100  # characters
_WORD = re.compile(r"[^\W\d_]{4,}")
_VOWELS = re.compile("[aeiouy]", re.IGNORECASE)
_ACCENTS = re.compile("[\u0300-\u036f]")
_FURTHER = 0.1  # the chance of a slip in each word but the one that is sure to have one


def mistyped_rows(texts: list[str]) -> dict[int, str]:
    """A mistyped copy of each short text, by its row. A long text has words enough to spare one."""
    copies = {row: mistyped(text) for row, text in enumerate(texts) if len(text) <= _SHORT}
    return {
        row: text.with_text(copy) if isinstance(text, Record) else copy
        for row, copy in copies.items()
        if copy != (text := texts[row])
    }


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
