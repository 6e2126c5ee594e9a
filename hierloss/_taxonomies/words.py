"""What a piece of text says by its look: a cell as a code or a sentence, a header about its column."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Literal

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
    if not cells or not all(re.fullmatch("[0-9]{1,10}", cell) for cell in cells):
        return False
    if len(set(map(len, cells))) > 1 and any(cell.startswith("0") and cell != "0" for cell in cells):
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


Topic = Literal[
    "parent", "child", "edge", "code", "name", "description", "path", "depth", "rank", "length",
    "synonym", "note", "definition", "exclusion", "number", "aside",
]  # fmt: skip
_WORDS: dict[Topic, str] = {  # by which a header says what its column holds
    "parent": "parent parents parentid parentcode parentname pid broader super superclass supercategory "
    "superordinate hypernym father eltern übergeordnet oberkategorie padre pai genitore père pere parente "
    "ouder forelder förälder nadrzędny rodič родитель",
    "child": "child children childid narrower hyponym node enfant hijo",
    "edge": "source src from upper ancestor target dst to lower descendant",
    "code": "id code codes key uid uuid uri gid notation identifier codigo código codice kode kod kód koodi "
    "код schlüssel",
    "name": "name names title titles label preflabel term heading caption nom libellé libelle intitulé "
    "intitulés titre nombre título titulo denominación nome titolo titel bezeichnung benennung naam navn "
    "namn nazwa název название наименование",
    "description": "description desc descr text descripción descrição descrizione beschreibung omschrijving",
    "path": "path paths breadcrumb hierarchy taxonomy lineage",
    "depth": "level lvl lv l tier depth indent rank ebene niveau nivel livello nivå poziom уровень",
    "rank": "category categories cat subcategory subcategories subcat sector subsector section division "
    "subdivision group subgroup class subclass family subfamily segment commodity kingdom phylum order genus "
    "species domain subdomain area department chapter block major minor industry topic subtopic type subtype "
    "grandparent leaf item intent kategorie unterkategorie abschnitt abteilung bereich gruppe "
    "klasse catégorie groupe classe categoría sección división grupo clase",
    "length": "length weight distance cost",
    "synonym": "synonym synonyms alt alternative aliases keywords inclusion",
    "note": "note notes comment comments remark remarks example examples include includes included tasks",
    "definition": "definition definitions intro",
    "exclusion": "exclude excludes excluded exclusion exclusions esclusione",
    "number": "no nr number",
    "aside": "count url status extension date created updated valid year version seq index row sort unnamed",
}
_TOPICS = {word: topic for topic, listed in _WORDS.items() for word in listed.split()}
# Whatever stands beside the tree and is no part of it. A description may be the title.
NOTES: tuple[Topic, ...] = ("aside", "exclusion", "synonym", "note", "definition")
_LANGUAGES = {"en": {"english", "eng"}, "fr": {"french", "français"}, "de": {"german", "deutsch"}}
_FILLER = {"sub", "top", "main", "full", "unique", "product", "edge", "branch"}


@lru_cache(4096)
def words(header: str) -> frozenset[str]:
    """The words of a header.

    >>> sorted(words("parentID_2"))
    ['id', 'parent']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return frozenset(re.findall(r"[^\W\d_]+", spaced.lower()))


def topics(header: str) -> set[Topic | None]:
    """What each word of a header is about; None for one that headers do not use."""
    return {_TOPICS.get(word) for word in words(header) - _FILLER}


def says(header: str, *wanted: Topic) -> bool:
    return not topics(header).isdisjoint(wanted)


def is_in(header: str, language: str) -> bool:
    """Whether a header says that its column is in this language."""
    return not words(header).isdisjoint({language.lower(), *_LANGUAGES.get(language.lower(), ())})


def text_kind(header: str) -> str | None:
    """The kind of `Text` under a header, if any. Texts on exclusions or parents are about other nodes."""
    kind = next((x for x in ("synonym", "note", "definition", "description") if x in topics(header)), None)
    return None if says(header, "exclusion", "parent") else kind and kind.replace("description", "definition")


def has_header_word(cell: str) -> bool:
    """Whether any word of a cell is one that headers use."""
    return any(topics(cell)) or any(word.endswith("code") for word in words(cell))


def only_header_words(cell: str) -> bool:
    """Whether all words of a cell are ones that headers use, as in `Top category`."""
    return bool(topics(cell)) and all(topics(cell))
