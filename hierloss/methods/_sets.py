"""The method for sets of labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.graph import LabelGraph
from hierloss._core.graph_modules import GraphHead, GraphLogisticLoss
from hierloss.methods._method import HiddenLayer

_START = 8.0  # the log-odds that a row gains by lying just in the direction of a node's mean


class SetMethod(nn.Module):
    """A `GraphHead` with the logistic loss, after a hidden layer of width `hidden` unless that is 0.

    It has the calls of a `Method`, but its targets and answers are sets, `[rows, len(graph) - 1]`.
    """

    def __init__(self, in_features: int, graph: LabelGraph, *, hidden: int = 0) -> None:
        super().__init__()
        self.in_features, self.tree = in_features, graph
        self.options: dict[str, Any] = {"hidden": hidden}
        self.hidden = HiddenLayer(in_features, hidden) if hidden else nn.Identity()
        self.head, self.criterion = GraphHead(in_features, graph), GraphLogisticLoss(graph)

    @torch.no_grad()
    def point_at_means(self, features: Tensor, target: Tensor) -> None:
        """Point each node's weights at the mean of its rows, in the first features, which are centred."""
        length = features.square().sum(1).mean().sqrt().clamp_min(1e-6)
        share = target.mean(0, keepdim=True)  # so that a node of all rows, or of none, points nowhere
        self.head.weight[:, : features.shape[1]] = F.normalize((target - share).T @ features) * (
            _START / length
        )

    @torch.no_grad()
    def randomize(self, start: int, length: float) -> None:
        """Give each node a random vector of this length in the features from `start` on."""
        weight = self.head.weight[:, start:]
        weight.copy_(length * F.normalize(torch.randn(weight.shape)))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return self.criterion(self.head.unordered(self.hidden(features)), target)

    def label_logits(self, features: Tensor) -> Tensor:
        """The log-odds of each node but the root."""
        return self.head(self.hidden(features))

    def predict(self, features: Tensor) -> Tensor:
        return self.label_logits(features) > 0
