"""Which columns of a taxonomy are its levels, and which merely stand beside them."""

import re
from collections.abc import Collection, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

from hierloss._settings import TaxonomyOptions
from hierloss._taxonomies.grid import Column, Grid, place
from hierloss._taxonomies.spec import Level, option
from hierloss._taxonomies.words import (
    CODE,
    DEPTH,
    DESCRIPTION,
    NAME,
    NOTE,
    RANK,
    bare_code,
    is_code,
    is_date,
    language_words,
    text_kind,
    words,
)


class _Candidate(NamedTuple):
    """A possible level: a column of codes, one of names, or the two together."""

    code: Column | None
    name: Column | None

    @property
    def column(self) -> Column:
        return next(filter(None, self))

    @property
    def headed_as_level(self) -> bool:
        return any(c.says(RANK) or c.number is not None for c in filter(None, self))


def has_numbered_levels(grid: Grid) -> bool:
    """Whether columns are headed `Level 1`, `Tier 2`, `cat3` and so on."""
    return len({column.number for column in grid.columns} - {None}) > 1


def is_stepped(grid: Grid) -> bool:
    """Whether the rows start in different columns, and each holds one name, or starts with a code."""
    starts = [next(at for at, cell in enumerate(row) if cell) for row in grid.rows]
    names = {sum(bool(cell) and not is_code(cell) for cell in row) for row in grid.rows}
    if len(set(starts)) < 2:
        return names == {1} and sum(not column.full and not column.coded for column in grid.columns) > 1
    coded = sum(is_code(bare_code(row[at])) for row, at in zip(grid.rows, starts, strict=True))
    return (names == {1} or coded > 0.9 * len(grid)) and 2 * starts.count(0) < len(grid) + 2


def has_named_codes(grid: Grid) -> bool:
    """Whether there is a column of codes for each of several levels, and one of names for each."""
    chain = _chain_of_codes(grid.columns)
    return bool(chain) and all(x.name for x in chain)


def guess_levels(grid: Grid, options: TaxonomyOptions, taken: Collection[Column]) -> tuple[Level, ...]:
    """The levels from the top down, among the columns that are not `taken`."""
    if diagonal := _diagonal(grid):
        return tuple(Level(column.at, column.at + 1) for column in diagonal)
    columns = _in_language([c for c in grid.columns if c not in taken], options.language or "en")
    if not columns:
        raise ValueError(f"no column is left for the levels; leave out {option('code')} or the title")
    settled = bool(options.columns)  # which columns are levels, and their order
    if not settled and has_numbered_levels(grid) and any(c.number is not None for c in columns):
        numbered = sorted((c for c in columns if c.number is not None), key=lambda c: c.number or 0)
        settled = numbered[0].full or not any(
            c.full and c.at < numbered[0].at and c.variety < 0.2 for c in columns
        )
        columns = numbered if settled else columns
    if not options.columns:
        columns = [column for column in columns if not _is_aside(column)] or columns
    candidates = _paired(columns)
    if not settled and not all(x.name for x in candidates) and (chain := _chain_of_codes(columns)):
        named = [x.name is not None for x in chain]
        if settled := all(named) or not (any(named[:-1]) or chain[1].column.full or is_stepped(grid)):
            candidates = chain
    if any(x.name for x in candidates):  # a column of each row's own code is no level
        candidates = [x for x in candidates if x.name or x.headed_as_level or x.column.variety <= 0.9]
    if not settled:
        candidates = _nested_levels(candidates if options.kind else _from_the_top(candidates), grid)
    *upper, last = candidates
    if upper and last.code and not any(x.name for x in upper):
        last = last._replace(name=None)  # these titles serve the rows of every level
    return tuple(Level(place(code), place(name)) for code, name in (*upper, last))


def _in_language(columns: list[Column], language: str) -> list[Column]:
    """Without the translations of the columns in this language: `Name fr` beside `Name en`."""
    said = language_words(language)
    ours = [(words(c.header) - said, c.number) for c in columns if c.says(said)]

    def is_translation(column: Column) -> bool:
        tags = {word for word in words(column.header) if len(word) == 2} - said - CODE - NOTE - DEPTH
        return bool(tags) and (words(column.header) - tags, column.number) in ours

    return [column for column in columns if not is_translation(column)]


def _diagonal(grid: Grid) -> list[Column]:
    """The columns of codes, if each row's code stands at its level with its title right beside it."""
    starts = []
    for row in grid.rows:
        at = next(at for at, cell in enumerate(row) if cell)
        if is_code(row[at]) and any(row[at + 1 : at + 2]) and not is_code(row[at + 1]):
            starts.append(at)
    places = sorted(set(starts))
    overlap = any(at + 1 in places for at in places)  # one level's titles share a column with the next codes
    return [grid.columns[at] for at in places] if overlap and len(starts) > 0.9 * len(grid) else []


def _is_aside(column: Column) -> bool:
    """Whether a column holds notes, dates or links."""
    if all(is_date(cell) or cell.startswith("http") for cell in column.values):
        return True
    headed_as_level = column.says(RANK | DEPTH | CODE)
    return column.says(NOTE) and (column.prose or not headed_as_level or bool(text_kind(column.header)))


def _paired(columns: list[Column]) -> list[_Candidate]:
    """Each column of codes with a neighbour that names them. Descriptions that name none are left out."""
    candidates, rest = [], list(columns)
    while rest:
        a = rest.pop(0)
        describes = a.prose or (a.says(DESCRIPTION) and not a.says(RANK))
        if rest and _are_names_of(rest[0], a):
            candidates.append(_Candidate(a, rest.pop(0)))
        elif rest and _are_names_of(a, rest[0]) and not (rest[1:] and _are_names_of(rest[1], rest[0])):
            candidates.append(_Candidate(rest.pop(0), a))
        elif a.coded or (_is_lettered(a) and rest and rest[0].coded and not candidates):
            candidates.append(_Candidate(a, None))
        elif not (candidates and describes):
            candidates.append(_Candidate(None, a))
    return candidates


def _chain_of_codes(columns: list[Column]) -> list[_Candidate]:
    """The longest run of columns whose codes extend one another, each with the column that best names it."""
    coded = [c for c in columns if (c.coded or _is_lettered(c)) and not c.incidental]
    chains: list[list[Column]] = []
    for column in coded:
        before = (chain for chain in chains if _is_below(column, chain[-1]))
        chains.append([*max(before, key=len, default=[]), column])
    found, free = [], [column for column in columns if column not in coded]
    for codes in reversed(max(chains, key=len, default=[])):
        fits = {names: _fit_as_names(names, codes) for names in free if _are_names_of(names, codes)}
        best = max(fits, key=fits.__getitem__, default=None)
        found.append(_Candidate(codes, best))
        free = [column for column in free if column is not best]
    return found[::-1] if len(found) > 1 else []


def _is_below(lower: Column, upper: Column) -> bool:
    """Whether the codes of `lower` divide those of `upper`, and extend them unless these are letters."""
    if len(lower.values) <= len(upper.values) or not within(lower.cells, upper.cells):
        return False
    return all(up for own, up in zip(lower.cells, upper.cells, strict=True) if own) and (
        _is_lettered(upper) or _share_prefixes(lower, upper)
    )


def _fit_as_names(names: Column, codes: Column) -> tuple[float, ...]:
    """How well a column suits as the names of another's codes."""
    sizes = sorted((len(names.values), len(codes.values)))
    shared = words(names.header) & words(codes.header)
    return len(shared), round(sizes[0] / sizes[1], 1), names.says(language_words("en"))


def _is_lettered(column: Column) -> bool:
    return all(re.fullmatch("[A-Z]|[IVX]+", bare_code(cell)) for cell in column.values)


def _are_names_of(names: Column, codes: Column) -> bool:
    """Whether one column holds the names of the other's codes. A few may be spelt in two ways."""
    said, more = words(codes.header), words(names.header)
    by_header = said and said < more and more - said <= NAME | DESCRIPTION
    lettered = _is_lettered(codes) and (codes.header or min(map(len, names.values)) > 2)
    by_cells = (codes.coded or lettered) and not (names.coded or names.prose)
    if not (by_header or by_cells) or len({codes.number, names.number} - {None}) > 1:
        return False
    pairs = {(code, name) for code, name in zip(codes.cells, names.cells, strict=True) if code}
    given = {name for _, name in pairs}
    return "" not in given and len(pairs) <= 1.25 * len(codes.values) and 2 * len(given) > len(codes.values)


def _from_the_top(candidates: list[_Candidate]) -> list[_Candidate]:
    """The candidates from the fewest values to the most, if each then nests in the last; else as given."""
    ordered = sorted(candidates, key=lambda x: len(x.column.values))
    nests = all(
        a.column.full and b.column.full and within(b.column.cells, a.column.cells)
        for a, b in pairwise(ordered)
    )
    return ordered if nests else candidates


def _nested_levels(candidates: list[_Candidate], grid: Grid) -> list[_Candidate]:
    """The candidates that are levels: in the main, those that divide the branches of the ones before."""
    kept: list[_Candidate] = []
    branches = [0] * len(grid)  # of each row, by the levels so far
    headed = sum(candidate.headed_as_level for candidate in candidates) > 1
    for at, candidate in enumerate(candidates):
        column, later = candidate.column, candidates[at + 1 :]
        cells = _filled_down(column, branches)
        nodes = {pair for pair in zip(branches, cells, strict=True) if pair[1]}
        divides = len(nodes) > len({branch for branch, _ in nodes})
        # Whether its values recur under several branches.
        crosses = len(nodes) > (1.05 if candidate.code else 2) * len(column.values)
        if candidate.headed_as_level and crosses and not divides and len(grid) > 5:
            raise ValueError(
                f"the column {column.header!r} does not lie within those before it; set "
                f"{option('columns')} to the levels, from the top down"
            )
        if candidate.headed_as_level:
            says_more = column.says(NAME | DESCRIPTION) and not candidate.code
            keep = divides or not (says_more or (column.full and candidate.name is None))
        elif not divides:  # a constant, a key or a translation; but a small tree need not branch everywhere
            small = len(grid) < (6 if column.full else 20) and not crosses
            keep = not candidate.code and (small or not (kept or grid.header))
            if kept and all(candidate) and (above := kept[-1].code):
                keep = _share_prefixes(column, above) and column.values.isdisjoint(above.values)
        elif headed and later and not within(later[0].column.cells, cells, 1.5):
            keep = False
        elif candidate.name is None:  # numbers are a level only if something shows that they are codes
            neighbours = [other.column for other in (*kept[-1:], *later[:1]) if other.code]
            shows_codes = not column.full or any(_share_prefixes(column, other) for other in neighbours)
            keep = shows_codes and not crosses
        else:
            keep = not (crosses and grid.header and later and later[-1].column.variety > 0.9)
        if keep:
            kept.append(candidate)
            ids: dict[tuple[int, str], int] = {}
            branches = [ids.setdefault(pair, len(ids)) for pair in zip(branches, cells, strict=True)]
    return kept or candidates[-1:]


def _filled_down(column: Column, branches: list[int]) -> Sequence[str]:
    """The cells with omitted repeats put back, within each branch."""
    if not omits_repeats(column.cells):
        return column.cells
    cells = list(column.cells)
    for row in range(1, len(cells)):
        if not cells[row] and branches[row] == branches[row - 1]:
            cells[row] = cells[row - 1]
    return cells


def omits_repeats(cells: Sequence[str]) -> bool:
    """Whether a column leaves cells empty rather than repeat the one above."""
    repeats = sum(bool(a) and a == b for a, b in pairwise(cells))
    return not repeats or cells.count("") > 2 * repeats


def within(lower: Sequence[Hashable], upper: Sequence[str], most: float = 1.05) -> bool:
    """Whether a value of `lower` is under just one value of `upper`, or on average under `most`."""
    pairs = {pair for pair in zip(lower, upper, strict=True) if pair[0]}
    return len(pairs) <= most * len({value for value, _ in pairs})


def _share_prefixes(a: Column, b: Column) -> bool:
    """Whether, on most rows, the code in one column starts with the code in the other."""
    pairs = [(x.rstrip("0"), y.rstrip("0")) for x, y in zip(a.cells, b.cells, strict=True) if x and y]
    return sum(x.startswith(y) or y.startswith(x) for x, y in pairs) >= 0.8 * len(pairs)
