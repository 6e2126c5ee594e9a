"""One logistic regression for each subtree."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import reduce_rows
from hierloss.methods._method import Method

_SCALE = 2.0  # the head starts with scores for a hinge; log-odds are larger


class PlugIn(Method):
    """Answers with the deepest node whose subtree has an estimated probability above ½.

    The estimates need not agree with one another; of several on one level the likeliest wins. Internal
    labels get a regression for "exactly this node" as well, which only `label_logits` reads.
    """

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)
        self.head = CascadeHead(in_features, tree)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, target)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        labels, counted = self._labels(features, target)
        u, positives = self._log_odds(features), tables.target_columns[labels]
        inside = torch.zeros_like(u).scatter_(1, positives, 1.0)
        losses = F.binary_cross_entropy_with_logits(u, inside, reduction="none")
        return reduce_rows((losses * tables.membership.any(1)).sum(1), counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        u, levels = self._log_odds(features)[:, : len(self.tree)], self._tables(features.device).levels
        deepest = torch.where(u > 0, levels, 0).amax(1, keepdim=True)
        return u.masked_fill(levels != deepest, -torch.inf).argmax(1)

    def label_logits(self, features: Tensor) -> Tensor:
        tables = self._tables(features.device)
        return F.logsigmoid(self._log_odds(features).index_select(1, tables.label_columns[tables.labels]))

    def _log_odds(self, features: Tensor) -> Tensor:
        return self.head(features).float() * _SCALE
