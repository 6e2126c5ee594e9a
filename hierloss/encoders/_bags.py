"""Encoders that add up a learnt vector for each item of a row, and the one for its categories and numbers."""

from collections import Counter
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.tensors import is_eager_cpu
from hierloss._data.inputs import Texts
from hierloss.encoders._encoder import Encoder

_KNOTS, _MOST_CATEGORIES = 9, 2**15


class Bags(NamedTuple):
    """Some rows' items and their weights, end to end, and where each row starts."""

    items: Tensor
    weights: Tensor
    starts: Tensor


class BagEncoder(Encoder):
    """The weighted sum of a row's items' vectors, which start at zero. Training drops some of the items.

    The sum is multiplied by `gain`, which makes Adam move it that much faster.
    """

    def __init__(self, width: int, *, dropout: float, gain: float) -> None:
        super().__init__()
        self.out_features, self.dropout, self._gain = width, nn.Dropout(dropout), gain
        self.resize(0)

    def resize(self, items: int) -> None:
        self.vectors = nn.Parameter(torch.zeros(items, self.out_features))

    def weigh(self, inputs: Any) -> sparse.csr_array:
        """`[rows, items]`: the weight of each item in each row."""
        raise NotImplementedError

    def prepare(self, inputs: Any) -> Bags:
        return as_bags(self.weigh(inputs))

    def forward(self, bags: Bags | Tensor) -> Tensor:
        """It also takes the weights as one dense tensor."""
        if isinstance(bags, Tensor):
            return bags @ self.vectors * self._gain
        weights = self.dropout(bags.weights) * self._gain
        add_up = _BagSums.apply if self.training and is_eager_cpu(self.vectors) else _sums
        return add_up(self.vectors, bags.items, weights, bags.starts)


def _sums(vectors: Tensor, items: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    return F.embedding_bag(items, vectors, starts, mode="sum", per_sample_weights=weights)


class _BagSums(torch.autograd.Function):
    """`_sums` with a gradient that the CPU makes much sooner: each item's bag of the rows that hold it."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, items: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
        kept = weights.nonzero()[:, 0]  # dropout leaves many at zero
        ctx.size, rows = len(vectors), torch.searchsorted(starts, kept, right=True) - 1
        ctx.save_for_backward(items := items[kept], weights := weights[kept], rows)
        return _sums(vectors.detach(), items, weights, torch.searchsorted(kept, starts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        items, weights, rows = ctx.saved_tensors
        items, order = items.sort(stable=True)
        used, uses = items.unique_consecutive(return_counts=True)
        sums = _sums(grad.contiguous(), rows[order], weights[order], uses.cumsum(0) - uses)
        # NumPy takes pages that are zero already, where torch would clear them again.
        zeros = torch.from_numpy(np.zeros((ctx.size, grad.shape[1] * grad.itemsize), np.uint8))
        return zeros.view(grad.dtype).index_copy_(0, used, sums), None, None, None


def as_bags(rows: sparse.csr_array) -> Bags:
    items, weights, starts = map(torch.from_numpy, (rows.indices, rows.data, rows.indptr[:-1]))
    return Bags(items.long(), weights.float(), starts.long())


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
        rows = Texts.of(inputs)
        uses = Counter(key for values in rows.categories for key in _keys(values))
        keys = sorted(key for key, times in uses.most_common(_MOST_CATEGORIES) if times > 1)
        columns = (x[~np.isnan(x)] for x in rows.numbers.astype(float).T)
        knots = [np.quantile(x if len(x) else [0], np.linspace(0, 1, _KNOTS)) for x in columns]
        self._hold(torch.tensor(keys).long(), torch.tensor(np.reshape(knots, (-1, _KNOTS))).float())

    def weigh(self, inputs: Sequence[str]) -> sparse.csr_array:
        rows = Texts.of(inputs)
        items = {key: item for item, key in enumerate(self.keys.tolist())}
        known = sparse.lil_array((len(rows), len(items) + 1), dtype=np.float32)
        for at, values in enumerate(rows.categories):
            for key in items.keys() & _keys(values):
                known[at, items[key]] = 1
        numbers = rows.numbers if rows.numbers.shape[1] else np.full((len(rows), len(self.knots)), np.nan)
        return sparse.hstack([known, *map(_blend, numbers.T, self.knots.numpy())], format="csr")

    def known_columns(self, inputs: Any) -> list[bool]:
        rows, keys = Texts.of(inputs), set(self.keys.tolist())
        known = [any(_key(at, x) in keys for x in set(column)) for at, column in enumerate(rows.categories.T)]
        return known + np.isfinite(rows.numbers).any(0).tolist()


def _keys(categories: Sequence[str]) -> list[int]:
    return [_key(at, value) for at, value in enumerate(categories) if value]


def _key(column: int, value: str) -> int:
    return int.from_bytes(blake2b(f"{column} {value}".encode(errors="replace"), digest_size=7).digest())


def _blend(values: np.ndarray, knots: np.ndarray) -> sparse.csr_array:
    """`[rows, knots]`: weights that add up to 1, or none for NaN. Beyond the last knot nothing changes."""
    distinct = np.unique(knots)
    place = np.interp(values, distinct, np.arange(len(distinct)))
    weights = (1 - abs(place[:, None] - np.arange(len(knots)))).clip(0)
    return sparse.csr_array(np.where(np.isnan(values)[:, None], 0, weights).astype(np.float32))
