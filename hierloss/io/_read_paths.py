"""Taxonomies with a path in one cell of each row."""

from hierloss._core.nodes import Nodes
from hierloss._core.paths import split_path
from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._builders import Branches
from hierloss.io._grid import Column, Grid, path_mark
from hierloss.io._words import are_row_numbers, only_header_words


def path_column(grid: Grid, options: TaxonomyOptions, *, unusual: bool = False) -> tuple[Column, str] | None:
    """The column of paths and the mark between their names, if there is one."""
    found = []
    for column in grid.columns:
        if options.sep:
            mark = options.sep if any(options.sep in cell for cell in column.values) else None
        else:
            mark = path_mark(column.cells, unusual=unusual or column.says(_words.PATH))
        if mark and 2 * column.cells.count("") < len(column.cells):
            found.append((column, mark))
    return max(found, key=lambda pair: (pair[1] == ">", not pair[0].coded), default=None)


def code_column(grid: Grid, *taken: Column) -> Column | None:
    """The column that gives each row's node a code of its own, if there is one."""
    distinct_rows = len(set(zip(*(column.cells for column in taken), strict=True)))
    coded = [
        column
        for column in grid.columns
        if column not in taken
        and column.coded
        and len(column.values) > 0.7 * distinct_rows
        and (column.says(_words.CODE) or not column.says(_words.NOTE | _words.DEPTH | _words.PARENT))
    ]
    return max(coded, key=lambda c: (c.says(_words.CODE), not are_row_numbers(c.values)), default=None)


def read_paths(grid: Grid, options: TaxonomyOptions) -> Nodes:
    """`A > B` on each row, with or without a code. Rows without any separator are a flat list."""
    column, mark = path_column(grid, options, unusual=options.kind is None) or (
        grid.title_column() or grid.columns[-1],
        options.sep or ">",
    )
    tree = Branches(options)
    for line, (path, code) in grid.read(column, code_column(grid, column)):
        node = 0
        for name in split_path(path if mark == ">" else path.removeprefix(mark).removesuffix(mark), mark):
            node = tree.add(line, node, name)
        tree.set_code(line, node, code)
    return tree.respelt().nodes()


def without_heading(grid: Grid, options: TaxonomyOptions) -> Grid:
    """A single column without its header, or a title that an empty line sets apart."""
    cells, lines = grid.columns[0].cells, grid.lines
    mark = options.sep or path_mark(cells, unusual=True) or ">"
    tops = [split_path(cell, mark)[0] for cell in cells]
    start = 0
    for at, cell in enumerate(cells[: min(5, len(cells) - 1)]):
        if mark in cell or tops.count(cell) > 1:
            break
        only_gap = lines[at + 1] > lines[at] + 1 and lines[-1] - lines[at + 1] == len(lines) - at - 2
        if only_gap or (at == start and only_header_words(cell)):
            start = at + 1
    return Grid(lines[start:], grid.rows[start:], [], [*grid.skipped, *lines[:start]]) if start else grid
