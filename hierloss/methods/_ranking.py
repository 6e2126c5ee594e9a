"""Ranking the labels by weighted pairwise comparisons."""

from torch import Tensor

from hierloss.methods._best_label import BestLabel, leads


class Ranking(BestLabel):
    """Σ_y′ ℓ(y, y′) · (1 + u_y′ − u_y)₊: the truth should outrank every label, the far ones above all."""

    _scale = 0.4

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return (self._distances(truth) * (1 + leads(u, truth)).relu()).sum(1)
