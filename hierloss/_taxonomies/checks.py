"""Whether a reading of a table can be believed, and whether its sources of nesting agree."""

import re
from collections.abc import Callable
from operator import eq

from hierloss._core.nodes import Nodes
from hierloss._tables.spelling import quote
from hierloss._taxonomies.codes import code_parents, nest_by_design
from hierloss._taxonomies.grid import Column, Grid
from hierloss._taxonomies.levels import within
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
