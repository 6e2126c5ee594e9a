"""Whether the text of a cell looks like a code, a number, a date or a sentence."""

import re
from collections.abc import Collection, Iterable

_CODE = re.compile(
    r"(?=[^0-9]*[0-9])(?!.*[a-z]{4})\S{1,40}|[A-Z]{1,5}|[0-9][0-9 .]*|\w+://\S+"
    r"|[A-Z]?[0-9.]+ [-–] [A-Z]?[0-9.]+|[0-9a-f]{8}-[-0-9a-f]{27}"
)
_RANKED_CODE = re.compile(r"(?:[^\W\d]{4,} ){1,2}([A-Z]|[IVX]+|[0-9]{1,3})")
_DATE = re.compile(r"(\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4})([ T].*)?")


def is_code(text: str) -> bool:
    """Whether a cell looks like an identifier rather than a name."""
    return _CODE.fullmatch(text) is not None


def bare_code(text: str) -> str:
    """A code without the word for its rank.

    >>> bare_code("SECTION A"), bare_code("01.1")
    ('A', '01.1')
    """
    return match[1] if " " in text and (match := _RANKED_CODE.fullmatch(text)) else text


def are_codes(cells: Iterable[str]) -> bool:
    """Whether nearly all non-empty cells look like identifiers. Capitals alone are names unless they nest."""
    given = [cell for cell in cells if cell]
    sample = given[:: len(given) // 500 + 1]
    if (codes := sum(map(is_code, sample))) <= 0.8 * len(sample):
        return 2 * codes > len(sample) and all(is_code(bare_code(cell)) for cell in sample)
    known = set(given)
    return sum(not cell.isalpha() or cell[:-1] in known for cell in sample) >= 0.3 * len(sample)


def without_stem(codes: Collection[str]) -> list[str]:
    """Numbered codes without the text that they all start with.

    >>> without_stem(["n1", "n12"])
    ['1', '12']
    """
    stems = {code.rstrip("0123456789") for code in codes}
    stem = min(stems) if len(stems) == 1 and stems.isdisjoint(codes) else ""
    return [code.removeprefix(stem) for code in codes]


def are_row_numbers(cells: Collection[str]) -> bool:
    """Whether the cells count upwards with few gaps, so that `12` has nothing to do with `1`."""
    cells = without_stem(cells)
    if not cells or not all(re.fullmatch("0|[1-9][0-9]{0,9}", cell) for cell in cells):
        return False
    span = max(map(int, cells)) - min(map(int, cells)) + 1
    distinct = len(set(cells))
    return distinct == span or (distinct > 0.7 * span and any(cell.endswith("0") for cell in cells))


def is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return text[-1].isdigit()


def is_date(text: str) -> bool:
    return _DATE.fullmatch(text) is not None


def is_sentence(text: str) -> bool:
    """Whether a cell is prose. Official titles can be long too, but they do not end as a sentence does."""
    ends = text.endswith(("!", "?", ".")) and not text.endswith(("etc.", ".c.", ".s.", ".a."))
    return len(text) > 600 or (ends and text.count(" ") >= 6)
