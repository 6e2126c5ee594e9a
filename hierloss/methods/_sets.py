"""The method for sets of labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.graph import LabelGraph
from hierloss._core.graph_modules import GraphHead, GraphHingeLoss, GraphLogisticLoss
from hierloss._core.loss import reduce_rows
from hierloss.methods._method import Batches, HiddenLayer

_START = 8.0  # the log-odds that a row gains by lying just in the direction of a node's mean


class SetMethod(nn.Module):
    """A `GraphHead` with the logistic loss or a hinge, after any hidden layer of width `hidden`.

    It has the calls of a `Method`, but its targets and answers are sets, `[rows, len(graph) - 1]`.
    """

    def __init__(self, in_features: int, graph: LabelGraph, *, hidden: int = 0, hinge: bool = False) -> None:
        super().__init__()
        self.in_features, self.tree = in_features, graph
        self.options: dict[str, Any] = {"hidden": hidden, "hinge": hinge}
        self.hidden = HiddenLayer(in_features, hidden) if hidden else nn.Identity()
        self.head = GraphHead(in_features, graph)
        self.criterion = (GraphHingeLoss if hinge else GraphLogisticLoss)(graph, reduction="none")

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Start from each node's frequency, and point it at the mean of its rows' centred features."""
        target = target.float()
        self.head.initialize(target)
        if features.any():
            length = features.square().sum(1).mean().sqrt().clamp_min(1e-6)
            share = target.mean(0, keepdim=True)  # so that a node of all rows, or of none, points nowhere
            self.head.weight.copy_(F.normalize((target - share).T @ features) * (_START / length))

    @torch.no_grad()
    def randomize(self, start: int, length: float) -> None:
        """Give each node a random vector of this length in the features from `start` on."""
        weight = self.head.weight[:, start:]
        weight.copy_(length * F.normalize(torch.randn(weight.shape)))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        """A row whose target is all -100 does not count."""
        losses = self.criterion(self.head.unordered(self.hidden(features)), target.clamp_min(0))
        return reduce_rows(losses, target[:, 0] >= 0, "mean")

    def label_logits(self, features: Tensor) -> Tensor:
        """The log-odds of each node but the root."""
        return self.head(self.hidden(features))

    def predict(self, features: Tensor) -> Tensor:
        return self.label_logits(features) > 0

    def tune(self, batches: Batches) -> None:
        """Nothing: the best answer is every node above ½, and calibration is the decider's."""
