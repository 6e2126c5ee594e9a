"""A taxonomy that is a table, in text, a workbook or records: its `Spec`, and its reading."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions, as_list
from hierloss._tables import delimited
from hierloss._tables.source import MAX_CELL, Row, Source, long_cell
from hierloss._tables.spelling import fold, quote, quote_all
from hierloss._tables.table import cell_text
from hierloss._tables.workbooks import Sheet, note_on_broken, read_sheets
from hierloss._taxonomies.checks import check_codes, check_lines, check_reading, compare_readings
from hierloss._taxonomies.grid import Grid, indent, tidy_row
from hierloss._taxonomies.layouts import (
    read_codes,
    read_edges,
    read_levels,
    read_outline,
    read_parents,
    read_paths,
)
from hierloss._taxonomies.lines import SPLITS, guess_delimiter, guess_header, guess_split, without_comments
from hierloss._taxonomies.roles import Roles
from hierloss._taxonomies.spec import Reading, Spec, line_ranges, option


def read_text(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """A taxonomy in delimited text or plain lines, under the first way of quoting that fits."""
    delimiter = options.delimiter or guess_delimiter(source.head, options)
    delimiter = {"none": None, "tab": "\t"}.get(delimiter or "", delimiter)
    sep, errors = delimiter or delimited.WHOLE_LINE, []
    quotings = delimited.quotings(sep)
    if any(f'{sep} "' in line for line in source.head):
        quotings.remove("double")  # which would take a quote after a space for text
    for quoting in [options.quoting] if options.quoting else quotings:
        try:
            rows = list(delimited.split_rows(source, sep, quoting, guessed=not options.quoting))
        except delimited.Misquoted as error:
            errors.append(error)
        else:
            return _read_rows(source, rows, replace(spec, delimiter=delimiter, quoting=quoting), options)
    raise ValueError(*errors[0].args)


def read_workbook(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """The sheet that was asked for, or the one with the largest tree if no other sheet rivals it."""
    sheets = read_sheets(source)
    refusal = f"its sheets are {quote_all(sheets)}; set {option('sheet')} to the one to read"
    names = [name for name in sheets if options.sheet is None or fold(name) == fold(str(options.sheet))]
    readings, errors = {}, {}
    for name in names:
        try:
            readings[name] = _read_sheet(source, sheets[name], replace(spec, sheet=name), options)
        except ValueError as error:
            errors[name] = error
    sizes = {name: sum(any(x is not None for x in row) for _, row in sheets[name].rows) for name in names}
    largest = max(names, key=sizes.__getitem__, default=None)
    if largest in errors and 10 * sum(sizes[name] for name in readings) < sizes[largest]:
        failure = errors[largest]
        raise failure if len(sheets) == 1 else ValueError(f"sheet {quote(largest)}: {failure}")
    if not readings:
        raise ValueError(refusal)

    trees = {name: reading.nodes for name, (_, reading) in readings.items()}
    nested = {name for name, nodes in trees.items() if any(nodes.parents)}
    best = max(trees, key=lambda name: (name in nested, len(trees[name].keys)))
    known, keys = set(_edges(trees[best])), set(trees[best].keys[1:])
    # Rivals are what the best tree lacks: rows of sheets that cannot be read, and edges of other trees.
    rivals = sum(keys.isdisjoint(map(cell_text, row)) for name in errors for _, row in sheets[name].rows)
    for name, nodes in trees.items():
        if name in nested or best not in nested or sizes[name] > 4 * sizes[best]:
            rivals += sum(edge not in known for edge in _edges(nodes))
    one_per_level = best not in nested and sum(bool(nodes.titles) for nodes in trees.values()) > 1
    two_editions = any(_is_other_edition(trees[best], trees[name]) for name in nested)
    if 2 * rivals >= len(known) or one_per_level or two_editions:
        raise ValueError(refusal)
    return readings[best]


def _edges(nodes: Nodes) -> list[tuple[str, str]]:
    return [(key, nodes.keys[up]) for key, up in zip(nodes.keys, nodes.parents, strict=True)]


def _is_other_edition(best: Nodes, other: Nodes) -> bool:
    """Whether another tree is at least half the size of the best, and has nodes that it lacks."""
    return 2 * len(other.keys) >= len(best.keys) and not set(other.keys) <= set(best.keys)


def read_grid(grid: Grid, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """Guess the parts that the columns play, read by them, and check what comes of it."""
    if options.columns:
        grid = grid.select(as_list(options.columns))
    roles = Roles(grid, options)
    spec = roles.spec(replace(spec, names=tuple(grid.header)))
    if options.kind is None:
        check_codes(grid, spec)
    reading = _read_by_spec(grid, spec, options)
    if options.kind is None:
        check_reading(reading, spec, grid)
    if reading.unused:
        reading.remarks.append(f"Lines that give no node: {line_ranges(reading.unused)}.")
    if spec.kind == "codes":
        uses = Counter(filter(None, grid[spec.code]))
        if repeated := [code for code in uses if uses[code] > 1]:
            reading.remarks.append(
                f"Codes on several lines, each read as one node: {len(repeated):,}, such as "
                f"{quote(repeated[0])}. A spreadsheet does that to 1.2 and 1.20 unless they are text."
            )
    for kind in roles.other_kinds(spec):
        try:
            other = roles.spec(replace(spec, level=None, levels=(), texts=()), kind)
            nodes = _read_by_spec(grid, other, options).nodes
        except ValueError:
            continue  # a source that makes no tree is no second opinion
        reading.remarks += compare_readings(reading.nodes, spec, nodes, other, guessed=options.kind is None)
    return spec, reading


def _read_by_spec(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """Read a grid as `spec` describes it."""
    readers = {"paths": read_paths, "edges": read_edges, "parents": read_parents, "codes": read_codes}
    by_level = read_levels if spec.level is None else read_outline
    return readers.get(spec.kind or "", by_level)(grid, spec, options)


def _read_sheet(source: Source, sheet: Sheet, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    rows = [(line, list(map(cell_text, cells))) for line, cells in sheet.rows]
    spec, reading = _read_rows(source, rows, spec, options)
    nesting = {spec.code, spec.parent, spec.level, *(at for level in spec.levels for at in level)}
    if broken := [what for (_, at), what in sheet.broken.items() if at in nesting]:
        raise ValueError(f"the cell {broken[0]} has no value, and the tree depends on it; fill it in")
    reading.remarks += note_on_broken(list(sheet.broken.values()))
    return spec, reading


def _read_rows(
    source: Source, rows: Sequence[Row], spec: Spec, options: TaxonomyOptions
) -> tuple[Spec, Reading]:
    """Read a file's raw rows: drop comments, split rows of one cell, and set the header and titles aside."""
    given = set(options.skipped_lines)
    if not (rows := without_comments([row for row in rows if row[0] not in given])):
        raise ValueError("there are no nodes in it")
    if long := [line for line, cells in rows if max(map(len, cells)) > MAX_CELL]:
        raise long_cell(source.file, long[0])
    split = None
    if len({at for _, cells in rows for at, cell in enumerate(cells) if cell.strip()}) == 1:
        texts = [max(cells, key=lambda cell: len(cell.strip())) for _, cells in rows]
        split = options.split or guess_split(texts, options)
        if split is None and options.kind is None:
            check_lines(texts)
        rows = list(zip((line for line, _ in rows), SPLITS[split or "none"](texts), strict=True))

    tidied = [(line, cells) for line, raw in rows if (cells := tidy_row(raw))]
    named = [*as_list(options.columns), options.code, options.title, options.parent, options.level]
    indents = [indent(cells[0]) for _, cells in rows[:2]]
    if split == "outline" and options.header is None and indents[-1] > indents[0]:
        options = replace(options, header=0)  # the first line has children
    header, skip = guess_header(tidied, options, [str(x) for x in named if x and not str(x).isdecimal()])
    left_out = {header, *skip}
    grid = Grid.of([row for row in rows if row[0] not in left_out], dict(rows).get(header, []))
    spec = replace(spec, split=split, header=header, skip=tuple(sorted({*skip, *given})))
    return read_grid(grid, spec, options)
