"""A taxonomy that is a table, in text, a workbook or records: the first reading that accounts for it."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions, as_list
from hierloss._tables import delimited
from hierloss._tables.source import MAX_CELL, Row, Source, long_cell
from hierloss._tables.spelling import fold, quote, quote_all
from hierloss._tables.table import cell_text
from hierloss._tables.workbooks import Sheet, note_on_broken, read_sheets
from hierloss._taxonomies import evidence, layouts
from hierloss._taxonomies.grid import Grid, indent, tidy_row
from hierloss._taxonomies.lines import SPLITS, guess_delimiter, guess_header, guess_split, without_comments
from hierloss._taxonomies.roles import Roles
from hierloss._taxonomies.spec import Choice, Doubt, Reading, Spec, line_ranges, option
from hierloss._taxonomies.words import text_kind


def read_text(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """A taxonomy in delimited text or plain lines, under the first way of quoting that fits."""
    sep = options.delimiter or guess_delimiter(source.head, options)
    sep = {"none": delimited.WHOLE_LINE, "tab": "\t"}.get(sep, sep)

    def read(quoting: str) -> tuple[Spec, Reading]:
        rows = list(delimited.split_rows(source, sep, quoting, guessed=not options.quoting))
        delimiter = None if sep == delimited.WHOLE_LINE else sep
        return _read_rows(source, rows, replace(spec, delimiter=delimiter, quoting=quoting), options)

    return delimited.first_that_splits(read, source, sep, options.quoting)


def read_workbook(source: Source, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """The sheet that was asked for, or the one with the largest tree if no other sheet rivals it."""
    sheets = read_sheets(source)
    refusal = f"its sheets are {quote_all(sheets)}; set {option('sheet')} to the one to read"
    names = [
        name for name in sheets if options.sheet in (None, "*") or fold(name) == fold(str(options.sheet))
    ]
    if len(names) < 2:
        if not names:
            raise ValueError(refusal)
        return _read_sheet(source, sheets[names[0]], replace(spec, sheet=names[0]), options)
    found, failures = {}, {}
    for name in names:
        try:
            found[name] = _read_sheet(source, sheets[name], replace(spec, sheet=name), options)
        except ValueError as error:
            failures[name] = f". Sheet {quote(name)}: {error}"
    trees = {name: reading.nodes for name, (_, reading) in found.items()}
    nested = [name for name in trees if any(trees[name].parents)]
    names.sort(key=lambda name: -len(sheets[name].rows))
    large = [name for name in names if 10 * len(sheets[name].rows) > len(sheets[names[0]].rows)]
    refusal += "".join([failures[name] for name in large if name in failures][:1])
    parts = [name for name in trees if trees[name].titles or name in nested]
    if options.sheet == "*" or (parts[1:] and not nested):  # flat lists may be a sheet for each level
        with suppress(ValueError):
            joined = _joined([trees[name] for name in parts], spec)
            if any(joined[1].nodes.parents) and set(large) <= set(parts):
                joined[1].texts = {key: x for name in parts for key, x in found[name][1].texts.items()}
                return joined
        raise ValueError(f"together its sheets make no tree; {refusal}")
    best = max(nested or trees, key=lambda name: len(trees[name].keys), default=None)
    known = set(trees[best].keys[1:]) if best else set()

    def is_rival(name: str) -> bool:
        """Whether a sheet is another edition, or has many rows that the best tree lacks."""
        if name in nested:
            new = set(trees[name].keys[1:]) - known
            return len(new) > (0 if 2 * len(trees[name].keys) > len(known) else len(known) / 10)
        rows = [set(tidy_row(list(map(cell_text, row)))) - {""} for _, row in sheets[name].rows]
        most = 4 * len(known) if name in trees and nested else len(known) / 2  # a flat list may be an index
        return sum(bool(row) and known.isdisjoint(row) for row in rows) > most

    others = [name for name in names if name != best]
    if not best or any(map(is_rival, others)):
        choices = [
            Choice({"sheet": x}, f"the sheet {quote(x)}") for x in sorted(large, key=lambda x: x != best)
        ]
        keys = [key for name in nested for key in trees[name].keys[1:]]
        if nested[1:] and len(keys) == len(set(keys)):  # a sheet for each branch
            choices.insert(0, Choice({"sheet": "*"}, "all the sheets together"))
        raise Doubt(refusal, choices)
    found[best][1].others += [{"sheet": name} for name in others]
    return found[best]


def _joined(trees: list[Nodes], spec: Spec) -> tuple[Spec, Reading]:
    """The nodes of several sheets as one table."""
    rows = [
        [key, (tree.titles or tree.keys)[node], tree.keys[tree.parents[node]] if node else ""]
        for tree in trees
        for node, key in enumerate(tree.keys)
    ]
    grid = Grid.of(list(enumerate(rows)), ["code", "title", "parent"])
    return read_grid(grid, replace(spec, sheet="*"), TaxonomyOptions())


def read_grid(grid: Grid, base: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    """The first reading that is not ruled out; or a `Doubt`, if it or one before it is open to one."""
    if options.columns:
        roles = [x for x in (options.code, options.title, options.parent, options.level) if x is not None]
        grid = grid.select([*as_list(options.columns), *roles])
    # The readings to offer. A flawed one leaves out a column that looks like a level.
    doubtful, flawed = list[Choice](), list[Choice]()
    failures, is_faulty = list[str](), False  # why others are not, and whether the file itself is at fault
    for spec in Roles(grid, replace(base, names=tuple(grid.header)), options).proposals():
        if options.kind:
            return _read_by_spec(grid, spec, options)
        try:
            evidence.check_codes(grid, spec)
            spec, reading = _read_by_spec(grid, spec, options)
        except ValueError as error:
            if doubtful or spec.doubt:  # a weak guess may well fail
                continue
            failure = f"{error}. It was read as {spec.nesting}"
            if spec.kind in ("edges", "parents"):
                raise ValueError(failure) from None
            failures.append(failure)
            is_faulty = True
            continue
        if loss := evidence.why_ruled_out(reading, spec, grid):
            if not spec.doubt:
                failures.append(f"read as {spec.nesting}, {loss}; mend that, or set {option('kind')}")
            continue
        flaw, doubt = evidence.unused_column(reading, spec, grid), spec.doubt
        is_flat = not any(reading.nodes.parents)
        if spec.kind == "codes" and not evidence.has_second_sign(reading):
            doubt = doubt or "nothing but the look of the codes says so"
        if is_flat and (flawed or failures):
            doubt = doubt or "it seems to nest"
        if not (flaw or doubt or doubtful or is_faulty):
            return spec, reading
        is_coded_list = is_flat and spec.code is not None and len(grid.columns) < 4
        if flaw and is_coded_list and doubtful:  # the likeliest, if what is left out is no level
            doubtful.insert(1, Choice(spec.options, spec.nesting, flaw))
        elif flaw and not is_flat:
            flawed.append(Choice(spec.options, spec.nesting, flaw))
        elif not (flaw or (doubt and failures)):
            doubtful.append(Choice(spec.options, spec.nesting, doubt, by_look=spec.kind == "codes"))
    if failures:
        raise Doubt(failures[0], doubtful, is_final=is_faulty)
    advice = "" if doubtful or flawed else f"; keep one row for each node, or set {option('kind')}"
    raise Doubt(f"it is unclear how it nests{advice}", doubtful + flawed)


def _read_by_spec(grid: Grid, spec: Spec, options: TaxonomyOptions) -> tuple[Spec, Reading]:
    rest = [column for column in grid.columns if column.at not in spec.used]
    texts = [(column.at, text_kind(column.header)) for column in rest if not column.coded]
    spec = replace(spec, texts=tuple((at, kind) for at, kind in texts if kind))
    reading = layouts.READERS["outline" if spec.level is not None else str(spec.kind)](grid, spec, options)
    if reading.unused:
        reading.remarks.append(f"Lines that give no node: {line_ranges(reading.unused)}.")
    reading.remarks += [] if spec.kind == "codes" else evidence.remark_on_digits(reading)
    uses = Counter(filter(None, grid[spec.code]) if spec.kind == "codes" else ())
    if repeated := [code for code in uses if uses[code] > 1]:
        reading.remarks.append(
            f"Codes on several lines, each read as one node: {len(repeated):,}, such as "
            f"{quote(repeated[0])}. A spreadsheet does that to 1.2 and 1.20 unless they are text."
        )
    for column in grid.columns:
        role = "code" if column.coded else "title"
        if column.variety > 0.5 and column.at != getattr(spec, role) and getattr(options, role) is None:
            reading.others.append({role: spec.option_for(column.at)})
    return spec, reading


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
