"""Which row of a taxonomy is its header, and which rows are titles and footnotes around it."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest

from hierloss._core.paths import split_path
from hierloss._settings import TaxonomyOptions
from hierloss._tables.delimited import filled
from hierloss._tables.source import Row
from hierloss._tables.spelling import fold
from hierloss._taxonomies.lines import path_mark
from hierloss._taxonomies.vocabulary import CODE, NAME, PATH, has_header_word, only_header_words, words
from hierloss._taxonomies.words import are_codes, bare_code, is_code, is_number, is_sentence

_MAX_TITLE_ROWS = 100
_YEAR = re.compile(r"\b(19|20)\d\d\b")
_REMARK = re.compile(r"(?i)(source|note|quelle|fuente|fonte|legend)s? ?:|copyright|[©*†¹]|\(?\d\) ")
_LIST_HEADERS = CODE | NAME | PATH | {"category", "categories"}


def guess_header(rows: list[Row], options: TaxonomyOptions, expect: Sequence[str]) -> tuple[int, list[int]]:
    """The line of the header, or 0 for none, and the lines of titles, footnotes and repeats of the header.

    The rows must be tidy. `expect` holds the column names that the options give.
    """
    lines, cells = [line for line, _ in rows], [row for _, row in rows]
    wanted = set(map(fold, expect))
    named = [at for at, row in enumerate(cells[:_MAX_TITLE_ROWS]) if wanted and wanted <= set(map(fold, row))]
    at: int | None
    if options.header == 0:
        at, start = None, 0
    elif options.header:
        if options.header not in lines:
            raise ValueError(f"the header cannot be on line {options.header}, which holds nothing")
        at, start = lines.index(options.header), lines.index(options.header) + 1
    elif named:
        at, start = named[0], named[0] + 1
    elif all(filled(row) == 1 for row in cells) and len(set(map(len, cells))) == 1:
        at, start = _header_of_list(lines, [row[-1] for row in cells], options)
    else:
        at, start = _header_of_codes(lines, cells) or _header_of_names(lines, cells)
    skipped = [line for index, line in enumerate(lines[:start]) if index != at] + _footer(rows[start:])
    if at is None:
        return 0, skipped
    # A printed table has its header on each page.
    repeats = [line for line, row in rows[start:] if row == cells[at] and len(row) > 1]
    return lines[at], sorted({*skipped, *repeats})


def _header_of_list(lines: list[int], cells: list[str], options: TaxonomyOptions) -> tuple[int | None, int]:
    """The index of a single column's header, if any, and first node. A doubtful first row is a node."""
    mark = options.sep or path_mark(cells, unusual=True)
    tops, at, start = [split_path(cell, mark or ">")[0] for cell in cells], None, 0
    coded = are_codes(cells[1:])
    for index, cell in enumerate(cells[: min(5, len(cells) - 1)]):
        if (mark or ">") in cell or tops.count(cell) > 1:
            break
        says_header = only_header_words(cell) and (mark or words(cell) & _LIST_HEADERS)
        if _is_title(lines, cells, index):
            start = index + 1
        elif index == start and (says_header or (coded and not is_code(cell))):
            at, start = index, index + 1
    return at, start


def _is_title(lines: list[int], cells: list[str], index: int) -> bool:
    """Whether a cell is the file's title: above the only gap, or above any if a year or a header marks it."""
    only_gap = lines[-1] - lines[index + 1] == len(lines) - index - 2
    marked = _YEAR.search(cells[index]) or cells[index + 1].lower() in _LIST_HEADERS
    return lines[index + 1] > lines[index] + 1 and bool(only_gap or marked)


def _header_of_codes(lines: list[int], cells: list[list[str]]) -> tuple[int | None, int] | None:
    """The index of the header, if any, and of the first coded row; `None` if few rows have a code."""
    sample = cells[:2000]
    shapes = [Counter(map(_shape, filter(None, column))) for column in zip_longest(*sample, fillvalue="")]
    coded = [
        at for at, uses in enumerate(shapes) if 2 * sum(n for x, n in uses.items() if "9" in x) > uses.total()
    ]
    if 3 * sum(any(at < len(row) and row[at] for at in coded) for row in sample) < len(sample):
        return None
    uses = Counter(cell for row in sample if any(map(_shape, row)) for cell in set(row))  # in coded rows
    mostly_wide = 2 * sum(filled(row) > 1 for row in sample) > len(sample)

    def is_node(index: int) -> bool:
        row = cells[index]
        given = [cell for cell in row if cell]
        is_year = _YEAR.fullmatch(given[0]) and lines[index] + 1 not in lines[index:][:2]
        if (len(given) == 1 and mostly_wide) or (is_year and index == 0):
            return False
        shared = any(uses[cell] > any(map(_shape, row)) for cell in given) and row not in cells[index + 1 :]
        if all(map(only_header_words, given)) and not (shared and any(map(str.isdigit, "".join(given)))):
            return False
        codes = [(at, bare_code(cell)) for at, cell in enumerate(row) if not only_header_words(cell)]
        if sum(code != row[at] for at, code in codes) > 1 and not shared:  # as in `Stufe 1`, `Stufe 2`
            return False
        below = tuple(x[:2] for after in cells[index + 1 : index + 2] for x in after if x[:2].isdecimal())
        return (shared and not any(map(has_header_word, given))) or any(
            is_number(code) or len(code) == 1 or shapes[at][_shape(code)] > 1 or code.startswith(below)
            for at, code in codes
            if is_code(code)
        )

    start = next((index for index in range(min(len(cells), _MAX_TITLE_ROWS)) if is_node(index)), 0)
    scores = {at: (sum(map(has_header_word, row)), filled(row)) for at, row in enumerate(cells[:start])}
    at = max((at for at in scores if scores[at][1] > 1), key=scores.__getitem__, default=None)
    if at is None:
        return None, start
    # Below the header, a row of several words is its second line; any other heads the codes that follow.
    headings = (
        index
        for index in range(at + 1, start)
        if filled(cells[index]) < 3 and not all(map(has_header_word, filter(None, cells[index])))
    )
    return at, next(headings, start)


def _shape(cell: str) -> str:
    """The form of a code: `A01.1` gives `A9.9`. It is empty for a cell that is no code."""
    code = bare_code(cell)
    return re.sub("[0-9]+", "9", re.sub("[A-Za-z]", "A", code)) if is_code(code) else ""


def _header_of_names(lines: list[int], cells: list[list[str]]) -> tuple[int | None, int]:
    """The index of the header, if any, and first node. A header has typical words, or cells of its own."""
    uses = Counter(cell for row in cells for cell in set(row) if cell)
    alone = [all(uses[cell] == 1 for cell in row if cell) for row in cells]  # shares no cell with another row
    best, at = 0, None
    for index, row in enumerate(cells[:_MAX_TITLE_ROWS]):
        given, score = [cell for cell in row if cell], sum(map(has_header_word, row))
        plain = all(map(only_header_words, given)) and (alone[index] or not re.search(r"\d", "".join(given)))
        apart = alone[index] or row in cells[index + 1 :]
        wordy = apart and 2 * score > len(given) and not any(map(is_number, given)) and index + 1 < len(cells)
        if len(given) > 1 and (plain or wordy) and score > best:
            best, at = score, index
        elif not alone[index] or (len(given) > 1 and (at is not None or index > 10)):
            break
    if at is not None:
        return at, at + 1
    if all(filled(row) == 1 for row in cells):  # each name stands in the column of its level
        return None, int(len(cells[1]) <= len(cells[0]) and _is_title(lines, [x[-1] for x in cells], 0))
    titles = 0
    while titles < min(_MAX_TITLE_ROWS, len(cells) - 1) and alone[titles] and filled(cells[titles]) == 1:
        titles += 1
    first, body = cells[titles], cells[titles + 1 :]
    only_one_alone = alone[titles] and not any(alone[titles + 1 :])
    if only_one_alone and len(body) > 1 and filled(first) >= max(map(filled, body)) > 1:
        # The only row that touches no other could also be a tree of its own beside others like it.
        starts, rest = {row[0] for row in body}, {cell for row in body for cell in row[1:]}
        one_tree = len(starts - rest - {""}) == 1 or len(rest - starts - {""}) == 1
        if (one_tree and starts & rest) or any(map(has_header_word, first)):
            return titles, titles + 1
    columns = zip(first, zip_longest(*body, fillvalue=""), strict=False)
    if filled(first) > 1 and len(body) > 1 and any(are_codes(x) and not is_code(top) for top, x in columns):
        return titles, titles + 1
    set_apart = titles and lines[titles] > lines[titles - 1] + 1
    return None, titles if set_apart or all(filled(row) > 1 for row in cells[titles:]) else 0


def _footer(rows: list[Row]) -> list[int]:
    """The lines of the remarks, such as a source or a footnote, that an empty row parts from a table."""
    end = len(rows)
    while end > 1 and filled(rows[end - 1][1]) == 1 and " " in "".join(rows[end - 1][1]):
        end -= 1
    for at in range(max(end, 1), len(rows)):
        line, cells = rows[at]
        above = [row[len(cells) - 1] for _, row in rows[:at] if len(row) >= len(cells)]
        among_codes = filled(rows[end - 1][1]) > 1 and are_codes(above)
        if line > rows[at - 1][0] + 1 and (among_codes or _REMARK.match(cells[-1]) or is_sentence(cells[-1])):
            return [line for line, _ in rows[at:]]
        if at > end + 100:
            break
    return []
