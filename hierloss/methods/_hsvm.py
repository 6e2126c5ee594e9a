"""The hierarchical SVMs of Cai and Hofmann (2004). A label's score is a sum along its path."""

from torch import Tensor

from hierloss.methods._best_label import BestLabel, leads


class HsvmMargin(BestLabel):
    """max_y′ ℓ(y, y′) + u_y′ − u_y: a farther label must be beaten by a wider margin."""

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return (self._distances(truth) + leads(u, truth)).max(1).values


class HsvmSlack(BestLabel):
    """max_y′ ℓ(y, y′) · (1 + u_y′ − u_y): the margin is 1, and a farther label within it costs more."""

    _scale = 0.4

    def _losses(self, u: Tensor, truth: Tensor) -> Tensor:
        return (self._distances(truth) * (1 + leads(u, truth))).max(1).values
