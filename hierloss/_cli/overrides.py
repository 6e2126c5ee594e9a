"""Overrides as people type them into Hydra's grammar, which would trip over most file and column names."""

import os
import re

from hydra.core.override_parser.types import Quote, QuotedString

# The keys whose values are the user's own words: those that can be a list, and those that cannot.
_LISTS = re.compile(
    r"data\.((train|val|test)(_labels)?|text|label|columns|categories|numbers|descriptions|non_answers)"
    r"|data\.taxonomy_options\.(columns|skip)"
)
_NAMES = re.compile(
    r"output_dir|start_from|cache_dir|encoder\.(name|revision|prompt)|data\.(taxonomy|concordance|label_sep)"
    r"|data\.taxonomy_options\.(sep|sheet|delimiter|code|title|parent|level)"
)
_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|\[[^\]]*\]|[^,]+?)\s*(?:,|$)""")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(override: str, *, sweep: bool) -> str:
    """The override with any names in quotes. In a sweep, commas separate choices unless they name a file.

    >>> quoted("data.train=[2024 (final).csv, 2025.csv]", sweep=False)
    "data.train=['2024 (final).csv','2025.csv']"
    >>> quoted("data.text=Größe,[a,b]", sweep=True)
    "data.text='Größe',['a','b']"
    """
    (written, equals, value), key = override.partition("="), key_of(override)
    if not equals and not override.startswith("~"):
        raise ValueError(f"{override!r} is not KEY=VALUE; put a value with spaces in quotes")
    if (
        not equals
        or not (_LISTS.fullmatch(key) or _NAMES.fullmatch(key))
        or (sweep and value.startswith("choice("))
    ):
        return override
    several = sweep and key != "output_dir" and value.strip(",") and not _exists(value)
    choices = _ITEM.findall(value) if several else [value]
    return f"{written}={','.join(_value(choice, lists=bool(_LISTS.fullmatch(key))) for choice in choices)}"


def literal(text: str) -> str:
    """`text` as a value that Hydra takes as it is, even if it looks like an interpolation."""
    return QuotedString(escaped(text), Quote.single).with_quotes()


def escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _value(text: str, *, lists: bool) -> str:
    if text == "null" or _in_quotes(text):
        return text
    if lists and text.startswith("[") and text.endswith("]") and not _exists(text):
        return f"[{','.join(literal(x[1:-1] if _in_quotes(x) else x) for x in _ITEM.findall(text[1:-1]))}]"
    return literal(text)


def _in_quotes(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] and text[0] in "'\""


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111  (these never raise)
