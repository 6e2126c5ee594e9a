"""What the words of a header, a JSON key or an XML tag say about the values under it."""

import re


def _set(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


PARENT = _set(
    "parent parents parentid parentcode parentname pid broader super superclass supercategory superordinate "
    "hypernym father eltern übergeordnet oberkategorie padre pai genitore père pere parente ouder forelder"
    " förälder nadrzędny rodič родитель"
)
CHILD = _set("child children childid narrower hyponym node enfant hijo")
EDGE = _set("source src from upper ancestor target dst to lower descendant")
CODE = _set(
    "id code codes key uid uri gid notation identifier codigo código codice kode kod kód koodi код schlüssel"
)
NAME = _set(
    "name names title titles label preflabel term heading caption nom libellé libelle intitulé intitulés "
    "titre nombre título titulo denominación nome titolo titel bezeichnung benennung naam navn namn nazwa "
    "název название наименование"
)
DESCRIPTION = _set("description desc descr text descripción descrição descrizione beschreibung omschrijving")
PATH = _set("path paths breadcrumb hierarchy taxonomy lineage")
# DEPTH is the word for a level as such, as in `Level 2`; RANK is the name of one, such as `Division`.
DEPTH = _set("level lvl lv l tier depth indent rank ebene niveau nivel livello nivå poziom уровень")
RANK = _set(
    "category categories cat subcategory subcategories subcat sector subsector section division subdivision "
    "group subgroup class subclass family subfamily segment commodity kingdom phylum order genus species "
    "domain subdomain area department chapter block major minor industry topic subtopic type subtype "
    "grandparent leaf item intent kategorie unterkategorie catégorie categoría"
)
LENGTH = _set("length weight distance cost")
_TEXTS = {
    "synonym": _set("synonym synonyms alt alternative aliases keywords"),
    "note": _set(
        "note notes comment comments remark remarks example examples include includes included tasks"
    ),
    "definition": _set("definition definitions intro") | DESCRIPTION,
}
EXCLUSION = _set("exclude excludes excluded exclusion exclusions esclusione")
NUMBER = _set("no nr number")
ASIDE = _set("count url status extension date created updated valid year version seq index row sort unnamed")
# Whatever stands beside the tree and is no part of it. A description is left out, as it may be the title.
NOTE = ASIDE.union(NUMBER, EXCLUSION, *_TEXTS.values()) - DESCRIPTION
_ANY = PARENT.union(CHILD, EDGE, CODE, NAME, DESCRIPTION, PATH, DEPTH, RANK, LENGTH, NOTE)
_LANGUAGES = {"en": {"english", "eng"}, "fr": {"french", "français"}, "de": {"german", "deutsch"}}
_FILLER = _set("sub top main full unique product edge branch")


def words(header: str) -> set[str]:
    """The words of a header.

    >>> sorted(words("parentID_2"))
    ['id', 'parent']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return set(re.findall(r"[^\W\d_]+", spaced.lower()))


def language_words(language: str) -> frozenset[str]:
    """The words by which a header says that its column is in this language."""
    return frozenset({language.lower(), *_LANGUAGES.get(language.lower(), ())})


def text_kind(header: str) -> str | None:
    """The kind of `Text` under a header, if any. Texts on exclusions or parents are about other nodes."""
    said = words(header)
    return next((kind for kind in _TEXTS if said & _TEXTS[kind] and not said & (EXCLUSION | PARENT)), None)


def has_header_word(cell: str) -> bool:
    """Whether any word of a cell is one that headers use."""
    return any(word in _ANY or word.endswith("code") for word in words(cell))


def only_header_words(cell: str) -> bool:
    """Whether all words of a cell are ones that headers use, as in `Top category`."""
    return has_header_word(cell) and words(cell) <= _ANY | _FILLER
