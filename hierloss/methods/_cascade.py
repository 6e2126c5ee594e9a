"""The cascade hinge loss and its decoder, on either kind of head."""

import torch
from torch import Tensor

from hierloss._core.decoder import CascadeDecoder
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import CascadeHingeLoss
from hierloss.methods._method import Batches, Method


class Cascade(Method):
    """ψ_cas on a coupled head with path sums, decoded with tuned thresholds."""

    def __init__(self, in_features: int, tree: Hierarchy, *, margin: float = 2.0) -> None:
        super().__init__(in_features, tree, margin=margin)
        self.head = CascadeHead(in_features, tree, kind="coupled", margin=margin)
        self.criterion, self.decoder = CascadeHingeLoss(tree), CascadeDecoder(tree)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.criterion(self.head(features), target)

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder(self.head(features))

    def label_logits(self, features: Tensor) -> Tensor:
        return self.head.label_logits(features)

    @torch.no_grad()
    def tune(self, batches: Batches) -> None:
        self.decoder.tune_batches((self.head(features), target) for features, target in batches)


class OvaCascade(Cascade):
    """ψ_cas on independent one-versus-all heads, as in the paper."""

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        Method.__init__(self, in_features, tree)
        self.head = CascadeHead(in_features, tree)
        self.criterion, self.decoder = CascadeHingeLoss(tree), CascadeDecoder(tree)
