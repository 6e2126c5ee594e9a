"""Which columns of a taxonomy are its levels, and which merely stand beside them."""

import re
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from hierloss._taxonomies.codes import code_parents
from hierloss._taxonomies.grid import Column, Grid, place
from hierloss._taxonomies.spec import Level
from hierloss._taxonomies.words import bare_code, is_code, is_in, says, words


class _Candidate(NamedTuple):
    """A possible level: a column of codes, one of names, or the two together."""

    code: Column | None
    name: Column | None
    cells: Sequence[str] = ()  # those of `column`, with omitted repeats put back

    @property
    def column(self) -> Column:
        return next(filter(None, self[:2]))

    @property
    def rank(self) -> frozenset[object]:
        """What its headers say of its level, such as `Group` or 2."""
        columns = [column for column in (self.code, self.name) if column]
        said = {word for column in columns for word in words(column.header) if says(word, "rank")}
        return frozenset({*said, *(column.number for column in columns)}) - {None}


def numbered_levels(columns: list[Column], language: str) -> tuple[Level, ...]:
    """Those of columns headed `Level 1`, `Tier 2`, `cat3` and so on."""
    levels = []
    for number in sorted({column.number for column in columns if column.number is not None}):
        pairs = _paired([column for column in columns if column.number == number], language)
        levels.append(max(pairs, key=lambda x: (x.name is not None, is_in(x.column.header, language))))
    is_top = bool(levels) and (
        levels[0].column.full or not any(not c.coded for c in columns if c.at < levels[0].column.at)
    )
    return _places(levels) if is_top else ()


def diagonal_levels(grid: Grid) -> tuple[Level, ...]:
    """Those of a table in which each row's code stands at its level, with its title right beside it."""
    starts = []
    for row in grid.rows:
        at = next(at for at, cell in enumerate(row) if cell)
        if is_code(row[at]) and any(row[at + 1 : at + 2]) and not is_code(row[at + 1]):
            starts.append(grid.columns[at].at)
    overlap = any(at + 1 in starts for at in set(starts))  # a level's titles share the next codes' column
    return tuple(Level(at, at + 1) for at in sorted(set(starts)) if overlap and len(starts) > 0.9 * len(grid))


def given_levels(columns: list[Column], language: str) -> tuple[Level, ...]:
    """These columns in their order, each of codes with any that names them."""
    return _places(_paired(columns, language))


def sections(
    columns: list[Column], codes: Column, language: str, given: Column | None
) -> tuple[Column | None, ...]:
    """The column that gathers the top ones of nested codes, and that of its names, if there are any."""
    parents = code_parents(codes.cells)
    tops = [code for code in parents if not parents[code]]
    for code, name, cells in _filled_down(_paired(columns, language)):
        column, section = code or name, dict(zip(map(bare_code, codes.cells), cells, strict=True))
        values = {section[top] for top in tops}
        are_whole = all(section[x] == section[up] for x, up in parents.items() if up) and "" not in values
        gathers = len(values) < len(tops) and len(list(groupby(cells))) == len(values)
        is_section = are_whole and len(values) > 1 and (gathers or (code and _is_lettered(code)))
        if column is given or (is_section and not given):
            return column, code and name
    return given, None


def likely_levels(columns: list[Column], language: str) -> Iterator[tuple[tuple[Level, ...], bool]]:
    """Choices of levels, the likeliest first, each with whether the table itself speaks for it."""
    candidates = _filled_down(_paired(columns, language))
    codes = [x.code for x in candidates if x.code]
    # Numbers without names are a level only if something shows that they are codes.
    shown = [
        x
        for x in candidates
        if x.name
        or x.rank
        or not x.column.full
        or _is_lettered(x.column)
        or any(_extends(x.column, other) or _extends(other, x.column) for other in codes)
    ]
    chain, in_order = _longest_chain(shown, language), shown[:1]
    places = [x.column.at for x in chain[:-1]]  # a table may have its last level anywhere
    yield _places(chain), places in (sorted(places), sorted(places)[::-1])
    for candidate in shown[1:]:
        if _is_another_level(candidate, in_order):
            in_order.append(candidate)
    yield _places(in_order), all(x.rank or not x.column.header for x in in_order)
    yield _places(_longest_chain(candidates, language)), False


def _places(levels: list[_Candidate]) -> tuple[Level, ...]:
    if levels[1:] and levels[-1].code and not any(x.name for x in levels[:-1]):
        levels = [*levels[:-1], levels[-1]._replace(name=None)]  # these titles serve the rows of every level
    if not any(x.code and (x.name or x.code.coded) for x in levels):  # so `IT` and `HR` are names
        levels = [_Candidate(None, x.column) for x in levels]
    return tuple(Level(place(x.code), place(x.name)) for x in levels)


def _paired(columns: list[Column], language: str) -> list[_Candidate]:
    """Each column of codes with the one that best names them, in the order of the columns."""
    codes = [column for column in columns if column.coded or _is_lettered(column)]

    def fit(pair: tuple[Column, Column]) -> tuple[float, ...]:
        code, name = pair
        gap = columns.index(name) - columns.index(code)
        alike = round(len(name.values) / len(code.values), 1) >= 0.9
        shared = len(words(code.header) & words(name.header)) + (code.number == name.number is not None)
        return (
            shared,
            is_in(name.header, language),
            code.says("code"),
            alike,
            name.says("name"),
            -abs(gap - 0.25),
        )

    pairs = [(code, name) for code in codes for name in columns if name not in codes and _names(name, code)]
    named: dict[Column, Column] = {}
    for code, name in sorted(pairs, key=fit, reverse=True):
        if code not in named and name not in named.values():
            named[code] = name
    alone = [column for column in columns if column not in named.values()]
    return [_Candidate(x, named.get(x)) if x in codes else _Candidate(None, x) for x in alone]


def _names(names: Column, codes: Column) -> bool:
    """Whether one column holds the names of the other's codes. A few may be spelt in two ways."""
    if len({codes.number, names.number} - {None}) > 1 or (not codes.coded and len(min(names.values)) < 3):
        return False
    pairs = {(code, name) for code, name in zip(codes.cells, names.cells, strict=True) if code}
    given = {name for _, name in pairs}
    return "" not in given and len(pairs) <= 1.25 * len(codes.values) and 2 * len(given) > len(codes.values)


def _is_lettered(column: Column) -> bool:
    return all(re.fullmatch("[A-Z]{1,3}|[IVX]+", bare_code(cell)) for cell in column.values)


def _extends(lower: Column, upper: Column) -> bool:
    """Whether, on most rows, the code in one column is that in the other and more."""
    pairs = [(x, y) for x, y in zip(lower.cells, upper.cells, strict=True) if x and y]
    return sum(x != y and x.startswith(y.rstrip("0.")) for x, y in pairs) >= 0.8 * len(pairs) > 0


def _filled_down(candidates: list[_Candidate]) -> list[_Candidate]:
    """With each omitted repeat put back, until a column on its left starts another branch."""
    filled, starts = [], {0}
    for candidate in candidates:
        cells = list(candidate.column.cells)
        for row in range(len(cells)) if omits_repeats(cells) else ():
            cells[row] = cells[row] or ("" if row in starts else cells[row - 1])
        if not (candidate.code and candidate.column.variety == 1):  # as a row's own id starts none
            starts.update(row for row in range(len(cells)) if cells[row] != cells[row - 1])
        filled.append(candidate._replace(cells=cells))
    return filled


def _longest_chain(candidates: list[_Candidate], language: str) -> list[_Candidate]:
    """The most candidates of which each lies within the one before. One with gaps follows its neighbour."""
    sizes = [0]
    for candidate in candidates:
        sizes.append(len(candidate.column.values) if candidate.column.full else sizes[-1])

    def worth(chain: list[_Candidate]) -> tuple[int, ...]:
        signs = ((bool(x.rank), bool(x.code and x.name), is_in(x.column.header, language)) for x in chain)
        return len(chain), *map(sum, zip(*signs, strict=True)), -min(x.column.at for x in chain)

    chains: list[list[_Candidate]] = []
    for _, lower in sorted(zip(sizes[1:], candidates, strict=True), key=lambda pair: pair[0]):
        around = [x for x in chains if within(lower.cells, x[-1].cells, 1.05 if lower.code else 1.5)]
        above = (x for x in sorted(around, key=worth, reverse=True) if _is_another_level(lower, x))
        chains.append([*next(above, []), lower])
    return max(chains, key=worth, default=[])


def _is_another_level(lower: _Candidate, chain: list[_Candidate]) -> bool:
    """Whether a candidate divides the chain's branches, or else is no key, note or translation of them."""
    branches, upper = list(zip(*(x.cells for x in chain), strict=True)), chain[-1]
    # A translation has a cell wherever its original has, and may tell a few more of them apart.
    is_twin = sum(
        bool(a) == bool(b) and (a != b or not a) for a, b in zip(lower.cells, upper.cells, strict=True)
    ) > 0.99 * len(branches)
    if len(set(zip(branches, lower.cells, strict=True))) > (1.05 if is_twin else 1) * len(set(branches)):
        return True
    if lower.rank and upper.rank:
        return lower.rank != upper.rank
    if lower.code:
        return bool(upper.code and _extends(lower.code, upper.code))
    is_small = len(branches) < (6 if lower.column.full else 20)  # a small tree need not branch everywhere
    return is_small and not upper.code and not lower.column.says("name", "description")


def omits_repeats(cells: Sequence[str]) -> bool:
    """Whether a column leaves cells empty rather than repeat the one above."""
    repeats = sum(bool(a) and a == b for a, b in pairwise(cells))
    return cells.count("") > 2 * repeats


def within(lower: Sequence[Hashable], upper: Sequence[Hashable], most: float = 1.05) -> bool:
    """Whether a value of `lower` is under just one value of `upper`, or on average under `most`."""
    pairs = {pair for pair in zip(lower, upper, strict=True) if pair[0]}
    return len(pairs) <= most * len({value for value, _ in pairs})
