"""The choice among the languages of a file's titles."""

from collections import Counter
from collections.abc import Iterable

from hierloss._tables.spelling import quote_all
from hierloss._taxonomies.spec import option

Tagged = tuple[str | None, str]  # a language tag, if there is one, and a text


def choose_language(tags: Iterable[str | None], wanted: str | None) -> str | None:
    """The language to read, given a file's tags: the wanted one, or else English, or else the commonest."""
    uses = Counter(tag.lower() for tag in tags if tag)
    if wanted is None or not uses:
        commonest = max(sorted(uses), key=uses.__getitem__, default=None)
        has_english = any(_is_language(tag, "en") and 10 * uses[tag] > max(uses.values()) for tag in uses)
        return "en" if has_english else commonest
    if not any(_is_language(tag, wanted) for tag in uses):
        raise ValueError(
            f"its languages are {quote_all(sorted(uses), most=40)}; set {option('language')} to one"
        )
    return wanted


def in_language(texts: Iterable[Tagged], language: str | None, *, or_any: bool = False) -> list[str]:
    """The texts in that language, and then those in none. With `or_any`, the others follow."""

    def is_wanted(tag: str | None) -> bool:
        return bool(tag and language and _is_language(tag, language))

    ordered = sorted(texts, key=lambda pair: (not is_wanted(pair[0]), pair[0] or ""))
    return [text for tag, text in ordered if text and (or_any or not tag or is_wanted(tag))]


def _is_language(tag: str, language: str) -> bool:
    """Whether a tag is that language or a variant of it, as `en-GB` is of `en`."""
    return f"{tag}-".lower().startswith(f"{language}-".lower())
