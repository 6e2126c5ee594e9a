"""The choice among the languages of a file's titles."""

from collections import Counter
from collections.abc import Iterable

from hierloss._tables.spelling import quote_all
from hierloss._taxonomies.spec import option

Tagged = tuple[str | None, str]  # a language tag, if there is one, and a text


def choose_language(tags: Iterable[str | None], wanted: str | None) -> str | None:
    """The one that is wanted, or else English, or else the commonest."""
    uses = Counter(tag.lower() for tag in tags if tag)
    english = [tag for tag in uses if _is(tag, "en")]
    if wanted is None or not uses:
        commonest = max(sorted(uses), key=uses.__getitem__, default=None)
        return (
            "en" if english and 10 * max(map(uses.__getitem__, english)) > max(uses.values()) else commonest
        )
    if not any(_is(tag, wanted) for tag in uses):
        raise ValueError(
            f"its languages are {quote_all(sorted(uses), most=40)}; set {option('language')} to one"
        )
    return wanted


def in_language(texts: Iterable[Tagged], language: str | None, *, or_any: bool = False) -> list[str]:
    """The texts in that language, and then those in none. With `or_any`, the others follow."""
    ranked = [
        (0 if tag and language and _is(tag, language) else 2 if tag else 1, tag or "", x) for tag, x in texts
    ]
    return [text for rank, _, text in sorted(ranked, key=lambda x: x[:2]) if text and (rank < 2 or or_any)]


def _is(tag: str, language: str) -> bool:
    return f"{tag}-".lower().startswith(f"{language}-".lower())
