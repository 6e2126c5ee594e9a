"""The cascade of Crammer and Singer's multiclass hinge."""

import torch
from torch import Tensor

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.template import CascadeTemplate
from hierloss.methods._method import Batches, Method


class CsCascade(Method):
    """Per level (1 + max_{i≠t} u_i − u_t)₊; a level answers if its best score leads by more than τ."""

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree)
        self.cascade = CascadeTemplate(tree, loss=_cs_hinge, predictor=_lead_of_best, thresholds=0.5)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.cascade.loss(self._scores(features), target)

    def predict(self, features: Tensor) -> Tensor:
        return self.cascade(self._scores(features))

    def label_logits(self, features: Tensor) -> Tensor:
        return self.head.label_logits(features).float()

    def tune(self, batches: Batches) -> None:
        self.cascade.tune_batches((self._scores(features), target) for features, target in batches)

    def _scores(self, features: Tensor) -> list[Tensor]:
        return self.tree.split_levels(self.head(features))


def _cs_hinge(u: Tensor, classes: Tensor) -> Tensor:
    rival = u.scatter(1, classes[:, None], -torch.inf).max(1).values
    return (1 + rival - u.gather(1, classes[:, None])[:, 0]).relu()


def _lead_of_best(u: Tensor) -> tuple[Tensor, Tensor]:
    best, classes = u.max(1)
    return best - u.scatter(1, classes[:, None], -torch.inf).amax(1), classes
