"""The rows of a taxonomy below its header, as columns of tidy cells."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from hierloss._tables.source import Row
from hierloss._tables.spelling import fold, quote, quote_all, tidy
from hierloss._taxonomies.words import NOTES, Topic, are_codes, is_date, is_sentence, says, text_kind

_WRAPPED = re.compile(r'="(.*)"|<(\w+://\S+)>|[<(]blank[>)]')  # digits as text, an IRI, an empty cell
_DASHES = re.compile(r"^[- ]*- ")


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a grid. `at` is its place in the file, from 0, and its header may be empty."""

    at: int
    header: str
    cells: Sequence[str]

    def says(self, *wanted: Topic) -> bool:
        """Whether the header has a word for any of these."""
        return says(self.header, *wanted)

    @cached_property
    def values(self) -> set[str]:
        """The distinct cells that are not empty."""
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
        """Whether the column holds codes, by its header or by the look of its cells."""
        named = self.says("name", "description")
        return (self.says("code") and not named) or are_codes(self.cells)

    @cached_property
    def incidental(self) -> bool:
        """Whether a column holds counts, dates or the like, which look like codes and are none."""
        if all(map(is_date, self.values)):
            return True
        return self.says(*NOTES, "length") and not self.says("code", "parent", "rank")

    @cached_property
    def aside(self) -> bool:
        """Whether a column holds notes, dates, links or a flag, which are no part of a tree."""
        if self.says("rank", "depth", "code") and not (self.prose or text_kind(self.header)):
            return self.incidental
        is_flag = (
            self.header and len(self.cells) >= 20 and len(self.values) <= 2 and len(max(self.values)) < 6
        )
        is_link = min(self.values).startswith("http")
        return bool(self.incidental or self.says(*NOTES, "number") or self.prose or is_flag or is_link)

    @cached_property
    def prose(self) -> bool:
        """Whether most of the values are sentences."""
        return 2 * sum(is_sentence(x) or (len(x) > 150 and ">" not in x) for x in self.values) > len(
            self.values
        )

    @cached_property
    def number(self) -> int | None:
        """The level that the header names: the 2 of `Level 2` or `cat2`."""
        numbers = [int(digits) for digits in re.findall("[0-9]+", self.header) if len(digits) < 3]
        return numbers[-1] if numbers and self.says("depth", "rank") else None


@dataclass(frozen=True, eq=False)
class Grid:
    """The non-empty rows, in the file's order, and the columns that hold anything."""

    header: Sequence[str]
    lines: list[int]
    indents: list[int]
    columns: list[Column]
    is_dashed: bool = False  # whether its titles are indented by dashes, as in `- - Horses`

    @classmethod
    def of(cls, rows: Sequence[Row], header: Sequence[str]) -> "Grid":
        dashed = Counter(
            at for _, cells in rows for at, cell in enumerate(cells) if cell.startswith(("- ", "-- "))
        )
        titles = next((at for at in dashed if 2 * dashed[at] > len(rows) > 20), None)
        if titles is not None:
            rows = [(line, _dashes_as_indent(cells, titles)) for line, cells in rows]
        kept = [(line, raw, cells) for line, raw in rows if any(cells := tidy_row(raw))]
        if not kept:
            raise ValueError("there are no nodes in it")
        header = tidy_row(header)
        columns = [
            Column(at, header[at] if at < len(header) else "", cells)
            for at, cells in enumerate(zip_longest(*(cells for _, _, cells in kept), fillvalue=""))
            if any(cells)
        ]
        indents = [sum(indent(cell) for cell in raw if cell.strip()) for _, raw, _ in kept]
        return cls(header, [row[0] for row in kept], indents, columns, titles is not None)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, at: int | None) -> Sequence[str]:
        """The cells of the column at this place, which are empty if there is none."""
        return next((column.cells for column in self.columns if column.at == at), [""] * len(self))

    @cached_property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def read(self, *places: int | None) -> Iterator[tuple[int, tuple[str, ...]]]:
        """Each line with its cells in these columns."""
        return zip(self.lines, zip(*(self[at] for at in places), strict=True), strict=True)

    def find(self, name: object) -> Column:
        """The column with this header or, failing that, this number."""
        header, name = list(map(fold, self.header)), str(name)
        if fold(name) in header or name.isdecimal():
            at = header.index(fold(name)) if fold(name) in header else int(name) - 1
            if found := [column for column in self.columns if column.at == at]:
                return found[0]
            if 0 <= at < len(header):
                return Column(at, name, self[at])
        has = f"its columns are {quote_all(filter(None, self.header))}" if header else "it has no header"
        raise ValueError(f"there is no column {quote(name)}; {has}")

    def select(self, names: Sequence[object]) -> "Grid":
        """These columns alone, in this order, and the rows that have anything in them."""
        columns = [column for column in dict.fromkeys(map(self.find, names)) if column.values]
        rows = [row for row in range(len(self)) if any(column.cells[row] for column in columns)]
        if not rows:
            raise ValueError("there are no nodes in these columns")
        columns = [replace(column, cells=[column.cells[row] for row in rows]) for column in columns]
        lines, indents = [self.lines[row] for row in rows], [self.indents[row] for row in rows]
        return Grid(self.header, lines, indents, columns, self.is_dashed)


def _dashes_as_indent(cells: Sequence[str], titles: int) -> list[str]:
    """The row with a space for each dash before its title, and no other indent."""
    return [
        _DASHES.sub(lambda dashes: " " * dashes[0].count("-"), cell) if at == titles else cell.strip()
        for at, cell in enumerate(cells)
    ]


def tidy_row(cells: Sequence[str]) -> list[str]:
    """Tidy cells, without the empty ones at the end."""
    row = [
        (match[1] or match[2] or "") if (match := _WRAPPED.fullmatch(cell)) else cell
        for cell in map(tidy, cells)
    ]
    while row and not row[-1]:
        row.pop()
    return row


def indent(text: str) -> int:
    return len(text[: len(text) - len(text.lstrip())].expandtabs())


def place(column: Column | None) -> int | None:
    return None if column is None else column.at
