"""A row's categories and numbers as features."""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from hierloss._data.records import Record
from hierloss.encoders._bags import BagEncoder

_KNOTS, _MOST_CATEGORIES = 9, 2**15


class OtherColumns(BagEncoder):
    """A vector for each category that two training rows share, and for some quantiles of each number.

    A number gets a blend of the two quantiles around it. A missing or unknown value adds nothing, which
    dropout gets the model used to.
    """

    _cpu_tables = ("keys", "knots")
    keys: Tensor  # the sorted hashes of the known categories
    knots: Tensor  # `[numbers, _KNOTS]`

    def __init__(self, categories: int = 0, numbers: int = 0) -> None:
        super().__init__(64, dropout=0.3, gain=4)
        self._hold(torch.zeros(categories, dtype=torch.long), torch.zeros(numbers, _KNOTS))

    def _hold(self, keys: Tensor, knots: Tensor) -> None:
        self.keys, self.knots = keys, knots
        self.resize(len(keys) + knots.numel() + 1)  # never empty

    @property
    def options(self) -> dict[str, int]:
        return {"categories": len(self.keys), "numbers": len(self.knots)}

    def fit_statistics(self, inputs: Sequence[str], target: Tensor) -> None:
        records = [row for row in inputs if isinstance(row, Record)]
        uses = Counter(key for row in records for key in _keys(row))
        keys = sorted(key for key, rows in uses.most_common(_MOST_CATEGORIES) if rows > 1)
        columns = (x[~np.isnan(x)] for x in np.array([row.numbers for row in records]).T)
        knots = [np.quantile(x if len(x) else [0], np.linspace(0, 1, _KNOTS)) for x in columns]
        self._hold(
            torch.tensor(keys, dtype=torch.long), torch.tensor(np.reshape(knots, (-1, _KNOTS))).float()
        )

    def weigh(self, inputs: Sequence[str]) -> sparse.csr_array:
        items = {key: item for item, key in enumerate(self.keys.tolist())}
        known = sparse.lil_array((len(inputs), len(items) + 1), dtype=np.float32)
        numbers = np.full((len(inputs), len(self.knots)), np.nan, np.float32)
        for at, row in enumerate(inputs):
            if isinstance(row, Record):
                numbers[at] = row.numbers
                for key in items.keys() & _keys(row):
                    known[at, items[key]] = 1
        blends = map(_blend, numbers.T, self.knots.numpy())
        return sparse.hstack([known, *blends], format="csr")

    def ever_known(self, records: Sequence[Record]) -> list[bool]:
        """For each column of categories, and then of numbers, whether any of these rows has a known value."""
        keys = set(self.keys.tolist())
        columns = enumerate(zip(*(row.categories for row in records), strict=True))
        known = [any(_key(at, value) in keys for value in set(column)) for at, column in columns]
        return known + [bool(column.any()) for column in np.isfinite([row.numbers for row in records]).T]


def _keys(row: Record) -> list[int]:
    return [_key(at, value) for at, value in enumerate(row.categories) if value]


def _key(column: int, value: str) -> int:
    return int.from_bytes(blake2b(f"{column} {value}".encode(errors="replace"), digest_size=7).digest())


def _blend(values: np.ndarray, knots: np.ndarray) -> sparse.csr_array:
    """`[rows, knots]`: weights that add up to 1, or none for NaN. Beyond the last knot nothing changes."""
    distinct = np.unique(knots)
    place = np.interp(values, distinct, np.arange(len(distinct)))
    weights = (1 - abs(place[:, None] - np.arange(len(knots)))).clip(0)
    return sparse.csr_array(np.where(np.isnan(values)[:, None], 0, weights).astype(np.float32))
