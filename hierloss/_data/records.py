"""Texts that carry their row's other columns."""

import re
import unicodedata
from collections.abc import Sequence

from hierloss._tables.numbers import read_numbers
from hierloss._tables.spelling import fold
from hierloss._tables.table import Table


class Record(str):
    """A row's joined text, which carries its cells, categories and numbers. Any str method drops them."""

    cells: dict[str, str]  # of the text columns, by their folded names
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
    keys = list(map(fold, names))
    for row, record in enumerate(records):
        record.cells = dict(zip(keys, next(cells), strict=True))
        record.categories, record.numbers = tuple(column[row] for column in kinds), tuple(values[row])
    return list(records)


def main_column(texts: Sequence[str], names: Sequence[str]) -> str | None:
    """The first of several text columns that most rows have filled in."""
    if not (records := [text for text in texts if isinstance(text, Record) and len(text.cells) > 1]):
        return None
    return next(
        (x for x in names if 2 * sum(bool(main_text(row, x)) for row in records) > len(records)), None
    )


def main_text(text: str, column: str | None) -> str:
    """A row's cell in that column; its whole text if it has none."""
    return text.cells.get(fold(column), text) if column and isinstance(text, Record) else text


def _category(cell: str) -> str:
    """What stays the same however the cell is typed, and when a spreadsheet takes it for a number.

    >>> _category("007"), _category("7.0"), _category("Ｒetail.")
    ('7', '7', 'retail')
    """
    cell = unicodedata.normalize("NFKC", cell).rstrip(".")
    return whole[1] if (whole := re.fullmatch(r"0*([0-9]+)(\.0)?", cell)) else fold(cell)
