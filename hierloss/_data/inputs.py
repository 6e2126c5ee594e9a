"""The inputs of some rows: `Texts`, an array, a sparse matrix, or a list of cells for a user's module."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from hierloss._tables.numbers import read_numbers
from hierloss._tables.spelling import fold
from hierloss._tables.table import Table

SAMPLE_ROWS, _SAMPLE_CHARACTERS = 2**17, 2**24


@dataclass(frozen=True, eq=False)
class Texts(Sequence[str]):
    """Rows of text, with the other columns that a model learns from. As a sequence it is their texts."""

    texts: list[str]  # each row's text columns, joined
    cells: dict[str, list[str]]  # where there are several text columns, each by its folded name
    categories: np.ndarray  # [rows, columns] of strings; empty for a missing one
    numbers: np.ndarray  # [rows, columns]; NaN for a missing one

    @staticmethod
    def of(texts: Sequence[str]) -> "Texts":
        """Plain texts as rows without other columns."""
        if isinstance(texts, Texts):
            return texts
        return Texts(list(texts), {}, np.empty((len(texts), 0), object), np.empty((len(texts), 0), "f4"))

    @staticmethod
    def read(
        table: Table, names: list[str], categories: Sequence[str], numbers: Sequence[str], mark: str | None
    ) -> "Texts":
        """`names` are the table's text columns, and `mark` is its `decimal_mark`."""
        kinds = np.empty((len(table), len(categories)), object)
        for at, name in enumerate(categories):
            kinds[:, at] = list(map(_category, table.texts([name])))
        values = np.empty((len(table), 0), "f4")
        if numbers:
            values = read_numbers(table, [table.column(name) for name in numbers], mark, gaps=True)
        cells = {fold(name): table.texts([name]) for name in names} if names[1:] else {}
        return Texts(table.texts(names), cells, kinds, values)

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __getitem__(self, rows: Any) -> Any:
        """One row's text; or some rows, by a slice or an array of their numbers."""
        if isinstance(rows, int | np.integer):
            return self.texts[rows]
        rows = range(len(self))[rows] if isinstance(rows, slice) else rows
        cells = {name: [column[row] for row in rows] for name, column in self.cells.items()}
        return Texts([self.texts[row] for row in rows], cells, self.categories[rows], self.numbers[rows])

    def column(self, name: str | None) -> list[str]:
        """The cells of one of the text columns; the whole texts if there is no such column."""
        return self.cells.get(fold(name or ""), self.texts)

    def others(self, row: int) -> tuple[tuple[str, ...], tuple[float, ...]]:
        """A row's categories and its numbers."""
        return tuple(self.categories[row]), tuple(self.numbers[row].tolist())


def count(inputs: Any) -> int:
    """The number of rows, which a sparse matrix does not give as its length."""
    return inputs.shape[0] if sparse.issparse(inputs) else len(inputs)


def sample_of(rows: int, most: int = SAMPLE_ROWS) -> np.ndarray:
    """The ascending numbers of all rows, or of `most` of them at random."""
    return (
        np.arange(rows)
        if rows <= most
        else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    )


def sampled(inputs: Any) -> Any:
    """Enough of the rows to fit statistics on. Long texts count as several."""
    most = SAMPLE_ROWS
    if isinstance(inputs, Texts) or (isinstance(inputs, list) and isinstance(inputs[0], str)):
        most = min(most, 1 + _SAMPLE_CHARACTERS * len(inputs) // (1 + sum(map(len, inputs))))
    return inputs if count(inputs) <= most else take_inputs(inputs, sample_of(count(inputs), most))


def take_inputs(inputs: Any, rows: np.ndarray) -> Any:
    return [inputs[row] for row in rows] if isinstance(inputs, list) else inputs[rows]


def join_inputs(parts: Sequence[Any]) -> Any:
    """The rows of all parts, in order. Texts without the others' columns have those missing."""
    if isinstance(parts[0], Texts):
        names = dict.fromkeys(name for part in parts for name in part.cells)
        cells = {name: list(chain(*(part.column(name) for part in parts))) for name in names}
        categories = _stacked([part.categories for part in parts], "")
        return Texts(list(chain(*parts)), cells, categories, _stacked([x.numbers for x in parts], np.nan))
    if sparse.issparse(parts[0]):
        width = max(part.shape[1] for part in parts)
        widened = [sparse.csr_array((x.data, x.indices, x.indptr), shape=(count(x), width)) for x in parts]
        return sparse.vstack(widened, format="csr")
    return list(chain(*parts)) if isinstance(parts[0], list) else np.concatenate(parts)


def _stacked(blocks: list[np.ndarray], missing: object) -> np.ndarray:
    width = max(block.shape[1] for block in blocks)
    return np.concatenate([x if x.shape[1] else np.full((len(x), width), missing, x.dtype) for x in blocks])


def _category(cell: str) -> str:
    """What stays the same however the cell is typed, and when a spreadsheet takes it for a number.

    >>> _category("007"), _category("7.0"), _category("Ｒetail.")
    ('7', '7', 'retail')
    """
    cell = unicodedata.normalize("NFKC", cell).rstrip(".")
    return whole[1] if (whole := re.fullmatch(r"0*([0-9]+)(\.0)?", cell)) else fold(cell)
