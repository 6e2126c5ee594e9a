"""A taxonomy file into a `Hierarchy`, and into a few lines that say how it was read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hierloss._core.display import outline, size_of
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions
from hierloss.io import _cells
from hierloss.io._builders import checked_hierarchy
from hierloss.io._delimited import MAX_CELL, filled, long_cell
from hierloss.io._grid import Grid, find_header, grid_of, split_lines, text_rows, without_comments
from hierloss.io._kinds import find_kind
from hierloss.io._read_codes import read_codes
from hierloss.io._read_edges import read_edges, read_parents
from hierloss.io._read_json import json_grid, read_json, unwrap
from hierloss.io._read_levels import read_levels
from hierloss.io._read_newick import is_newick, read_newick
from hierloss.io._read_paths import read_paths, without_heading
from hierloss.io._source import File, Row, Source
from hierloss.io._spelling import fold, option, quote_all, tidy
from hierloss.io._tables import table_from

_READERS = {
    "paths": read_paths,
    "levels": read_levels,
    "edges": read_edges,
    "parents": read_parents,
    "codes": read_codes,
}
_MEANINGS = {
    "paths": "a path on each row",
    "levels": "a column or an indent for each level",
    "edges": "parents and their children",
    "parents": "an id and its parent's on each row",
    "codes": "codes nested by prefix",
    "json": "nested JSON",
    "newick": "a Newick tree",
}


class _Reading(NamedTuple):
    nodes: Nodes
    kind: str
    remarks: list[str]


def read_hierarchy(
    file: File,
    *,
    kind: str | None = None,
    keep_parent: str | None = None,
    internal_labels: bool = False,
    sep: str | None = None,
    columns: Sequence[str] | None = None,
    sheet: str | None = None,
    lengths: bool = True,
) -> Hierarchy:
    """The tree in a taxonomy file: text, JSON, a workbook or Parquet, compressed or not.

    Args:
        file: Its content tells its format and kind, whatever its suffix.
        kind: `"paths"`, `"levels"`, `"edges"`, `"parents"`, `"codes"`, `"json"` or `"newick"`, for a file
            that is ambiguous or is taken for another kind.
        keep_parent: Which parent a node with several keeps, the `"first"` or the `"last"` in the file.
            By default such a file is refused.
        internal_labels: Whether any node may be a label, or only the leaves.
        sep: What separates the names in a path.
        columns: The only columns to read, by their headers; levels from the top down.
        sheet: The sheet of a workbook to read.
        lengths: Whether to read edge lengths, or count every edge as 1.
    """
    options = TaxonomyOptions(kind, keep_parent, sep, columns, sheet, lengths)
    return _read(Source(file), options, internal_labels=internal_labels)[0]


def describe_taxonomy(file: File, *, internal_labels: bool = False, **options: Any) -> str:
    """How a file is read, the size and the levels of its tree, and the top of it."""
    tree, reading = _read(Source(file), TaxonomyOptions(**options), internal_labels=internal_labels)
    how = f"{file}: read as {_MEANINGS[reading.kind]} (kind {reading.kind})"
    sizes, leaves = tree.levels.bincount().tolist(), tree.levels[tree.leaves].bincount().tolist()
    table = [f"{'level':>5} {'nodes':>10} {'leaves':>10}"]
    table += [f"{j:>5} {sizes[j]:>10,} {leaves[j]:>10,}" for j in range(1, tree.height + 1)]
    return "\n".join([how, *reading.remarks, "", size_of(tree), "", *table, "", outline(tree)])


def _read(source: Source, options: TaxonomyOptions, *, internal_labels: bool) -> tuple[Hierarchy, _Reading]:
    try:
        reading = _read_nodes(source, options)
        return checked_hierarchy(reading.nodes, internal_labels=internal_labels), reading
    except ValueError as error:
        message = str(error)
        if not message.startswith((f"{source.file} ", f"{source.file},", f"{source.file}:")):
            message = f"{source.file}{',' if message.startswith('line ') else ':'} {message}"
        raise ValueError(message) from None


def _read_nodes(source: Source, options: TaxonomyOptions) -> _Reading:
    remarks = []
    if source.format == "workbook":
        name, rows = _sheet(source, options)
        grid = _grid(source, rows, options)
        remarks.append(f"Sheet: {name}")
    elif source.format != "text":
        table = table_from(source, ())
        cells = (list(map(tidy, row)) for row in table.frame.itertuples(index=False))
        grid = grid_of(list(zip(table.lines.tolist(), cells, strict=True)), table.header)
    elif options.kind == "newick" or (options.kind is None and is_newick(source)):
        return _Reading(read_newick(source, options), "newick", [])
    elif options.kind == "json" or _cells.is_json(source):
        values = [value for _, value in _cells.read_json(source)]
        value = unwrap(values[0]) if len(values) == 1 else values
        if options.kind == "json" or (table_in_json := json_grid(value)) is None:
            return _Reading(read_json(value, options), "json", [])
        grid = table_in_json
    elif source.head[0].startswith(("<?xml", "<!DOCTYPE", "<html")):
        raise ValueError("XML and HTML cannot be read; export the taxonomy as CSV, xlsx or JSON")
    else:
        grid = _grid(source, text_rows(source, options), options)

    if options.columns:
        grid = grid.select([options.columns] if isinstance(options.columns, str) else options.columns)
    if (kind := options.kind or find_kind(grid, options)) not in _READERS:
        raise ValueError(f"this is a table, so its kind cannot be {kind!r}")
    if grid.header:
        remarks.append(f"Header: {quote_all(filter(None, grid.header))}")
    if grid.skipped:
        remarks.append(f"Skipped as a title or a note: line {', '.join(map(str, grid.skipped))}")
    return _Reading(_READERS[kind](grid, options), kind, remarks)


def _grid(source: Source, rows: list[Row], options: TaxonomyOptions) -> Grid:
    if not (rows := without_comments(rows)):
        raise ValueError("there are no nodes in it")
    if len({at for _, cells in rows for at, cell in enumerate(cells) if cell.strip()}) == 1:
        rows = split_lines(rows, options)
    for line, cells in rows:
        if max(map(len, cells)) > MAX_CELL:
            raise long_cell(source, line)
        cells[:] = map(tidy, cells)
    if all(len(cells) == 1 for _, cells in rows):
        return without_heading(grid_of(rows, []), options)
    return find_header(rows, options.columns or ())


def _sheet(source: Source, options: TaxonomyOptions) -> tuple[str, list[Row]]:
    """The sheet that was asked for, or the one that holds most of the workbook's cells."""
    sheets = {
        name: [(line, list(map(_cells.cell_text, cells))) for line, cells in rows]
        for name, rows in _cells.read_sheets(source).items()
    }
    if options.sheet is None:
        sizes = {name: sum(filled(cells) for _, cells in rows) for name, rows in sheets.items()}
        names = [name for name in sheets if 2 * sizes[name] >= max(sizes.values())]
    else:
        names = [name for name in sheets if fold(name) == fold(str(options.sheet))]
    if len(names) != 1:
        raise ValueError(f"its sheets are {quote_all(sheets)}; set {option('sheet')} to the one to read")
    return names[0], sheets[names[0]]
