"""A taxonomy that is a table, in text, a workbook or records: its reading, and the checks of that."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import eq

from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions, as_list
from hierloss._tables import delimited
from hierloss._tables.source import MAX_CELL, Row, Source, long_cell
from hierloss._tables.spelling import fold, quote, quote_all
from hierloss._tables.table import cell_text
from hierloss._tables.workbooks import Sheet, note_on_broken, read_sheets
from hierloss._taxonomies.codes import code_parents, nest_by_design
from hierloss._taxonomies.grid import Column, Grid, indent, tidy_row
from hierloss._taxonomies.layouts import (
    read_codes,
    read_edges,
    read_levels,
    read_outline,
    read_parents,
    read_paths,
)
from hierloss._taxonomies.levels import within
from hierloss._taxonomies.lines import SPLITS, guess_delimiter, guess_header, guess_split, without_comments
from hierloss._taxonomies.roles import Roles
from hierloss._taxonomies.spec import Reading, Spec, line_ranges, option, two_readings
from hierloss._taxonomies.words import (
    DEPTH,
    NAME,
    are_codes,
    are_row_numbers,
    has_header_word,
    is_code,
    is_sentence,
)

_SYNTAX = re.compile(
    r'^(</?[A-Za-z?!][^ ]*[ >]|[{}]|\[\w+\]$|@\w+ |"[^"]*" ?[:,;@])|(="|::=|[;{]$| [.=] ?$|\w\(\))'
)


def read_text(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """A taxonomy in delimited text or plain lines, under the first way of quoting that fits."""
    sep = options.delimiter or guess_delimiter(source.head, options)
    sep = {"none": delimited.WHOLE_LINE, "tab": "\t"}.get(sep, sep)

    def read(quoting: str) -> tuple[Spec, Reading]:
        rows = list(delimited.split_rows(source, sep, quoting, guessed=not options.quoting))
        delimiter = None if sep == delimited.WHOLE_LINE else sep
        return _read_rows(source, rows, replace(spec, delimiter=delimiter, quoting=quoting), options)

    spaced = any(f'{sep} "' in line for line in source.head)  # or a quote after a space would be text
    return delimited.first_that_splits(read, sep, options.quoting, spaced=spaced)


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


def check_lines(lines: list[str]) -> None:
    """Refuse lines that nothing splits, if they are not just names or paths."""
    aligned = [line.strip() for line in lines if re.search(r"[^\s>]  +[^\s>]", line)]
    if len(lines) > 5 and 2 * len(aligned) > len(lines):
        raise ValueError(
            f"its lines seem to be columns that spaces align, as in {quote(aligned[0])}; put a tab between "
            f"the columns, or set {option('kind', 'paths')} if each line is one name or path"
        )


def check_codes(grid: Grid, spec: Spec) -> None:
    """Refuse codes such as `11E17` that a spreadsheet has taken for numbers."""
    for line, (code,) in grid.read(spec.code):
        if re.fullmatch(r"\d[.,]\d+E[-+]\d+", code):
            raise ValueError(
                f"line {line}: a spreadsheet seems to have turned a code into the number {quote(code)}; "
                f"format the codes as text and restore them, or set {option('kind', spec.kind or '')}"
            )


def check_reading(reading: Reading, spec: Spec, grid: Grid) -> None:
    """Refuse a guess that gives an unlikely tree."""
    nodes = reading.nodes
    if problem := _odd_names(nodes) or _odd_size(reading, spec, grid) or _left_out(nodes, spec, grid):
        raise ValueError(
            f"read as {spec.nesting}, {problem}. If that is right, set {option('kind', spec.kind or '')}; if "
            "not, name its columns"
        )


def _odd_names(nodes: Nodes) -> str | None:
    """What is unlikely about the nodes' names, if anything."""
    names, is_flat = (nodes.titles or nodes.keys)[1:], not any(nodes.parents)
    for texts in (names, nodes.keys[1:]):
        if found := _first_of_many(texts, 0.2, _SYNTAX.search):
            return f"its names look like the syntax of another format, as {quote(found)} does"
    if (is_flat or not nodes.titles) and (found := _first_of_many(names, 0.5, is_sentence)):
        return f"its names are sentences, such as {quote(found)}"
    if is_flat and (found := _starts_with_nested_codes(names)):
        return f"its names start with codes that nest, as {quote(found)} does"
    return None


def _odd_size(reading: Reading, spec: Spec, grid: Grid) -> str | None:
    """What is unlikely about the number of nodes for these rows, if anything."""
    size, skipped = len(reading.nodes.keys) - 1, max(len(spec.skip) - 40, 0)
    if 10 * (len(reading.unused) + skipped) >= len(grid) + skipped:
        lines = line_ranges(sorted([*reading.unused, *(spec.skip if skipped else ())]))
        return f"a tenth of the lines or more have no code or give no node: line {lines}"
    if spec.level is not None and spec.code is None and 10 * size < 9 * len(set(grid.rows)):
        return f"{len(grid):,} rows make only {size:,} nodes"
    if len(grid) >= 10 and size > 3 * len(grid) and _is_loose_guess(spec, grid):
        return f"{len(grid):,} rows make {size:,} nodes"
    return None


def _left_out(nodes: Nodes, spec: Spec, grid: Grid) -> str | None:
    """How a column that the reading does not use contradicts it, if any does."""
    untitled = sum(map(eq, nodes.keys[1:], (nodes.titles or [])[1:]))
    for column in (c for c in grid.columns if c.at not in spec.used and not c.incidental):
        name, is_names = spec.column(column.at), column.says(NAME) and not column.coded
        if is_names and 3 * untitled > len(nodes.keys) and 2 * len(column.values) > untitled:
            return f"{untitled:,} codes have no title, and {name} would be left out"
        if 1 < len(column.values) < len(grid) / 2 and _is_a_level(column, nodes, spec, grid):
            return f"{name} seems to be a level, and would be left out"
        if spec.kind == "codes" and column.says(DEPTH) and len(column.values) <= 20:
            level, parents = dict(zip(grid[spec.code], column.cells, strict=True)), _parents(nodes)
            alike = [code for code, up in parents.items() if level.get(code) and level[code] == level.get(up)]
            if 10 * len(alike) > len(grid):
                return f"{len(alike):,} nodes such as {quote(alike[0])} have the same {name} as their parent"
    return None


def _is_a_level(column: Column, nodes: Nodes, spec: Spec, grid: Grid) -> bool:
    """Whether a column groups the top nodes, or tells apart rows that give one node."""
    tops = nodes.parents.count(0) - 1
    if spec.levels:
        paths, top = [cells for _, cells in grid.read(*spec.used)], spec.levels[0]
        first = grid[top.name if top.code is None else top.code]
        groups = 2 < len(column.values) < tops / 3 and within(first, column.cells)
        return column.full and (groups or (len(grid) >= 20 and not within(paths, column.cells, 1.1)))
    if tops == len(nodes.keys) - 1 >= 20 and column.full and 2 < len(column.values) < tops / 3:
        return True  # it groups what would be a flat list
    if not (column.coded and len(column.values) < tops and column.values.isdisjoint(nodes.keys)):
        return False
    pairs = zip(column.cells, grid[spec.code], strict=True)
    return sum(bool(start) and code.startswith(start) for start, code in pairs) > 0.9 * len(grid)


def check_nesting(nodes: Nodes) -> None:
    """Refuse nested JSON or XML in which many codes stand beside those that they extend."""
    ours = _parents(nodes) if nodes.titles else {}
    digits = code_parents(ours) if are_codes(ours) and not are_row_numbers(ours) else {}
    beside = [code for code, up in digits.items() if up in ours and ours[up] == ours.get(code)]
    if 4 * len(beside) > len(ours) and nest_by_design(digits):
        raise ValueError(
            f"{len(beside):,} codes stand beside one that they extend, as {quote(beside[0])} does, so it is "
            f"unclear how they nest; save them as a table, or set {option('format')} to keep this nesting"
        )


def compare_readings(nodes: Nodes, spec: Spec, other: Nodes, other_spec: Spec, *, guessed: bool) -> list[str]:
    """A remark on the codes that another reading puts under other parents.

    A guess is refused if it leaves many of them at the top, unless a parent column says that they are there.
    """
    ours, theirs = _parents(nodes), _parents(other)
    differing = [code for code in ours if theirs.get(code) in ours and theirs[code] != ours[code]]
    if not (differing and nodes.titles and other.titles):
        return []
    tops = [code for code in differing if not ours[code]]
    if guessed and spec.parent is None and len(tops) >= max(5, len(ours) / 50):
        first = f"it is {spec.nesting}, with {quote(tops[0])} and {len(tops) - 1:,} more at the top"
        raise two_readings(first, other_spec.nesting, spec.kind or "", other_spec.kind or "")
    code = differing[0]
    return [
        f"Nodes that would have another parent if {other_spec.nesting.replace('paths', 'read as paths')}: "
        f"{len(differing):,}, such as {quote(code)} under {quote(theirs[code])}, not "
        f"{quote(ours[code]) if ours[code] else 'at the top'}."
    ]


def _parents(nodes: Nodes) -> dict[str, str]:
    """The key of each node's parent, which is empty at the top."""
    pairs = zip(nodes.keys[1:], nodes.parents[1:], strict=True)
    return {key: nodes.keys[up] if up else "" for key, up in pairs}


def _first_of_many(names: list[str], share: float, is_odd: Callable[[str], object]) -> str | None:
    """The first odd name, if more than this share are."""
    sample = names[:: len(names) // 2000 + 1]
    odd = list(filter(is_odd, sample))
    return odd[0] if len(odd) > share * len(sample) else None


def _starts_with_nested_codes(names: list[str]) -> str | None:
    """The first name whose code extends another's, if a third of them do."""
    coded = {code: name for name in names if is_code(code := name.split()[0]) and code != name}
    below = [coded[code] for code, parent in code_parents(coded).items() if parent]
    return below[0] if 3 * len(below) > len(names) else None


def _is_loose_guess(spec: Spec, grid: Grid) -> bool:
    """Whether the levels rest on no header's word, or the paths on an unusual mark."""
    levels = [column for column in grid.columns if any(column.at in level for level in spec.levels)]
    return not all(has_header_word(column.header) for column in levels) or spec.sep not in (None, ">")
