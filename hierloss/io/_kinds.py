"""Which kind of taxonomy a grid of cells is."""

from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._grid import Grid
from hierloss.io._read_codes import nested_column
from hierloss.io._read_edges import length_column, parent_columns
from hierloss.io._read_levels import depth_column, has_coded_levels, is_outline, numbered_levels
from hierloss.io._read_paths import path_column
from hierloss.io._spelling import option
from hierloss.io._words import are_codes, words


def find_kind(grid: Grid, options: TaxonomyOptions) -> str:
    """The kind of taxonomy, from the header's words if they are plain and otherwise from the cells."""
    columns = grid.columns
    if len(columns) == 1:
        return "codes" if not path_column(grid, options) and nested_column(grid) else "paths"
    pair = len(columns) - (length_column(grid) is not None) == 2
    if any("grandparent" in words(column.header) for column in columns):
        return "levels"
    if any(column.says(_words.PARENT) for column in columns) and not options.sep:
        lists_children = columns[0].says(_words.PARENT) and not all(column.header for column in columns)
        return "edges" if pair or lists_children else "parents"
    if paths := path_column(grid, options):
        column, mark = paths  # a few titles may hold a > of their own
        few = 4 * sum(mark in cell for cell in column.cells) <= len(grid.rows)
        if options.sep or not (few and (nested_column(grid) or parent_columns(grid))):
            return "paths"
    if numbered_levels(grid) or is_outline(grid) or has_coded_levels(grid):
        return "levels"
    return _kind_of_pairs(grid, options) if pair else _kind_of_wide_rows(grid, options)


def _kind_of_pairs(grid: Grid, options: TaxonomyOptions) -> str:
    if depth_column(grid):
        return "codes" if nested_column(grid) else "levels"
    a, b = grid.columns[:2]
    edges = [(x, y) for x, y in zip(a.cells, b.cells, strict=True) if x != y]
    linked = ({x for x, _ in edges} & {y for _, y in edges}) - {""}
    if a.says(_words.RANK) and b.says(_words.RANK) and a.coded == b.coded:
        return "edges" if 2 * len(linked) >= min(len(a.values), len(b.values)) else "levels"
    if linked or len(grid.columns) > 2:
        return "edges"
    if a.coded != b.coded and nested_column(grid):
        return "codes"
    if a.coded != b.coded and min(a.variety, b.variety) > 0.8:
        return "paths"  # each with its code, and perhaps all at one level
    return "levels" if a.cells[0] and not a.full else "edges"


def _kind_of_wide_rows(grid: Grid, options: TaxonomyOptions) -> str:
    first = grid.columns[0]
    later = [cell for row in grid.rows for cell in row[1:]]
    linked = first.values.intersection(cell for row in grid.rows for cell in row[1:] if cell != row[0])
    lists = first.variety == 1 and "" not in later and are_codes(first.cells) == are_codes(later)
    if lists and linked and len(set(later)) == len(later):
        return "edges"
    nested, linking = nested_column(grid), parent_columns(grid)
    if linking and not (nested and nested is not linking[1] and all(len(v) == 1 for v in linking[0].values)):
        return "parents"  # unless its "parents" are levels that happen to be row numbers too
    if nested:
        return "codes"
    if lists and 2 * len(linked) >= len(first.values):
        return "edges"
    if lists and not grid.header and all(column.variety == 1 or not column.full for column in grid.columns):
        raise ValueError(
            "each row could be a path from the top down, or a parent and all its children; set "
            f"{option('kind', 'levels', 'edges')} for the one or the other"
        )
    return "levels"
