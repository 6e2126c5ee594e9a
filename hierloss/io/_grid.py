"""A taxonomy file as a grid: its lines split into cells, below whatever title and header it has."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from hierloss._core.paths import split_path
from hierloss._settings import TaxonomyOptions
from hierloss.io import _words
from hierloss.io._delimited import SEPARATORS, WHOLE_LINE, Misquoted, filled, split_rows
from hierloss.io._source import Row, Source
from hierloss.io._spelling import fold, quote_all
from hierloss.io._words import are_codes, has_header_word, is_code, only_header_words, words

_TITLE_ROWS = 12
OTHER_MARKS = ("»", "›", "::", "|", "\\", "/", ":", ".")
_ARROW = re.compile(r"-+>|=>|→")
_CODE_FIRST = re.compile(r"(\S+?)(\s+[-–:=|]\s+|[:,;]\s+|\s+)(\S.*)", re.DOTALL)
_BULLET = re.compile(r"^[-*+•]\s+|:$")


@dataclass(frozen=True, eq=False)
class Column:
    """Tidy cells, under a header that may be empty."""

    header: str
    cells: Sequence[str]

    def says(self, vocabulary: frozenset[str]) -> bool:
        return not vocabulary.isdisjoint(words(self.header))

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @cached_property
    def full(self) -> bool:
        return "" not in self.cells

    @cached_property
    def variety(self) -> float:
        """The share of distinct values in a column: 1 if every row has a value of its own."""
        return len(self.values) / len(self.cells)

    @cached_property
    def coded(self) -> bool:
        return self.says(_words.CODE) or are_codes(self.cells)


@dataclass(frozen=True, eq=False)
class Grid:
    """Rows in the file's order."""

    lines: list[int]
    rows: list[list[str]]  # without their trailing empty cells
    header: list[str]
    skipped: Sequence[int] = ()  # the lines taken for titles and footnotes

    @cached_property
    def columns(self) -> list[Column]:
        cells = zip_longest(*self.rows, fillvalue="")
        headers = self.header + [""] * max(map(len, self.rows))
        return [column for column in map(Column, headers, cells) if column.values]

    def read(self, *columns: Column | None) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Each line with its cells in these columns; a missing column is empty."""
        cells = (column.cells if column else [""] * len(self.lines) for column in columns)
        return zip(self.lines, zip(*cells, strict=True), strict=True)

    def title_column(self, *taken: Column | None) -> Column | None:
        """The column that best names each row's node."""
        others = [column for column in self.columns if column not in taken and not column.says(_words.PARENT)]
        named = [c for c in others if c.says(_words.NAME) or (not c.coded and c.variety > 0.4)]
        return max(
            named,
            key=lambda c: (c.variety > 0.4, c.says(_words.NAME), not c.says(_words.NOTE), c.full),
            default=None,
        )

    def select(self, names: Sequence[str]) -> "Grid":
        """These columns alone, in this order."""
        header = list(map(fold, self.header))
        if missing := [name for name in names if fold(name) not in header]:
            has = f"its columns are {quote_all(filter(None, self.header))}" if header else "it has no header"
            raise ValueError(f"there is no column {quote_all(missing)}; {has}")
        places = [header.index(fold(name)) for name in names]
        rows = ([row[at] if at < len(row) else "" for at in places] for row in self.rows)
        return grid_of(
            list(zip(self.lines, rows, strict=True)), [self.header[at] for at in places], self.skipped
        )


def grid_of(rows: list[Row], header: list[str], skipped: Sequence[int] = ()) -> Grid:
    """The non-empty rows under a known header."""
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    if not (rows := [row for row in rows if row[1]]):
        raise ValueError("there are no nodes in it")
    return Grid([line for line, _ in rows], [cells for _, cells in rows], header, skipped)


def find_header(rows: list[Row], expect: Sequence[str] = ()) -> Grid:
    """The grid of non-empty tidy rows, of which the first few may be titles and a header."""
    rows, footer = _without_footer(rows)
    cells = [row for _, row in rows]
    uses = Counter(cell for row in cells for cell in set(row) if cell)
    alone = [all(uses[cell] == 1 for cell in row if cell) for row in cells]  # shares no cell with another row
    best, at = 0, None
    for index, row in enumerate(cells[:_TITLE_ROWS]):
        named = [cell for cell in row if cell]
        if expect and set(map(fold, expect)) <= set(map(fold, named)):
            at = index
            break
        plain = all(map(only_header_words, named)) and (
            alone[index] or not any(map(str.isdigit, "".join(named)))
        )
        score = sum(map(has_header_word, named))
        wordy = alone[index] and 2 * score > len(named) and not any(map(is_number, named))
        if len(named) > 1 and (plain or (wordy and index + 1 < len(cells))) and score > best:
            best, at = score, index
        elif not alone[index] or any(map(str.isdigit, named[:1])):
            break
    if at is None:
        titles = 0
        while titles < min(_TITLE_ROWS, len(cells) - 1) and alone[titles] and filled(cells[titles]) == 1:
            titles += 1
        if _differs_from_rest(cells[titles:], alone[titles:]):
            at = titles
        else:
            set_apart = titles and rows[titles][0] > rows[titles - 1][0] + 1
            if not set_apart and not all(filled(row) > 1 for row in cells[titles:]):
                titles = 0
            return grid_of(rows[titles:], [], [line for line, _ in rows[:titles] + footer])
    header = cells[at]
    body = [row for row in rows[at + 1 :] if row[1] != header]  # as repeated on each printed page
    return grid_of(body, header, [line for line, _ in rows[:at] + footer])


def is_number(text: str) -> bool:
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return text[-1].isdigit()


def _without_footer(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Set aside the sentences, such as a source or a footnote, that an empty row parts from a table."""
    end = len(rows)
    while end > 1 and filled(rows[end - 1][1]) == 1 and " " in "".join(rows[end - 1][1]):
        end -= 1
    if end < len(rows) and rows[end][0] > rows[end - 1][0] + 1 and filled(rows[end - 1][1]) > 1:
        return rows[:end], rows[end:]
    return rows, []


def _differs_from_rest(rows: list[list[str]], alone: list[bool]) -> bool:
    """Whether the first row is a header in words that we do not know."""
    first, body = rows[0], rows[1:500]
    if not alone[0] or filled(first) < 2 or len(body) < 2 or any(map(is_number, filter(None, first))):
        return False
    for cell, column in zip(first, zip_longest(*body, fillvalue=""), strict=False):
        if (
            are_codes(column)
            and cell
            and not any(cell.isalpha() and len(other) == len(cell) == 1 for other in column)
        ):
            digits = all(any(map(str.isdigit, other)) for other in column if len(other) > 2)
            if not is_code(cell) or (digits and cell.isalpha() and cell.strip("IVX") and len(cell) > 1):
                return True
    if any(alone[1:]) or filled(first) < max(map(filled, body)):
        return False
    # The only row that touches no other could also be a tree of its own beside others like it.
    starts, rest = {row[0] for row in rows[1:]}, {cell for row in rows[1:] for cell in row[1:]}
    one_tree = len(starts - rest - {""}) == 1 or len(rest - starts - {""}) == 1
    return (one_tree and bool(starts & rest)) or any(map(has_header_word, first))


def text_rows(source: Source, options: TaxonomyOptions) -> list[Row]:
    """The rows of delimited text, or each line as one cell."""
    sep = _separator([line for line in source.head if line.strip() and not line.startswith("#")], options)
    try:
        return list(split_rows(source, sep, skipinitialspace=sep != WHOLE_LINE))
    except Misquoted:
        if sep not in ("\t", WHOLE_LINE):
            raise
        return list(split_rows(source, sep, quoting=csv.QUOTE_NONE))


def without_comments(rows: list[Row]) -> list[Row]:
    """Drop empty rows and comments. Below the top, `#1 Fan` and `#hashtag` are names."""
    kept: list[Row] = []
    for row in rows:
        text = "".join(row[1]).strip()
        if text and not (text[0] == "#" and re.match(r"#+(\s|$)" if kept else r"#(?![0-9])", text)):
            kept.append(row)
    return kept


def path_mark(texts: Sequence[str], *, unusual: bool = False) -> str | None:
    """What separates the names, if these texts are paths: `>` or, if `unusual`, another mark."""
    sample = [text.strip() for text in texts[:: len(texts) // 2000 + 1] if text]
    paths = [text for text in sample if ">" in text]
    if 4 * len(paths) > len(sample) or {text.split(">")[0].strip() for text in paths} & set(sample):
        return ">"
    for mark in OTHER_MARKS if unusual and not are_codes(sample) else ():
        tops = [text.strip(mark).split(mark)[0].strip() for text in sample]
        if 2 * sum(mark in text for text in sample) >= len(sample) > len(set(tops)):
            return mark
    return None


def split_lines(rows: list[Row], options: TaxonomyOptions) -> list[Row]:
    """Rows of one cell each into the cells that arrows, spaces or indentation set apart."""
    raw = ["".join(cells).rstrip() for _, cells in rows]
    texts = [text.lstrip() for text in raw]
    indents = [len(line) - len(line.lstrip()) for line in map(str.expandtabs, raw)]
    margin = min(indents)
    indented = 4 * sum(indent > margin for indent in indents) > len(raw)
    if not options.sep and 2 * sum(_ARROW.search(text) is not None for text in texts) > len(texts):
        split = [_ARROW.split(text) for text in texts]
    elif options.sep or options.kind == "paths" or path_mark(texts):
        split = _code_and_path(texts, options.sep or ">")
    elif options.kind in ("edges", "parents") or _are_edges([text.split() for text in texts], indented):
        split = [text.split() for text in texts]
    elif indented:
        names = _code_and_title([_BULLET.sub("", text) for text in texts])
        split = [[""] * depth + cells for depth, cells in zip(depths(indents), names, strict=True)]
    else:
        split = _code_and_title(texts)
        if all(len(cells) == 1 and ": " in cells[0] for cells in split):  # parent: child, child
            split = [[head, *rest.split(",")] for head, _, rest in (text.partition(": ") for text in texts)]
    return [(line, cells) for (line, _), cells in zip(rows, split, strict=True)]


def depths(indents: Sequence[int]) -> list[int]:
    """The number of rows that each row of an outline stands under."""
    above: list[int] = []
    result = []
    for indent in indents:
        while above and above[-1] >= indent:
            above.pop()
        result.append(len(above))
        above.append(indent)
    return result


def _separator(lines: list[str], options: TaxonomyOptions) -> str:
    """What separates the cells. A comma with a space after it is usually part of a name."""
    if 3 * sum("\t" in line.rstrip() for line in lines) > len(lines):
        return "\t"
    paths = options.kind == "paths" or options.sep or path_mark(lines)
    fits = {}
    for sep in SEPARATORS[1:]:
        rows = [row for row in csv.reader((line[:100_000] for line in lines), delimiter=sep) if len(row) > 1]
        if not rows or sep == options.sep:
            continue
        tight = sum(sep == "|" or not all(cell.startswith(" ") for cell in row[1:]) for row in rows)
        even = Counter(map(len, rows)).most_common(1)[0][1]
        nearly_all = min(0.9 * len(lines), max(len(lines) - 2, 2))
        if paths:
            fit = min(tight, even) >= nearly_all or (
                even >= nearly_all and all(f'{sep} "' in line for line in lines if ">" in line)
            )
        else:
            prose = len(_code_and_title(starts := [row[0] for row in rows])[-1]) > 1 or ": " in starts[-1]
            fit = tight >= 0.4 * len(lines) or (len(rows) >= 0.8 * len(lines) and not prose)
        if fit:
            fits[sep] = (tight, even)
    return max(fits, key=fits.__getitem__, default=WHOLE_LINE)


def _are_edges(rows: list[list[str]], indented: bool) -> bool:
    """Whether lines are `parent child`, `parent child length` or a parent and all its children."""
    if not indented and all(len(row) == 2 or (len(row) == 3 and is_number(row[2])) for row in rows):
        return True
    later = {word for row in rows for word in row[1:]}
    parents = {row[0] for row in rows}
    pairs = sum(len(row) == 2 for row in rows) >= len(rows) - 2
    return (pairs or len(parents) == len(rows)) and 2 * len(parents & later) >= len(parents) > 1


def _code_and_path(texts: list[str], mark: str) -> list[list[str]]:
    """Take an id off the front of each path, unless it is part of the first name."""
    matches = [_CODE_FIRST.fullmatch(text) for text in texts]
    found = [match for match in matches if match and not match[3].startswith(mark)]
    ids = [match[1] for match in found]
    if len(found) > 0.7 * len(texts) and 2 * len(set(ids)) > len({match[0] for match in found}):
        marked = all(match[2].strip() for match in found[2:] or found)
        shared = len({split_path(match[3], mark)[0] for match in found}) < len(set(ids))
        coded = are_codes(ids)
        if (shared and (marked or coded)) or (marked and coded and len(set(ids)) == len(ids)):
            taken = {match[0]: [match[1], match[3]] for match in found if match[2].strip() or not marked}
            return [taken.get(text, ["", text]) for text in texts]
    return [[text] for text in texts]


def _code_and_title(texts: list[str]) -> list[list[str]]:
    matches = [_CODE_FIRST.fullmatch(text) for text in texts]
    split = [
        [match[1], match[3]] if match and is_code(match[1]) else [text]
        for match, text in zip(matches, texts, strict=True)
    ]
    codes = [cells[0] for cells in split if len(cells) == 2]
    return split if len(set(codes)) > 0.7 * len(texts) and are_codes(codes) else [[text] for text in texts]
