"""What the words of a header say about a column, and what a code looks like."""

import re
from collections.abc import Collection, Iterable


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


PARENT = _set(
    "parent parents parentid parentcode parentname pid broader super superclass supercategory superordinate "
    "hypernym father eltern übergeordnet oberkategorie padre pai genitore"
)
CHILD = _set("child children childid narrower hyponym node enfant hijo")
EDGE_START, EDGE_END = _set("source src from upper ancestor"), _set("target dst to lower descendant")
CODE = _set("id code codes key uid uri gid notation identifier codigo código codice kode schlüssel")
NAME = _set(
    "name names title label preflabel term heading nom libellé intitulé titre nombre titel bezeichnung"
)
DESCRIPTION = _set("description desc descr text descripción descrizione beschreibung")
PATH = _set("path paths breadcrumb hierarchy taxonomy lineage")
DEPTH = _set("level lvl lv l tier depth rank ebene niveau nivel livello")
RANK = _set(
    "category categories cat subcategory subcategories subcat sector subsector section division subdivision "
    "group subgroup class subclass family subfamily segment commodity kingdom phylum order genus species "
    "domain subdomain area department chapter block major minor industry topic subtopic type subtype "
    "grandparent leaf item intent kategorie unterkategorie catégorie categoría"
)
LENGTH = _set("length weight distance cost")
NOTE = _set(
    "definition note notes comment comments remark remarks example examples synonyms keywords includes "
    "excludes count url status extension date created updated version seq no nr number index row sort unnamed"
)
_ANY = PARENT.union(CHILD, EDGE_START, EDGE_END, CODE, NAME, DESCRIPTION, PATH, DEPTH, RANK, LENGTH, NOTE)
_FILLER = _set("sub top main full unique product edge branch")
_CODE = re.compile(r"(?=[^0-9]*[0-9])(?!.*[a-z]{4})\S{1,40}|[A-Z]{1,5}|[0-9][0-9 .]*|\w+://\S+")


def words(header: str) -> set[str]:
    """The words of a header.

    >>> sorted(words("parentID_2"))
    ['id', 'parent']
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)
    return set(re.findall(r"[^\W\d_]+", spaced.lower()))


def has_header_word(cell: str) -> bool:
    return any(word in _ANY or word.endswith("code") for word in words(cell))


def only_header_words(cell: str) -> bool:
    return has_header_word(cell) and words(cell) <= _ANY | _FILLER


def is_code(text: str) -> bool:
    """Whether a cell looks like an identifier rather than a name."""
    return _CODE.fullmatch(text) is not None


def are_codes(cells: Iterable[str]) -> bool:
    """Whether nearly all non-empty cells look like identifiers. Capitals alone are names unless they nest."""
    given = [cell for cell in cells if cell]
    sample = given[:: len(given) // 500 + 1]
    if sum(map(is_code, sample)) <= 0.8 * len(sample):
        return False
    known = set(given)
    return sum(not cell.isalpha() or cell[:-1] in known for cell in sample) >= 0.3 * len(sample)


def are_row_numbers(cells: Collection[str]) -> bool:
    """Whether the cells count upwards with few gaps, so that `12` has nothing to do with `1`."""
    if not all(re.fullmatch("0|[1-9][0-9]{0,9}", cell) for cell in cells):
        return False
    span = max(map(int, cells)) - min(map(int, cells)) + 1
    distinct = len(set(cells))
    return distinct == span or (distinct > 0.7 * span and any(cell.endswith("0") for cell in cells))
