"""Evening out the directions in which rows of one label differ."""

import torch
from torch import Tensor, nn

from hierloss.encoders._encoder import FEATURE_LENGTH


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
        self.register_buffer("fitted", torch.tensor(False))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.center.to(features.device)) @ self.matrix.to(features.device)

    def fit(self, features: Tensor, target: Tensor) -> None:
        _, labels, counts = target.unique(return_inverse=True, return_counts=True)
        means = (
            features.new_zeros(len(counts), features.shape[1]).index_add_(0, labels, features)
            / counts[:, None]
        )
        center = features.mean(0)
        within, total = _scatter(features - means[labels]), _scatter(features - center)
        variances, directions = torch.linalg.eigh(within)
        matrix = directions * (variances + variances.mean() + 1e-6).rsqrt() @ directions.T
        length = (matrix @ total @ matrix).trace().clamp_min(1e-6).sqrt()
        self.center.copy_(center)
        self.matrix.copy_(matrix * FEATURE_LENGTH / length)
        self.fitted.fill_(True)


def _scatter(rows: Tensor) -> Tensor:
    return (rows.T @ rows).double() / len(rows)
