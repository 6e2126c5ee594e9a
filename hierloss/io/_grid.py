"""The cells of a taxonomy file as columns, below whatever title and header it has."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

from hierloss.io import _words
from hierloss.io._delimited import filled
from hierloss.io._source import Row
from hierloss.io._spelling import fold, quote_all
from hierloss.io._words import are_codes, has_header_word, is_code, only_header_words, words

_TITLE_ROWS = 12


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
        """1 if every row has a value of its own."""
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
