"""Cascades from the paper's template, with other losses than one-versus-all at each level."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.template import CascadeTemplate
from hierloss._core.tree_module import Constant
from hierloss.methods._affine import Affine
from hierloss.methods._method import Batches, Method

_SCALE = 4.0  # the starting score of a typical row that lies along its weight vector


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


class BepCascade(Method):
    """Per level (1 + max_k −B_k(t) · u_k)₊, where B(t) is the level's class t in binary, as ±1.

    A level answers with the node that the signs of its scores spell, if every |u_k| is above τ.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.cascade = CascadeTemplate(tree, loss=_bep_hinge, predictor=_spell, thresholds=0.5)
        self._widths = [(size - 1).bit_length() for size in self.cascade.level_sizes]
        self.bits = Affine(in_features, sum(self._widths))
        tables = tables_of(tree)
        codes = [_code(tables.classes_at(j, tables.labels), width) for j, width in enumerate(self._widths, 1)]
        self._codes = Constant(torch.cat(codes, 1).float())

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Point each bit's weight vector from the mean of its negative rows to that of its positive ones."""
        sums, counts, length = self.bits.center_on(features, target, self.tree)
        codes = self._codes.on(sums.device)
        balance = counts.float() @ codes / counts.sum()
        directions = F.normalize((codes - balance).T @ sums, dim=1)
        self.bits.weight.copy_(directions * _SCALE / length)
        self.bits.bias.copy_(balance)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.cascade.loss(self._scores(features), target)

    def predict(self, features: Tensor) -> Tensor:
        return self.cascade(self._scores(features))

    def label_logits(self, features: Tensor) -> Tensor:
        return F.linear(self.bits(features), self._codes.on(features.device)).float()

    def tune(self, batches: Batches) -> None:
        self.cascade.tune_batches((self._scores(features), target) for features, target in batches)

    def _scores(self, features: Tensor) -> list[Tensor]:
        return list(self.bits(features).split(self._widths, 1))


def _code(classes: Tensor, width: int) -> Tensor:
    return (classes[:, None] >> torch.arange(width, device=classes.device) & 1) * 2 - 1


def _bep_hinge(u: Tensor, classes: Tensor) -> Tensor:
    return (1 - (_code(classes, u.shape[1]) * u).amin(1)).relu()


def _spell(u: Tensor) -> tuple[Tensor, Tensor]:
    return u.abs().amin(1), ((u > 0).long() << torch.arange(u.shape[1], device=u.device)).sum(1)
