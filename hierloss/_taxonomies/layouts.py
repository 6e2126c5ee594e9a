"""Reading a table's rows once its layout is known: links to parents, outlines, or paths."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from hierloss._core.nodes import Nodes, split_path
from hierloss._settings import TaxonomyOptions
from hierloss._tables.spelling import as_number, fold, lost_zero, nearest, quote, quote_all
from hierloss._taxonomies.codes import code_parents, many_nest, nest_by_design
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.levels import omits_repeats
from hierloss._taxonomies.spec import (
    INDENT,
    Branches,
    Links,
    Reading,
    Spec,
    Text,
    edge_length,
    line_ranges,
)
from hierloss._taxonomies.words import are_row_numbers, bare_code, is_code, is_sentence

_GLUED_CAPITAL = re.compile(r"(?<=[a-z]{3})[A-Z]$")
_FOOTNOTE_SIGN = re.compile(r"(?:(?<=[^\W\d]{3})|(?<=\))) ?[*†‡¹²³⁴⁵⁶⁷⁸⁹]+$")
NO_PARENT = {"", "0", "-1", "-", "#", "null", "none", "nan", "na", "n/a", "\\n"}
_ROOT, _SECTION = -2, -1  # the levels above the first column's
_NOTHING = {"", "-", "–", "NULL"}  # in the levels below a row's last


def plain_titles(grid: Grid, spec: Spec) -> Sequence[str]:
    """The titles of coded nodes without a footnote's mark, or their own code before them."""
    titles, codes = grid[spec.title], grid[spec.code]
    if spec.code is None and not any(level.code is not None for level in spec.levels):
        return titles  # they tell the nodes apart
    bare = [
        re.sub(r"^\s*[-–:.]? ", "", title[len(code) :]) if code and title.startswith(code + " ") else title
        for code, title in zip(codes, titles, strict=True)
    ]
    if sum(a != b for a, b in zip(bare, titles, strict=True)) > 0.9 * len(titles):
        titles = bare
    glued = {match[0] for match in map(_GLUED_CAPITAL.search, titles) if match}
    if len(glued) == 1:  # as in `Crop ProductionT`
        titles = [re.sub(rf"(?<=[a-z).]) ?{min(glued)}$", "", title) for title in titles]
    return [_FOOTNOTE_SIGN.sub("", title) for title in titles]


def row_texts(grid: Grid, spec: Spec, keys: Sequence[str]) -> dict[str, list[Text]]:
    """The definitions, notes and synonyms of the rows, by the key of each row's node."""
    texts: dict[str, list[Text]] = {}
    for at, kind in spec.texts:
        for key, cell in zip(keys, grid[at], strict=True):
            if key and cell:
                texts.setdefault(key, []).append(Text(kind, cell))
    return texts


class UncodedRows:
    """The rows without a code among coded ones. Prose is a note on the node above; the rest is unused."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[str, str]] = {}  # by line: the node's key, and the text
        self._unused: list[int] = []

    def add(self, line: int, text: str, above: str) -> None:
        is_prose = is_sentence(text) or (" " in text and re.search(r"^[-–•a-z]|[.:;]$", text))
        if text and above and (is_prose or line - 1 in self._notes):
            self._notes[line] = above, text
        elif text:
            self._unused.append(line)

    def reading(self, nodes: Nodes, texts: dict[str, list[Text]], rows: Sequence[Any], above: Any) -> Reading:
        """The reading of these nodes, with the notes added to their texts."""
        for key, text in self._notes.values():
            texts.setdefault(key, []).append(Text("note", text))
        lines = line_ranges(list(self._notes))
        remarks = [f"Lines without a code, read as notes: {lines}."] if lines else []
        return Reading(nodes, texts, unused=self._unused, remarks=remarks, rows=rows, above=above)


def read_edges(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A parent and a child on each row, perhaps with a length; or a parent and all its children."""
    links, children = Links(options), set(grid[spec.title]).union(*(grid[at] for at in spec.children))
    spelt = {fold(name): name for name in children}
    for line, (parent, size, *listed) in grid.read(spec.parent, spec.length, spec.title, *spec.children):
        if spec.children and not parent:
            raise ValueError(f"line {line}: the first cell, for the parent, is empty; fill it in")
        parent = parent if parent in children else spelt.get(fold(parent), parent)
        for child in filter(None, listed if any(listed) else [parent]):
            links.add(line, parent or None, child, length=edge_length(parent and size, child, line=line))
    return Reading(links.nodes())


def read_parents(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A node on each row, with its id, its parent's id and perhaps a title."""
    owners: dict[str, set[str]] = {}  # the ids of the rows that a parent's cell can refer to
    for _, (name, code) in grid.read(spec.referred, spec.code):
        owners.setdefault(name, set()).add(code)
    loose = {fold(name): codes for name, codes in owners.items()}
    named = next((c.at for c in grid.columns if c.says("parent") and c.says("name")), None)
    links, unused = Links(options), []
    rowless: dict[str, list[int]] = {}  # parents without a row, and the lines of their children
    rows = zip(grid.read(spec.code, spec.parent, spec.length, named), plain_titles(grid, spec), strict=True)
    for (line, (code, parent, size, parent_title)), title in rows:
        if not code and parent:
            raise ValueError(
                f"line {line}: {quote(title or parent)} has no id; give it one, or remove the row"
            )
        if not code or not (title or parent or spec.title is None or is_code(code)):
            unused.append(line)
            continue
        found = parent and (owners.get(parent) or loose.get(fold(parent)))
        if found and len(found) > 1:
            raise ValueError(f"line {line}: the parent {quote(parent)} names {len(found)} nodes; give its id")
        if found or fold(parent) in NO_PARENT:
            parent = next(iter(found or [""]))
        else:
            rowless.setdefault(parent, []).append(line)
            if spec.title is not None and parent_title:
                links.titles[parent] = parent_title
        length = edge_length(parent and size, code, line=line)
        links.add(line, parent or None, code, title=title, length=length)
    if rowless and None in links.parents.values():  # the tops are marked, so these are mistakes
        (parent, lines), count = next(iter(rowless.items())), sum(map(len, rowless.values()))
        raise ValueError(
            f"line {lines[0]}: the parent {quote(parent)} has no row{_hint(parent, sorted(owners))}. Rows "
            f"without their parent: {count:,}, under {quote_all(rowless, most=5)}"
        )
    remark = f"Parents that have no row, and are taken for top nodes: {len(rowless):,}."
    remarks = [remark] if len(rowless) > 1 else []
    return Reading(links.nodes(), row_texts(grid, spec, grid[spec.code]), unused=unused, remarks=remarks)


def _hint(parent: str, ids: list[str]) -> str:
    """The end of the message on a parent without a row: the id that it may stand for, and what to do."""
    if code := next((x for x in ids if as_number(x) == as_number(parent) is not None), None):
        return f", but {code!r} has; {lost_zero(parent, code)}"
    near = nearest(parent, ids)
    return "; add one or correct it" + (f" (the nearest is {quote(near)})" if near else "")


def level_ranks(cells: Sequence[str]) -> dict[str, int]:
    """Each level's place from the top: by its number or, for words, by where it first appears."""
    levels = list(dict.fromkeys(filter(None, cells)))
    numbers = {level: int(found[0]) for level in levels if (found := re.match("[0-9]+", level))}
    if len(numbers) == len(levels):
        return {level: sorted(set(numbers.values())).index(number) for level, number in numbers.items()}
    return {level: at for at, level in enumerate(levels)}


def read_codes(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A code on each row, perhaps with a title. Top codes may have a column of sections, or headings."""
    codes, titles = _codes(grid, spec), plain_titles(grid, spec)
    parents = code_parents(codes)
    texts = [" ".join(filter(None, row)) for row in zip(grid[spec.code], titles, strict=True)]
    written = [row for row, text in enumerate(texts) if text]
    headings = [a for a, b in pairwise(written) if not codes[a] and codes[b] and not parents[codes[b]]]
    if len(headings) < 2 or any(codes[: headings[0]]) or any(is_sentence(texts[row]) for row in headings):
        headings = []
    links, uncoded, heading, above = Links(options), UncodedRows(), None, ""
    for row, (line, (section, section_title)) in enumerate(grid.read(spec.parent, spec.referred)):
        code, title, heading = codes[row], titles[row], section or heading
        if section and section not in links.parents:
            links.add(line, None, section, title=section_title or ("" if code else title))
        if section and not code:
            continue
        if code:
            title = title or links.titles.get(code, code)
            links.add(line, parents[code] or heading, above := code, title=title)
        elif row in headings:
            links.add(line, None, heading := texts[row], title=titles[row] or texts[row])
        else:
            uncoded.add(line, texts[row], above)
    nodes = links.nodes(single_top_is_root=False)
    rows = [code or section for code, section in zip(codes, grid[spec.parent], strict=True)]
    return uncoded.reading(nodes, row_texts(grid, spec, rows), rows, links.parents)


def read_outline(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A level on each row. A node is under the last row of a higher level, or where its code says."""
    cells = list(map(str, grid.indents)) if spec.level == INDENT else grid[spec.level]
    codes, titles, ranks = _codes(grid, spec), plain_titles(grid, spec), level_ranks(cells)
    levels = {row: ranks[cell] for row, cell in enumerate(cells) if cell and (codes[row] or titles[row])}
    if stray := [row for row, code in enumerate(codes) if code and row not in levels]:
        raise ValueError(f"line {grid.lines[stray[0]]}: {quote(codes[stray[0]])} has no level; give it one")
    parents = _outline_parents(levels, codes, worded=not all(x[0].isdecimal() for x in ranks))
    if lost := [row for row in levels if levels[row] and row not in parents]:
        line, name = grid.lines[lost[0]], codes[lost[0]] or titles[lost[0]]
        raise ValueError(
            f"line {line}: nothing tells the parent of {quote(name)}, as the rows are not in the order of "
            "the tree; put each below its parent, or add a parent column"
        )
    tree, nodes = Branches(options), {-1: 0}

    def node(row: int) -> int:
        if row not in nodes:
            nodes[row] = tree.add(grid.lines[row], node(parents.get(row, -1)), titles[row], code=codes[row])
        return nodes[row]

    keys = [tree.key(node(row)) if row in levels else "" for row in range(len(grid))]
    uncoded, above = UncodedRows(), ""
    for line, key, title in zip(grid.lines, keys, titles, strict=True):
        above = key or above
        uncoded.add(line, "" if key else title, above)
    rows = [nodes.get(row) for row in range(len(grid))]
    return uncoded.reading(tree.nodes(), row_texts(grid, spec, keys), rows, dict(enumerate(tree.parents)))


def _outline_parents(levels: dict[int, int], codes: list[str], *, worded: bool) -> dict[int, int]:
    """The row of each row's parent, or -1 at the top, where the rows' order or their codes tell it."""
    by_order, by_code = _by_order(levels), {}
    digits = code_parents(codes)
    if many_nest(digits) and nest_by_design(digits) and not are_row_numbers(digits):
        rows = {code: row for row, code in reversed(list(enumerate(codes)))}
        by_code = {row: rows[up] for row in levels if (up := digits.get(codes[row]))}
        # A block may hold blocks, but level 2 holds no level 2.
        by_code = {row: up for row, up in by_code.items() if levels[up] < levels[row] + worded}
    ordered = list(levels.values())
    sorted_by_level = ordered == sorted(ordered) and sum(ordered.count(x) > 1 for x in set(ordered)) > 1

    def is_above(up: int, row: int) -> bool:
        return row == up or (row in by_order and is_above(up, by_order[row]))

    astray = {row: up for row, up in by_code.items() if not is_above(up, row)}
    if sorted_by_level or 2 * len(astray) > len(by_code):
        return by_code
    # Codes that are filled with zeros say too little to overrule the order.
    return by_order | {
        row: up
        for row, up in astray.items()
        if len(codes[up]) < len(codes[row]) or ("-" in codes[up][1:-1] and levels[up] == levels[row])
    }


def _by_order(levels: dict[int, int]) -> dict[int, int]:
    """For each row the last one of a higher level, or -1."""
    above, parents = [-1], {}
    for row, level in levels.items():
        while levels.get(above[-1], -1) >= level:
            above.pop()
        parents[row] = above[-1]
        above.append(row)
    return parents


def _codes(grid: Grid, spec: Spec) -> list[str]:
    """Each row's code; empty where its cell holds a footnote or the like."""
    return [code if " " not in code or is_code(code) else "" for code in map(bare_code, grid[spec.code])]


def read_paths(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """`A > B` on each row, with or without a code; or, without a `sep`, a flat list."""
    tree, rows, unused, mark = Branches(options), [], [], spec.sep
    paths = grid[spec.title] if mark else plain_titles(grid, spec)
    for line, path, code in zip(grid.lines, paths, grid[spec.code], strict=True):
        node = 0
        if not path and not is_code(code):
            unused.append(line)
        elif mark:
            for name in split_path(path if mark == ">" else path.removeprefix(mark).removesuffix(mark), mark):
                node = tree.add(line, node, name)
            tree.set_code(line, node, code)
        else:
            node = tree.add(line, 0, path.replace(r"\>", ">"), code=code)
        rows.append(node)
    texts, above = (
        row_texts(grid, spec, [tree.key(x) for x in rows if spec.texts]),
        dict(enumerate(tree.parents)),
    )
    return Reading(tree.with_cases_merged().nodes(), texts, unused=unused, rows=rows, above=above)


def read_levels(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """Each row is a path from left to right. Empty cells on the left may stand for those above them."""
    top = spec.levels[0]
    fills_down = omits_repeats(grid[top.name if top.code is None else top.code])
    sections = {code for code in code_parents(grid[top.code]).values() if code and code.isalpha()}
    places = sorted({at for level in spec.levels for at in level if at is not None})
    tree, uncoded, ends = Branches(options), UncodedRows(), []
    above = {_ROOT: 0}  # the nodes of the last row, by level
    rows = zip(grid.read(*places), grid[spec.code], plain_titles(grid, spec), grid.rows, strict=True)
    for (line, cells), row_code, row_title, row in rows:
        steps, stray = _steps(dict(zip(places, cells, strict=True)), spec)
        title, first, last = row_title or stray, min(steps, default=0), max(steps, default=0)
        if not steps or (first == last and spec.levels[first].code is not None and not steps[first][0]):
            uncoded.add(line, max(title, *cells, key=len) or max(row, key=len), tree.key(max(above.values())))
            ends.append(0)
            continue
        has_gap = last - first >= len(steps) or (first and not (fills_down and len(above) > 1))
        if has_gap and not all(code and name for code, name in steps.values()):
            written = [max(steps.get(level, [""])) for level in range(len(spec.levels))]
            raise ValueError(f"line {line}: the levels {quote_all(written)} have a gap; fill it in")
        if first == last == 0 and steps[0][0] in sections:  # which share a column with the codes below them
            steps, first, last = {_SECTION: steps[0]}, _SECTION, _SECTION
        above = {level: node for level, node in above.items() if level < (first if fills_down else 0)}
        for level, (code, name) in steps.items():
            name = name or (title if fills_down or level == last else "")
            above[level] = tree.add(line, above[max(above)], name, code=code, again=level < last)
        tree.set_code(line, above[last], row_code)
        ends.append(above[last])
    texts = row_texts(grid, spec, [tree.key(node) for node in ends if spec.texts])
    return uncoded.reading(tree.with_cases_merged().nodes(), texts, ends, dict(enumerate(tree.parents)))


def _steps(cells: dict[int, str], spec: Spec) -> tuple[dict[int, tuple[str, str]], str]:
    """A row's code and name at each level that it has, and any title that has strayed among its codes."""
    steps: dict[int, tuple[str, str]] = {}
    stray, code_columns = "", {level.code for level in spec.levels}
    for level, (code_at, name_at) in enumerate(spec.levels):
        code = "" if code_at is None else bare_code(cells.pop(code_at, ""))
        if not is_code(code) and (" " in code or (steps and name_at is None and len(code) > 5)):
            code, stray = "", code
        is_own = name_at is not None and (code or name_at not in code_columns)
        name = cells.pop(name_at or 0, "") if is_own else ""
        if code or name:
            steps[level] = code, name
    while (
        len(steps) > 1
        and {steps[max(steps)][0].strip("0"), steps[max(steps)][1]} <= _NOTHING
        and steps[max(steps)] != ("0", "")
    ):
        del steps[max(steps)]
    return steps, stray


READERS = {
    "paths": read_paths,
    "edges": read_edges,
    "parents": read_parents,
    "codes": read_codes,
    "levels": read_levels,
    "outline": read_outline,
}
