"""Texts that carry their row's other columns."""

import re
import unicodedata
from collections.abc import Sequence

from hierloss._tables.numbers import read_numbers
from hierloss._tables.spelling import fold
from hierloss._tables.table import Table


class Record(str):
    """A text that carries its row's categories and numbers for `OtherColumns`. Any str method drops them."""

    categories: tuple[str, ...]  # empty for a missing one
    numbers: tuple[float, ...]  # NaN for a missing one

    def with_text(self, text: str) -> "Record":
        record = Record(text)
        record.categories, record.numbers = self.categories, self.numbers
        return record


def read_records(
    table: Table, texts: list[str], categories: Sequence[str], numbers: Sequence[str], mark: str | None
) -> list[str]:
    """The texts with these columns of their table, if there are any. `mark` is its `decimal_mark`."""
    if not (categories or numbers):
        return texts
    kinds = [list(map(_category, table.texts([name]))) for name in categories]
    values = read_numbers(table, [table.column(name) for name in numbers], mark, gaps=True).tolist()
    records = list(map(Record, texts))
    for row, record in enumerate(records):
        record.categories, record.numbers = tuple(column[row] for column in kinds), tuple(values[row])
    return list(records)


def _category(cell: str) -> str:
    """What stays the same however the cell is typed, and when a spreadsheet takes it for a number.

    >>> _category("007"), _category("7.0"), _category("Ｒetail.")
    ('7', '7', 'retail')
    """
    cell = unicodedata.normalize("NFKC", cell).rstrip(".")
    return whole[1] if (whole := re.fullmatch(r"0*([0-9]+)(\.0)?", cell)) else fold(cell)
