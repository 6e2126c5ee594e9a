"""Taxonomies with one column for each level, outlines among them."""

from itertools import pairwise

from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._builders import Branches
from hierloss.io._delimited import filled
from hierloss.io._grid import Column, Grid, depths
from hierloss.io._read_paths import code_column
from hierloss.io._spelling import quote_all
from hierloss.io._words import are_codes, words

Level = tuple[Column, Column | None]  # names, and perhaps their codes


def numbered_levels(grid: Grid) -> list[Column]:
    """The columns headed `Level 1`, `Tier 2`, `cat3` and so on, if there are several numbers."""
    columns = [c for c in grid.columns if c.says(_words.DEPTH | _words.RANK) and 0 <= _number(c) < 100]
    return sorted(columns, key=_number) if len(set(map(_number, columns))) > 1 else []


def has_coded_levels(grid: Grid) -> bool:
    """Whether the columns come in pairs of a code and a name, the first of which rows share."""
    columns = grid.columns
    pairs = sum(_paired(a, b) is not None for a, b in zip(columns[::2], columns[1::2], strict=False))
    return pairs > 1 and columns[0].full and columns[0].variety < 0.9


def is_outline(grid: Grid) -> bool:
    """Whether each row holds one node, in a column that tells its depth."""
    widths = set(map(filled, grid.rows))
    stepped = sum(not column.full for column in grid.columns) > 1 and not all(row[0] for row in grid.rows)
    if widths == {2} and len(grid.columns) > 2:
        pairs = [[cell for cell in row if cell] for row in grid.rows]
        return sum(c.full for c in grid.columns) < 2 and any(map(are_codes, zip(*pairs, strict=True)))
    return widths == {1} and stepped


def depth_column(grid: Grid) -> Column | None:
    """A column that gives each row's level as a number."""
    return next(
        (
            column
            for column in grid.columns
            if column.says(_words.DEPTH) and _number(column) < 0 and all(map(str.isdecimal, column.cells))
        ),
        None,
    )


def read_levels(grid: Grid, options: TaxonomyOptions) -> Nodes:
    """Each row is a path from left to right. Empty cells on the left stand for those above them."""
    if is_outline(grid) or (depth_column(grid) and not numbered_levels(grid)):
        return _read_outline(grid, options)
    levels, row_codes = _find_levels(grid, options)
    first = levels[0][0].cells
    fills_down = not any(a and a == b for a, b in pairwise(first))
    tree, above = Branches(options), [0]
    columns = [column for level in levels for column in level]
    for line, (row_code, *cells) in grid.read(row_codes, *columns):
        steps = list(zip(cells[::2], cells[1::2], strict=True))
        given = [at for at, step in enumerate(steps) if any(step)]
        start = given[0] if given and fills_down and given[0] < len(above) else 0
        if not given or given != list(range(start, given[-1] + 1)):
            raise ValueError(f"line {line}: the levels {quote_all(cells[::2])} have a gap; fill it in")
        del above[start + 1 :]
        for name, code in steps[start : given[-1] + 1]:
            above.append(tree.add(line, above[-1], name, code=code))
        tree.set_code(line, above[-1], row_code)
    return tree.respelt().nodes()


def _read_outline(grid: Grid, options: TaxonomyOptions) -> Nodes:
    if depth := depth_column(grid):
        title = grid.title_column(depth) or grid.columns[-1]
        indents = list(map(int, depth.cells))
        named = [list(cells) for _, cells in grid.read(title, code_column(grid, title, depth))]
    else:
        stepped = [column.cells for column in grid.columns if not column.full]
        indents = [next(at for at, cell in enumerate(row) if cell) for row in zip(*stepped, strict=True)]
        named = [[*filter(None, row), ""][:2] for row in grid.rows]
        if named[0][1] and are_codes(row[0] for row in named):
            named = [row[::-1] for row in named]
    tree, above = Branches(options), [0]
    for line, level, (name, code) in zip(grid.lines, depths(indents), named, strict=True):
        above[level + 1 :] = [tree.add(line, above[level], name, code=code)]
    return tree.nodes()


def _find_levels(grid: Grid, options: TaxonomyOptions) -> tuple[list[Level], Column | None]:
    """The levels from the top down, and the column that holds the code of each row's last node."""
    aside = _words.NOTE | _words.DESCRIPTION
    numbered = [] if options.columns else numbered_levels(grid)
    columns = numbered or [
        column
        for column in grid.columns
        if options.columns or not column.says(aside) or column.says(_words.RANK | _words.DEPTH | _words.CODE)
    ]
    if all(column.coded for column in columns) and not numbered:  # then descriptions are the only names
        columns = [c for c in grid.columns if c in columns or c.says(_words.DESCRIPTION)] or grid.columns
    names = [column for column in columns if not column.coded] or columns
    if len(names) < len(columns) or numbered:
        own = code_column(grid, *names)
        own = own if own and own.variety > 0.9 else None
    else:
        own = None
    rest = [column for column in columns if column is not own]
    levels: list[Level] = []
    while rest:
        column = rest.pop(0)
        if rest and (pair := _paired(column, rest[0])):
            levels.append(pair)
            rest.pop(0)
        else:
            levels.append((column, None))
    if not (numbered or options.columns or options.kind) and _runs_upwards(
        [codes or names for names, codes in levels]
    ):
        levels.reverse()
    return levels, own


def _paired(a: Column, b: Column) -> Level | None:
    """The level of two neighbouring columns, if one holds the codes of the other's names."""
    together = all(bool(x) == bool(y) for x, y in zip(a.cells, b.cells, strict=True))
    if words(b.header) - words(a.header) <= _words.NAME | _words.DESCRIPTION and words(a.header) < words(
        b.header
    ):
        return (b, a) if a.header and together and _determines(a, b) else None  # "Sector", "Sector name"
    if a.coded == b.coded or _number(a) != _number(b) or not together:
        return None
    codes, names = (a, b) if a.coded else (b, a)
    return (names, codes) if _determines(codes, names) and 2 * len(names.values) > len(codes.values) else None


def _runs_upwards(columns: list[Column]) -> bool:
    return all(
        a.full and b.full and len(a.values) > len(b.values) and _determines(a, b)
        for a, b in pairwise(columns)
    )


def _determines(a: Column, b: Column) -> bool:
    return len(set(zip(a.cells, b.cells, strict=True))) == len(set(a.cells))


def _number(column: Column) -> int:
    digits = "".join(filter(str.isdecimal, column.header))
    return int(digits) if digits else -1
