"""The cascade hinge loss and its decoder, on either kind of head."""

from typing import Any

import torch
from torch import Tensor

from hierloss._core.decoder import CascadeDecoder
from hierloss._core.fused import blocked_proposals, fused_cascade_loss
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import CascadeHingeLoss, Scores
from hierloss.methods._headed import Headed
from hierloss.methods._method import Batches

# The width from which the scores are not stored. The fused loss waits for a GPU, so it must save more there.
_FUSED_ON_CPU, _FUSED_ON_GPU = 1_000, 50_000


class _HingeCascade(Headed):
    def __init__(self, head: CascadeHead, **options: Any) -> None:
        super().__init__(head, **options)
        self.criterion, self.decoder = CascadeHingeLoss(head.tree), CascadeDecoder(head.tree)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.criterion(self.head(self.hidden(features)), target)

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder(self._to_decode(features))

    @torch.no_grad()
    def tune(self, batches: Batches) -> None:
        self.decoder.tune_batches((self._to_decode(features), target) for features, target in batches)

    def _to_decode(self, features: Tensor) -> Scores:
        return self.head(self.hidden(features))


class Cascade(_HingeCascade):
    """The default: a coupled `CascadeHead`, `CascadeHingeLoss` and `CascadeDecoder` in one module."""

    def __init__(self, in_features: int, tree: Hierarchy, *, hidden: int = 0, margin: float = 2.0) -> None:
        super().__init__(
            CascadeHead(in_features, tree, kind="coupled", margin=margin), hidden=hidden, margin=margin
        )


class OvaCascade(_HingeCascade):
    """The paper's form: `CascadeHingeLoss` on one independent score per column.

    On a large tree the head and the loss are computed together, without storing the scores.
    """

    def __init__(self, in_features: int, tree: Hierarchy, *, hidden: int = 0) -> None:
        super().__init__(CascadeHead(in_features, tree), hidden=hidden)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        if not self._is_large(features):
            return super().loss(features, target)
        return fused_cascade_loss(*self._operands(features), target, self.tree)

    def _to_decode(self, features: Tensor) -> Scores:
        if not self._is_large(features):
            return super()._to_decode(features)
        return blocked_proposals(*self._operands(features), self.tree)

    def _is_large(self, features: Tensor) -> bool:
        least = _FUSED_ON_CPU if features.is_cpu else _FUSED_ON_GPU
        return self.tree.num_scores >= least and not torch.compiler.is_compiling()

    def _operands(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden(features) - self.head.center, self.head.weight, self.head.bias
