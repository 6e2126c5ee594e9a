"""Encoders that add up a learnt vector for each item of a row, such as its n-grams or its categories."""

from typing import Any, NamedTuple

import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss.encoders._encoder import Encoder, Prepared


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
        return _as_bags(self.weigh(inputs))

    def prepare_all(self, inputs: Any) -> Prepared:
        return in_bags(self.weigh(inputs))

    def forward(self, bags: Bags | Tensor) -> Tensor:
        """It also takes the weights as one dense tensor."""
        if isinstance(bags, Tensor):
            return bags @ self.vectors * self._gain
        weights = self.dropout(bags.weights) * self._gain
        return F.embedding_bag(bags.items, self.vectors, bags.starts, mode="sum", per_sample_weights=weights)


def in_bags(weights: sparse.csr_array) -> Prepared:
    """The rows that `weigh` has given, ready to be cut into batches."""
    return Prepared(weights.shape[0], lambda rows: _as_bags(weights[rows.numpy()]))


def _as_bags(rows: sparse.csr_array) -> Bags:
    items, weights, starts = map(torch.from_numpy, (rows.indices, rows.data, rows.indptr[:-1]))
    return Bags(items.long(), weights.float(), starts.long())
