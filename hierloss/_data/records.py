"""Texts that carry their row's other columns."""

import re
import unicodedata
from collections.abc import Sequence

from hierloss._tables.numbers import read_numbers
from hierloss._tables.spelling import fold
from hierloss._tables.table import Table


class Record(str):
    """A row's joined text, which carries its cells, categories and numbers. Any str method drops them."""

    cells: tuple[str, ...]  # of the text columns
    categories: tuple[str, ...]  # empty for a missing one
    numbers: tuple[float, ...]  # NaN for a missing one

    def with_text(self, text: str) -> "Record":
        record = Record(text)
        vars(record).update(vars(self))
        return record


def read_records(
    table: Table, names: list[str], categories: Sequence[str], numbers: Sequence[str], mark: str | None
) -> list[str]:
    """The joined texts of the columns `names`; records if that is not all. `mark` is the `decimal_mark`."""
    texts = table.texts(names)
    if not (categories or numbers or names[1:]):
        return texts
    kinds = [list(map(_category, table.texts([name]))) for name in categories]
    values = read_numbers(table, [table.column(name) for name in numbers], mark, gaps=True).tolist()
    records = list(map(Record, texts))
    cells = zip(*(table.texts([name]) for name in names), strict=True)
    for row, record in enumerate(records):
        record.cells = next(cells)
        record.categories, record.numbers = tuple(column[row] for column in kinds), tuple(values[row])
    return list(records)


def main_column(texts: Sequence[str]) -> int | None:
    """The first of several text columns that most rows have filled in."""
    cells = [text.cells for text in texts if isinstance(text, Record) and len(text.cells) > 1]
    filled = (sum(map(bool, column)) for column in zip(*cells, strict=True))
    return next((at for at, rows in enumerate(filled) if 2 * rows > len(cells)), None)


def main_text(text: str, column: int | None) -> str:
    cells = text.cells if isinstance(text, Record) else ()
    return cells[column] if column is not None and column < len(cells) else text


def _category(cell: str) -> str:
    """What stays the same however the cell is typed, and when a spreadsheet takes it for a number.

    >>> _category("007"), _category("7.0"), _category("Ｒetail.")
    ('7', '7', 'retail')
    """
    cell = unicodedata.normalize("NFKC", cell).rstrip(".")
    return whole[1] if (whole := re.fullmatch(r"0*([0-9]+)(\.0)?", cell)) else fold(cell)
