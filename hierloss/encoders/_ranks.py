"""Numeric features by their ranks, so that skew, outliers and missing values do no harm."""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.special import ndtri
from torch import Tensor, nn

from hierloss.encoders._encoder import FEATURE_LENGTH, Encoder, Prepared

_KNOTS = 128


class RankEncoder(Encoder):
    """Turns a value into the normal score of its rank among the training rows, and a missing one into 0.

    With a `depth`, that many hidden layers of `width` units follow, and training adds noise to the scores.
    """

    _cpu_tables = ("knots", "scores")
    knots: Tensor  # [features, _KNOTS]: some of a column's values, ascending
    scores: Tensor  # what each becomes

    def __init__(self, *, width: int = 0, depth: int = 0, dropout: float = 0.0, in_features: int = 0) -> None:
        super().__init__()
        self.options: dict[str, Any] = {"width": width, "depth": depth, "dropout": dropout}
        self._build(in_features)

    def _build(self, in_features: int) -> None:
        self.options["in_features"] = self.out_features = in_features
        self.knots = torch.zeros(in_features, _KNOTS)
        self.scores = torch.zeros(in_features, _KNOTS)
        self.layers = nn.Sequential()
        for _ in range(self.options["depth"] if in_features else 0):
            linear = nn.Linear(self.out_features, self.options["width"])
            self.layers.extend([linear, nn.GELU(), nn.Dropout(self.options["dropout"])])
            self.out_features = self.options["width"]

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        if inputs.ndim != 2:
            raise ValueError(f"features must have the shape [rows, features], got {list(inputs.shape)}")
        self._build(inputs.shape[1])
        variance = 0.0
        for at, column in enumerate(inputs.T):
            if len(known := np.sort(column[np.isfinite(column)])) and known[0] < known[-1]:
                knots, scores = _normal_scores(known)
                self.knots[at], self.scores[at] = torch.from_numpy(knots), torch.from_numpy(scores)
                variance += np.interp(known, knots, scores).var()
        if not variance:
            raise ValueError("every training row has the same features")
        self.scores *= FEATURE_LENGTH / variance**0.5

    def prepare(self, inputs: Any) -> Tensor:
        values = np.asarray(inputs.toarray() if sparse.issparse(inputs) else inputs, np.float32)
        if values.shape[1:] != self.knots.shape[:1]:
            raise ValueError(
                f"the model takes rows of {len(self.knots)} features, got shape {list(values.shape)}"
            )
        if np.isinf(values).any():
            raise ValueError("the features hold infinity; a missing value is NaN")
        columns = map(np.interp, values.T, self.knots.numpy(), self.scores.numpy())
        return torch.from_numpy(np.where(np.isnan(values), 0, np.stack(list(columns), 1))).float()

    def prepare_all(self, inputs: Any) -> Prepared:
        values = self.prepare(inputs)
        return Prepared(len(values), values.__getitem__, at_once=4096)

    def forward(self, values: Tensor) -> Tensor:
        if self.training and len(self.layers):  # half of a column's standard deviation
            values = values + torch.randn_like(values) * (0.5 * FEATURE_LENGTH / values.shape[1] ** 0.5)
        return self.layers(values)


def _normal_scores(known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Knots among sorted values, and their centred scores. Just two values lie 2 apart, however rare."""
    knots = known[np.linspace(0, len(known) - 1, _KNOTS).round().astype(int)]
    if len(np.unique(known)) == 2:
        scores = np.where(knots == known[0], -1.0, 1.0)
    else:
        scores = ndtri((known.searchsorted(knots) + known.searchsorted(knots, "right")) / (2 * len(known)))
    return knots, scores - np.interp(known, knots, scores).mean()
