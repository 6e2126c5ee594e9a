"""Every public module, each inside a small model of a user's that gives a loss and answers."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import hierloss
from hierloss import Hierarchy
from hierloss.methods._keys import METHODS

PATHS = ["a", "b > c", "b > d > e", "b > d > f", "g > h > i", *(f"j > k{n}" for n in range(3))]
TREE, WIDTH = Hierarchy.from_classes(PATHS), 8
TARGET = TREE.labels.repeat(3)
FEATURES = 3 * torch.eye(WIDTH).repeat(3, 1) + torch.randn(
    24, WIDTH, generator=torch.Generator().manual_seed(0)
)
OPTIONS = {"weight": list(range(1, 9)), "label_smoothing": 0.1, "partial_labels": True}


class Model(nn.Module):
    """Each builds a tree of its own, so that damage to one shows against another."""

    def __init__(self):
        super().__init__()
        self.tree, self.body = Hierarchy.from_classes(PATHS), nn.Linear(WIDTH, WIDTH)

    def trained(self):
        """With state that differs from a new model's."""
        features, target = batch_for(self)
        with torch.no_grad():
            for weight in self.parameters():
                weight += 0.3 * torch.randn(weight.shape).to(weight.device)
            self.fit(self.body(features + 0.1), target)  # so that no row lies on a threshold
        return self

    def forward(self, features, target):
        return self.loss_and_answers(self.body(features), target)


class Parts(Model):
    def __init__(self, kind, **options):
        super().__init__()
        self.head = hierloss.CascadeHead(WIDTH, self.tree, kind=kind)
        self.criterion = hierloss.CascadeHingeLoss(self.tree, level_weights=[1, 0.3, 2], **options)
        self.decoder = hierloss.CascadeDecoder(self.tree)

    def fit(self, features, target):
        self.decoder.tune(self.head.initialize(features, target)(features), target)

    def loss_and_answers(self, features, target):
        scores = self.head(features)
        return self.criterion(scores, target.flip(0)), self.decoder(scores)


class WithMethod(Model):
    def __init__(self, key, **options):
        super().__init__()
        self.method = METHODS[key](WIDTH, self.tree, **options)

    def fit(self, features, target):
        self.method.initialize(features, target)
        self.method.tune([(features, target)])

    def loss_and_answers(self, features, target):
        return self.method.loss(features, target.flip(0)), self.method(features)


class Flat(Model):
    def __init__(self):
        super().__init__()
        self.calibrator, self.decoder = hierloss.Calibrator(self.tree), hierloss.MajorityDecoder(self.tree)

    def fit(self, logits, target):
        self.calibrator.fit(logits, target)

    def loss_and_answers(self, logits, target):
        loss = -self.calibrator.probabilities(logits).gather(1, target[:, None]).log().mean()
        return loss, torch.stack([self.calibrator(logits), self.decoder(logits.softmax(1))])


def _best(scores):
    return tuple(scores.softmax(1).max(1))


class Template(Model):
    def __init__(self):
        super().__init__()
        loss = partial(F.cross_entropy, reduction="none")
        self.cascade = hierloss.CascadeTemplate(self.tree, loss=loss, predictor=_best, thresholds=0.5)
        self.levels = nn.ModuleList(nn.Linear(WIDTH, size) for size in self.cascade.level_sizes)

    def fit(self, features, target):
        self.cascade.thresholds -= 0.25

    def loss_and_answers(self, features, target):
        scores = [level(features) for level in self.levels]
        return self.cascade.loss(scores, target), self.cascade(scores)


class Sets(Model):
    """On the tree, or on a graph of its size in which some nodes have two parents."""

    def __init__(self, loss, *, as_tree):
        super().__init__()
        parents = Hierarchy.from_paths(PATHS).parents.tolist()
        edges = [(str(parent), str(node)) for node, parent in enumerate(parents) if node]
        graph = self.tree if as_tree else hierloss.LabelGraph.from_edges([*edges, ("1", "6"), ("5", "12")])
        self.head, self.criterion = hierloss.GraphHead(WIDTH, graph), loss(graph)
        self.decoder = hierloss.GraphDecoder(graph, threshold=-0.5)

    def fit(self, features, target):
        self.head.initialize(self.tree.multi_hot(target))

    def loss_and_answers(self, features, target):
        scores = self.head(features)
        return self.criterion(scores, self.tree.multi_hot(target.flip(0))), self.decoder(scores)


CASES = {
    "independent head": partial(Parts, "independent"),
    "coupled head": partial(Parts, "coupled"),
    "a loss with options": partial(Parts, "coupled", **OPTIONS),
    "cascade with options": partial(WithMethod, "cascade", hidden=4, **OPTIONS),
    "calibrator and majority": Flat,
    "template": Template,
    "sets in a graph": partial(Sets, hierloss.GraphHingeLoss, as_tree=False),
    "sets in a tree": partial(Sets, hierloss.GraphLogisticLoss, as_tree=True),
} | {key: partial(WithMethod, key) for key in METHODS}


def batch_for(model):
    weight = next(model.parameters())
    return FEATURES.to(weight.device, weight.dtype), TARGET.to(weight.device)


def outcome(model, call=None):
    """The loss, the answers and the gradients."""
    loss, answers = (model if call is None else call)(*batch_for(model))
    return loss, answers, torch.autograd.grad(loss, list(model.parameters()))
