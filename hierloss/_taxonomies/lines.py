"""How the lines of a taxonomy fall into cells, and which of them are its header, titles and footnotes."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest

from hierloss._core.nodes import split_path
from hierloss._settings import TaxonomyOptions
from hierloss._tables.delimited import WHOLE_LINE, filled, find_separator
from hierloss._tables.source import Row
from hierloss._tables.spelling import fold
from hierloss._taxonomies.grid import indent
from hierloss._taxonomies.spec import Choice, Doubt
from hierloss._taxonomies.words import (
    are_codes,
    bare_code,
    has_header_word,
    is_code,
    is_number,
    is_sentence,
    only_header_words,
    says,
)

OTHER_MARKS = ("»", "›", "::", "|", "\\", "/", ":", ".")
_ARROW = re.compile(r"-+>|=>|→")
_CODE_FIRST = re.compile(r"(\S+?)(\s+[-–:=|]\s+|[:,;]\s+|\s+)(\S.*)", re.DOTALL)
_BULLETS = ("- ", "* ", "• ")
_BULLET = re.compile(r"^(\s*)[-*+•]\s+|:$")
_MAX_TITLE_ROWS = 100
_YEAR = re.compile(r"\b(19|20)\d\d\b")
_REMARK = re.compile(r"(?i)(source|note|quelle|fuente|fonte|legend)s? ?:|copyright|[©*†¹]|\(?\d\) ")


def without_comments(rows: Sequence[Row]) -> list[Row]:
    """Drop empty rows and comments. Below the top, `#1 Fan` and `#hashtag` are names."""
    kept: list[Row] = []
    for row in rows:
        text = "".join(row[1]).strip()
        if text and not (text[0] == "#" and re.match(r"#+(\s|$)" if kept else r"#(?![0-9])", text)):
            kept.append(row)
    return kept


def path_mark(texts: Sequence[str], *, unusual: bool = False) -> str | None:
    """What separates the names, if these texts are paths: `>` or, if `unusual`, another mark."""
    sample = [re.sub(r"<\w+://\S+>", "", text).strip() for text in texts[:: len(texts) // 2000 + 1] if text]
    paths = [text for text in sample if ">" in text]
    if 4 * len(paths) > len(sample) or {text.split(">")[0].strip() for text in paths} & set(sample):
        return ">"
    for mark in OTHER_MARKS if unusual and not are_codes(sample) else ():
        tops = [text.strip(mark).split(mark)[0].strip() for text in sample]
        if 2 * sum(mark in text for text in sample) >= len(sample) > len(set(tops)):
            return mark
    return None


def guess_delimiter(head: list[str], options: TaxonomyOptions) -> str:
    """What separates the cells. In a path, or a title after a code, a comma and a space are part of it."""
    lines = [line[:100_000].rstrip() + "\n" for line in head if line.strip() and not line.startswith("#")]
    if all(line.lstrip().startswith(_BULLETS) for line in lines):
        return WHOLE_LINE
    starts = [re.split("[\t,;|]", line)[0] for line in lines]
    phrases = (
        options.kind == "paths" or options.sep or path_mark(lines) or _are_coded(starts) or ": " in starts[-1]
    )
    sep = find_separator(lines, phrases=bool(phrases))
    return WHOLE_LINE if sep == options.sep else sep


def guess_split(lines: list[str], options: TaxonomyOptions) -> str | None:
    """How rows of one cell are to be cut up, if at all: a key of `SPLITS`."""
    texts, indents = [line.strip() for line in lines], list(map(indent, lines))
    indented = 4 * (len(indents) - indents.count(min(indents))) > len(lines)
    if not options.sep and 2 * sum(_ARROW.search(text) is not None for text in texts) > len(texts):
        return "arrows"
    if options.sep or options.kind == "paths" or path_mark(texts):
        return "code" if _are_coded_paths(texts, options.sep or ">") else None
    if options.kind in ("edges", "parents") or (not indented and _are_edges([x.split() for x in texts])):
        return "spaces"
    if indented or all(text.startswith(_BULLETS) for text in texts):
        return "outline"
    if _are_coded(texts):
        return "code"
    listed = [text.partition(": ") for text in texts]
    linked = {head for head, _, _ in listed} & {x.strip() for *_, rest in listed for x in rest.split(",")}
    return "colon" if all(rest for *_, rest in listed) and (linked or all("," in x for x in texts)) else None


def _are_edges(rows: list[list[str]]) -> bool:
    """Whether lines are `parent child`, `parent child length` or a parent and its children, and not names."""
    parents, later = {row[0] for row in rows}, {word for row in rows for word in row[1:]}
    pairs = sum(len(row) == 2 or (len(row) == 3 and is_number(row[2])) for row in rows)
    if pairs == len(rows) and all(is_code(word) or "_" in word for word in parents | later):
        return not all(map(str.isalpha, parents))
    shaped = pairs >= len(rows) - 2 or len(parents) == len(rows)
    linked = len(parents & later)
    return shaped and len(rows) > 1 and linked > 0 and 2 * linked >= len(parents) - (len(rows) > len(parents))


def _are_coded(texts: list[str]) -> bool:
    """Whether most texts are a code of their own and then a title."""
    codes = [cells[0] for cells in _code_and_rest(texts) if len(cells) == 2 and cells[0]]
    return len(set(codes)) > 0.7 * len(texts) and are_codes(codes)


def _are_coded_paths(texts: list[str], mark: str) -> bool:
    """Whether an id stands before most paths, rather than being part of the first name."""
    found = [m for m in map(_CODE_FIRST.fullmatch, texts) if m and not m[3].startswith(mark)]
    ids = [match[1] for match in found]
    if len(found) <= 0.7 * len(texts) or 2 * len(set(ids)) <= len({match[0] for match in found}):
        return False
    marked, coded = all(match[2].strip() for match in found[2:] or found), are_codes(ids)
    shared = len({split_path(match[3], mark)[0] for match in found}) < len(set(ids))
    return (shared and (marked or coded)) or (marked and coded and len(set(ids)) == len(ids))


def _code_and_rest(lines: list[str]) -> list[list[str]]:
    """Each line's code, which keeps its indentation and is empty if it has none, and the rest."""
    matches = [_CODE_FIRST.fullmatch(line.strip()) for line in lines]
    marked = sum(bool(match and match[2].strip()) for match in matches) > 0.9 * len(lines)
    rows = []
    for line, match in zip(lines, matches, strict=True):
        ranked = re.fullmatch(r"(\S+ \S+?)[ :.–-]+ (.+)|(\S+ \S+) (.+)", line.strip())
        if match and (is_code(match[1]) or (marked and match[2].strip())) and not match[3].startswith(">"):
            rows.append([" " * indent(line) + match[1], match[3]])
        elif ranked and bare_code(code := ranked[1] or ranked[3]) != code and ">" not in line:
            rows.append([" " * indent(line) + code, ranked[2] or ranked[4]])
        else:
            rows.append(["", line])
    return rows


def _outline(lines: list[str]) -> list[list[str]]:
    bare = [_BULLET.sub(r"\1", line.rstrip()) for line in lines]
    return _code_and_rest(bare) if _are_coded(bare) else [[line] for line in bare]


SPLITS: dict[str, Callable[[list[str]], list[list[str]]]] = {
    "none": lambda lines: [[line] for line in lines],
    "spaces": lambda lines: [line.split() for line in lines],
    "arrows": lambda lines: [[x.strip() for x in _ARROW.split(line)] for line in lines],
    "colon": lambda lines: [[x.strip() for x in line.replace(": ", ",", 1).split(",")] for line in lines],
    "code": _code_and_rest,
    "outline": _outline,
}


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
        says_header = only_header_words(cell) if mark else _heads_a_list(cell)
        if _is_title(lines, cells, index):
            start = index + 1
        elif index == start and (says_header or (coded and not is_code(cell))):
            at, start = index, index + 1
    return at, start


def _heads_a_list(cell: str) -> bool:
    return only_header_words(cell) and (says(cell, "code", "name", "path") or "categor" in cell.lower())


def _is_title(lines: list[int], cells: list[str], index: int) -> bool:
    """Whether a cell is the file's title: above the only gap, or above any if a year or a header marks it."""
    only_gap = lines[-1] - lines[index + 1] == len(lines) - index - 2
    marked = _YEAR.search(cells[index]) or _heads_a_list(cells[index + 1])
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
        if (
            filled(first) > 2
            and len(body) > 4
            and len(set(first)) == len(first)
            and not any(map(is_code, first))
        ):
            line = lines[titles]
            choices = [Choice({"header": line}, "below a header"), Choice({"header": 0}, "without a header")]
            raise Doubt(f"line {line} shares no cell with another, so it may be the header", choices)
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
