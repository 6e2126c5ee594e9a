"""One-vs-all, blind to the tree."""

from torch import Tensor

from hierloss._core.loss import ova_hinge
from hierloss.methods._best_label import BestLabel


class FlatOva(BestLabel):
    """(1 − u_y)₊ + Σ_{y′≠y} (1 + u_y′)₊ over the labels, each with a weight vector of its own."""

    _path_sums = False
    _scale = 0.4
    _shift = -3.0

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return ova_hinge(u, truth)
