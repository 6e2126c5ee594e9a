"""Reading rows that each hold one node, which its level or its code's digits put in its place."""

from collections.abc import Sequence
from itertools import pairwise

from hierloss._settings import TaxonomyOptions
from hierloss._tables.spelling import quote
from hierloss._taxonomies.builders import Branches, Links
from hierloss._taxonomies.cells import UncodedRows, joined_titles, plain_titles, row_texts
from hierloss._taxonomies.codes import (
    Parents,
    code_parents,
    first_without_zero,
    many_nest,
    nest_by_design,
    orphans,
)
from hierloss._taxonomies.grid import Grid
from hierloss._taxonomies.spec import INDENT, Reading, Spec, line_ranges, option
from hierloss._taxonomies.words import are_row_numbers, bare_code, is_code, is_sentence


def level_ranks(cells: Sequence[str]) -> dict[str, int]:
    """Each level's place from the top: by its number or, for words, by where it first appears."""
    levels = list(dict.fromkeys(filter(None, cells)))
    if all(map(str.isdecimal, levels)):
        levels.sort(key=int)
    return {level: at for at, level in enumerate(levels)}


def read_codes(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A code on each row, perhaps with a title. Rows without one may head the top codes that follow them."""
    codes, titles = _codes(grid, spec), plain_titles(grid, spec)
    titles, wrapped = joined_titles(grid.lines, codes, titles)
    parents = code_parents(codes)
    if options.kind is None:
        _check_digits(codes, parents, grid.lines)
    texts = [" ".join(filter(None, row)) for row in zip(grid[spec.code], titles, strict=True)]
    written = [row for row, text in enumerate(texts) if text]
    headings = [a for a, b in pairwise(written) if not codes[a] and codes[b] and not parents[codes[b]]]
    if len(headings) < 2 or any(codes[: headings[0]]) or any(is_sentence(texts[row]) for row in headings):
        headings = []
    links, uncoded, heading, above = Links(options), UncodedRows(), None, ""
    for row, (line, code, title) in enumerate(zip(grid.lines, codes, titles, strict=True)):
        if code:
            title = title or links.titles.get(code, code)
            links.add(line, parents[code] or heading, above := code, title=title)
        elif row in headings:
            links.add(line, None, heading := texts[row], title=titles[row] or texts[row])
        else:
            uncoded.add(line, texts[row], above)
    reading = uncoded.reading(links.nodes(single_top_is_root=False), row_texts(grid, spec, codes))
    if wrapped:
        reading.remarks.append(f"Lines read as the rest of the title above them: {line_ranges(wrapped)}.")
    return reading


def _check_digits(codes: list[str], parents: Parents, lines: list[int]) -> None:
    """Refuse codes that seem to have lost zeros or parents, and sections apart from their codes."""
    accept = f"or set {option('kind', 'codes')} if they are right"
    if short := first_without_zero(list(filter(None, codes))):
        raise ValueError(
            f"line {lines[codes.index(short)]}: the codes from {quote(short)} on seem to have lost a "
            f"leading zero in a spreadsheet; format them as text and restore it, {accept}"
        )
    if lost := orphans(parents):
        raise ValueError(
            f"line {lines[codes.index(lost[0])]}: {len(lost):,} codes such as {quote(lost[0])} extend no "
            f"other, though others like them do; restore any missing rows or lost zeros, {accept}"
        )
    lettered = [code for code in parents if code.isalpha() and not parents[code]]
    childless = set(lettered) - set(parents.values())
    if 2 < len(lettered) < len(parents) / 2 and 2 * len(childless) > len(lettered):
        raise ValueError(
            f"the sections {quote(lettered[0])} to {quote(lettered[-1])} are not each followed by their "
            f"codes, so nothing tells what they hold; put each above its codes, {accept}"
        )


def read_outline(grid: Grid, spec: Spec, options: TaxonomyOptions) -> Reading:
    """A level on each row. A node is under the last row of a higher level, or where its code says."""
    cells = list(map(str, grid.indents)) if spec.level == INDENT else grid[spec.level]
    codes, titles, ranks = _codes(grid, spec), plain_titles(grid, spec), level_ranks(cells)
    levels = {row: ranks[cell] for row, cell in enumerate(cells) if cell and (codes[row] or titles[row])}
    if stray := [row for row, code in enumerate(codes) if code and row not in levels]:
        raise ValueError(f"line {grid.lines[stray[0]]}: {quote(codes[stray[0]])} has no level; give it one")
    parents = _outline_parents(levels, codes, worded=not all(map(str.isdecimal, ranks)))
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
    return uncoded.reading(tree.nodes(), row_texts(grid, spec, keys))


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
    if sorted_by_level or 2 * sum(by_order[row] == up for row, up in by_code.items()) < len(by_code):
        return by_code
    return by_order | {row: up for row, up in by_code.items() if levels[up] >= levels.get(by_order[row], 0)}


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
