"""Encoders whose features are whitened: centred, and evened out between directions."""

from typing import Any

import torch
from torch import Tensor, nn

from hierloss.encoders._encoder import FEATURE_LENGTH, Embedded, Encoder


class WhitenedEncoder(Encoder):
    """An encoder whose `_raw` features go through a whitening, and in training through dropout.

    The whitening is fitted to the training rows' raw features, which may first be cached or shared out.
    """

    whitening: "Whitening"
    dropout: nn.Dropout
    mixed_precision = True

    def forward(self, batch: Any) -> Tensor:
        return self.dropout(self.whitening(self._raw(batch)))

    def unweighted(self, batch: Any) -> Tensor:
        return self.dropout(batch.features) if isinstance(batch, Embedded) else self(batch)

    def is_settled(self) -> bool:
        return bool(self.whitening.fitted)

    def fit_whitening(self, raw: Tensor, target: Tensor) -> None:
        self.whitening.fit(raw, target)

    def whiten(self, raw: Tensor) -> Tensor:
        return self.whitening(raw)

    def settle(self) -> None:
        self.whitening.fitted.fill_(True)

    def use_mixed_precision(self, wanted: bool) -> None:
        self.mixed_precision = wanted

    def _raw(self, batch: Any) -> Tensor:
        raise NotImplementedError


class Whitening(nn.Module):
    """Centres features and multiplies them by (S + mean eigenvalue)^-½, for S the scatter within labels.

    That plays down what varies among the rows of a label, so the class means are a better start. Fitted
    or not, it scales features of length about 1 to length about 6.
    """

    center: Tensor
    matrix: Tensor
    fitted: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(features))
        self.register_buffer("matrix", torch.eye(features) * FEATURE_LENGTH)
        self.register_buffer("fitted", torch.tensor(0.0))  # no bool, which could not be averaged

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.center.to(features.device)) @ self.matrix.to(features.device)

    def fit(self, features: Tensor, target: Tensor, scale: Tensor | None = None) -> None:
        """`scale` has a factor for each feature, which is applied first."""
        scale = torch.ones(features.shape[1]) if scale is None else scale
        _, labels, counts = target.unique(return_inverse=True, return_counts=True)
        sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
        means = sums / counts[:, None]
        center = features.mean(0)
        within, total = (_scatter(features - mean) * scale.outer(scale) for mean in (means[labels], center))
        variances, directions = torch.linalg.eigh(within)
        matrix = directions * (variances + variances.mean() + 1e-6).rsqrt() @ directions.T
        length = (matrix @ total @ matrix).trace().clamp_min(1e-6).sqrt()
        self.center.copy_(center)
        self.matrix.copy_(scale[:, None] * matrix * FEATURE_LENGTH / length)
        self.fitted.fill_(True)


def _scatter(rows: Tensor) -> Tensor:
    return (rows.T @ rows).double() / len(rows)
