"""When two pieces of text are the same, and how a message names values."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from difflib import get_close_matches

_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_TYPOGRAPHY = str.maketrans("‘’“”‐‑–—", "''\"\"----")


def tidy(text: str) -> str:
    r"""The text in composed form, with single spaces and no padding or invisible marks.

    >>> tidy(" Cafe\u0301\xa0 au\r\nlait")
    'Café au lait'
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
    return " ".join(text.split())


def fold(text: str) -> str:
    """What remains of a text when case, spacing and the style of quotes and dashes are set aside."""
    text = tidy(text).casefold()
    return text if text.isascii() else text.translate(_TYPOGRAPHY)


def commonest(spellings: Counter[str]) -> str:
    """The spelling with the most uses; of several, the first by code point that is not all capitals."""
    return max(sorted(spellings), key=lambda text: (spellings[text], not text.isupper()))


def printable(text: str) -> str:
    """The text with a space for each character that could steer a terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def quote(text: str) -> str:
    """A value for a message, cut if it is long."""
    return repr(text if len(text) <= 200 else f"{text[:100]}…{text[-100:]}")


def quote_all(texts: Iterable[str], *, most: int = 10) -> str:
    """Some values for a message, and how many others there are."""
    values = list(texts)
    rest = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(quote, values[:most])) + rest


def nearest(text: str, choices: Iterable[str]) -> str | None:
    """The choice most like `text`, if any is much like it."""
    by_fold = {fold(choice): choice for choice in choices}
    matches = get_close_matches(fold(text)[:200], by_fold, n=1)
    return by_fold[matches[0]] if matches else None


def as_number(text: str) -> Decimal | None:
    """The number that a spreadsheet would turn a code into, if any."""
    return Decimal(text) if _NUMBER.fullmatch(text) else None


def by_number(codes: Iterable[str]) -> dict[Decimal | None, list[str]]:
    """The codes that a spreadsheet would turn into each number."""
    found: dict[Decimal | None, list[str]] = {}
    for code in filter(_NUMBER.fullmatch, codes):
        found.setdefault(Decimal(code), []).append(code)
    return found


def lost_zero(text: str, code: str) -> str:
    """For a message: how `code` probably came to be written as `text`, and what to do about it."""
    if len(text) > len(code):
        return "it seems to have been stored as a number, so store the codes as text"
    end = "leading" if code.endswith(text) else "trailing"
    return f"a spreadsheet seems to have dropped its {end} zero, so format the codes as text and restore it"
