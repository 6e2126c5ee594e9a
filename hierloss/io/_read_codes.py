"""Taxonomies whose codes nest: `01` holds `011`, `1.2` holds `1.2.10`, `31-33` holds `321`."""

import re
from collections.abc import Sequence
from itertools import pairwise

from hierloss._core.nodes import Nodes
from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._builders import Links
from hierloss.io._grid import Column, Grid
from hierloss.io._spelling import option, quote
from hierloss.io._words import are_row_numbers, is_code

Parents = dict[str, str | None]
_MARK = re.compile(r"[-._/: ]")
_RANGE = re.compile(r"([A-Z]?[0-9][0-9A-Z]*) ?[-–] ?([A-Z]?[0-9][0-9A-Z]*)")


def nested_column(grid: Grid) -> Column | None:
    """The column in which many codes extend another, if there is one."""
    shares = {
        column: _nested_share(code_parents(column.cells))
        for column in grid.columns
        if column.coded and column.variety > 0.7 and not are_row_numbers(column.values)
    }
    return max((column for column in shares if shares[column] >= 0.3), key=shares.__getitem__, default=None)


def read_codes(grid: Grid, options: TaxonomyOptions) -> Nodes:
    """A code on each row, perhaps with a title. Its parent is the longest code that it extends."""
    codes = nested_column(grid) or max(grid.columns, key=lambda c: (c.says(_words.CODE), c.coded))
    if options.kind is None and (short := _without_its_zero(list(filter(None, codes.cells)))):
        raise ValueError(
            f"line {grid.lines[codes.cells.index(short)]}: the codes from {quote(short)} on seem to have "
            "lost a leading zero in a spreadsheet; format them as text and restore it, or set "
            f"{option('kind', 'codes')} if they are right"
        )
    links, parents = Links(options), code_parents(codes.cells)
    for line, (code, title) in grid.read(codes, grid.title_column(codes)):
        if not code or (" " in code and not is_code(code) and not _RANGE.fullmatch(code)):
            raise ValueError(
                f"line {line}: {quote(code or title)} has no code; give it one, or remove the row"
            )
        links.add(line, parents[code], code, title=title or ("" if code in links.titles else code))
    return links.nodes(single_top_is_root=False)


def code_parents(cells: Sequence[str]) -> Parents:
    """The parent of each code.

    >>> code_parents(["31-33", "321", "3211"])
    {'31-33': None, '321': '31-33', '3211': '321'}
    """
    codes = list(dict.fromkeys(filter(None, cells)))
    ranges = _ranges(codes)
    plain = [code for code in codes if code not in ranges]
    steps = _steps(plain)
    parents = _by_prefix(steps)
    if _nested_share(parents) < 0.3 and not ranges:
        parents = max(parents, *(_by_prefix(bare) for bare in _unpadded(steps)), key=_nested_share)
    for code in codes:
        if ranges and parents.get(code) is None:
            first, last = ranges.get(code, (code, code))
            around = [
                other
                for other, (low, high) in ranges.items()
                if low <= first and last[: len(high)] <= high and ranges.get(code) != (low, high)
            ]
            innermost = sorted(around, key=lambda other: ranges[other][1])
            parents[code] = max(innermost, key=lambda other: ranges[other][0], default=None)
    return _under_letters({code: parents[code] for code in codes})


def _nested_share(parents: Parents) -> float:
    return sum(parent is not None for parent in parents.values()) / max(len(parents), 1)


def _ranges(codes: list[str]) -> dict[str, tuple[str, str]]:
    """The codes such as `31-33` and `A00-A09`, unless the dash only joins a code to its parent's."""
    matches = filter(None, map(_RANGE.fullmatch, codes))
    ranges = {match[0]: (match[1], match[2]) for match in matches if len(match[1]) == len(match[2])}
    known = set(codes)
    joins = any(low > high or (low.isdigit() and low in known) for low, high in ranges.values())
    return {} if joins or len(ranges) == len(codes) else ranges


def _steps(codes: list[str]) -> dict[str, Sequence[str]]:
    """Each code as the steps that lead to it: numbers in `1.10`, but characters in `01.11`."""
    parts = {code: tuple(filter(None, _MARK.split(code))) for code in codes}
    marked = [split for split in parts.values() if len(split) > 1]
    known = set(marked)
    tens = [split for split in marked if re.fullmatch("[1-9][0-9]{1,5}", split[-1])]
    counts_on = tens and all((*split[:-1], str(int(split[-1]) - 1)) in known for split in tens)
    widths = {len(split[0]) for split in marked}
    if counts_on or len(widths) > 1 or widths == {1} or any(code.count(".") > 1 for code in codes):
        return dict(parts)
    return {code: "".join(split) for code, split in parts.items()}


def _unpadded(steps: dict[str, Sequence[str]]) -> list[dict[str, Sequence[str]]]:
    """The steps without the zeros that fill codes such as `11-1000`, in pairs first where that fits."""
    readings = []
    in_pairs = all(isinstance(s, str) and c.isdigit() and len(s) in (6, 8, 10) for c, s in steps.items())
    for size in (2, 1) if in_pairs else (1,):
        bare = {}
        for code, kept in steps.items():
            while len(kept) > size and not "".join(kept[-size:]).strip("0"):
                kept = kept[:-size]
            bare[code] = kept
        known = set(bare.values())
        if size == 2 and all(len(kept) == 2 or kept[:-2] in known for kept in known):
            return [bare]
        readings.append(bare)
    return readings[-1:]


def _by_prefix(steps: dict[str, Sequence[str]]) -> Parents:
    owners = {own: code for code, own in sorted(steps.items())}
    return {
        code: next((owners[own[:end]] for end in range(len(own) - 1, 0, -1) if own[:end] in owners), None)
        for code, own in steps.items()
    }


def _under_letters(parents: Parents) -> Parents:
    """Put numbered tops under the lettered section that precedes them, if every section has some."""
    tops = [code for code, parent in parents.items() if parent is None]
    lettered = "".join("L" if code.isalpha() else "n" for code in tops)
    if re.fullmatch("(Ln+)+", lettered) and not any(map(str.isalpha, filter(None, parents.values()))):
        for code in tops:
            if code.isalpha():
                section = code
            else:
                parents[code] = section
    return parents


def _without_its_zero(codes: list[str]) -> str | None:
    """The first code, if the list is in order only once its opening run has a zero put in front."""
    falls = [at for at, (a, b) in enumerate(pairwise(codes), 1) if a > b]
    if len(falls) != 1 or not all(code.isdigit() and code[0] != "0" for code in codes):
        return None
    short, rest = ({len(code) for code in part} for part in (codes[: falls[0]], codes[falls[0] :]))
    return codes[0] if len(short) > 1 and {length + 1 for length in short} == rest else None
