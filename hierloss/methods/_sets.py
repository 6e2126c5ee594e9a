"""The method for sets of labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.graph import LabelGraph
from hierloss._core.graph_modules import GraphHead, GraphHingeLoss, GraphLogisticLoss
from hierloss._core.lineage import lineage_of
from hierloss._core.loss import reduce_rows
from hierloss._core.shortlist import SCORED, Matches, Sampler, Scored, Search, logits_at
from hierloss._core.tensors import Blocks
from hierloss.methods._method import Batches, HiddenLayer

_START = 8.0  # the log-odds that a row gains by lying just in the direction of a node's mean
_SOFTMAX = 0.8  # the share of cross-entropy in the loss on a shortlist. It ranks rare labels much sooner


class SetMethod(nn.Module):
    """A `GraphHead` with the logistic loss or a hinge, after any hidden layer of width `hidden`.

    It has the calls of a `Method`, but a target is a row's labels, as in `hierloss._core.lineage`, and an
    answer a mask `[rows, len(graph) - 1]`. A logit is the log-odds that its node is in the row's set.

    With a `shortlist`, as in `Cascade`, it is the log-odds that the node is one of the row's labels. Their
    ancestors follow from them, and so need no place on the list.
    """

    def __init__(
        self,
        in_features: int,
        graph: LabelGraph,
        *,
        hidden: int = 0,
        hinge: bool = False,
        shortlist: int = 0,
        matches: int = 0,
    ) -> None:
        super().__init__()
        self.in_features, self.tree, self.matches = in_features, graph, matches
        self.options: dict[str, Any] = {"hidden": hidden, "hinge": hinge, "shortlist": shortlist}
        self.options["matches"], width = matches, in_features - 2 * matches
        self.hidden = HiddenLayer(width, hidden) if hidden else nn.Identity()
        self.head = GraphHead(width, graph)
        self.criterion = (GraphHingeLoss if hinge else GraphLogisticLoss)(graph, reduction="none")
        self._lineage, self._search = lineage_of(graph), Search()
        self._draw = (
            Sampler(self._lineage.parents.cpu[1:, 0].argsort(stable=True), shortlist) if shortlist else None
        )
        self.has_shortlist = bool(shortlist)
        self.scored_labels = min(SCORED, len(graph) - 1) if shortlist else len(graph) - 1

    def sparse_parameters(self) -> list[nn.Parameter]:
        return [self.head.weight] if self._draw else []

    @torch.no_grad()
    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Start from each node's frequency, and point it at the mean of its rows' centred features."""
        features, _ = Matches.split(features, self.matches)
        lists = [x.long() if self._draw else self._lineage.closed(x) for x in target.split(4096)]
        rows = torch.repeat_interleave(torch.cat([x.count_nonzero(1) for x in lists]))
        columns, order = (torch.cat([x[x > 0] for x in lists]) - 1).sort()
        counts = columns.bincount(minlength=len(self.tree) - 1)
        self.head.bias.copy_(((counts + 0.2) / (len(target) + 1)).logit())
        if features.any():
            length = features.square().sum(1).mean().sqrt().clamp_min(1e-6)
            sums = F.embedding_bag(
                rows[order], features - features.mean(0), counts.cumsum(0) - counts, mode="sum"
            )
            points = (counts < len(target))[:, None]  # a node of all rows, or of none, points nowhere
            self.head.weight.copy_(F.normalize(sums, out=sums).mul_(points * _START / length))

    @torch.no_grad()
    def randomize(self, start: int, length: float) -> None:
        """Give each node a random vector of this length in the features from `start` on."""
        weight = self.head.weight[:, start:]
        weight.copy_(length * F.normalize(torch.randn(weight.shape)))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        """A row whose target is all -100 does not count."""
        (features, matches), labels = self._split(features), target.clamp_min(0).long()
        if not self._draw:
            losses = self.criterion(self.head.unordered(features), self._lineage.filled(labels))
            return reduce_rows(losses, target[:, 0] >= 0, "mean")
        drawn = self._draw(labels[labels > 0] - 1, matches.columns)
        logits = F.linear(
            features, self.head.label_vectors(drawn.columns), self.head.bias[drawn.columns]
        ).float()
        places = (torch.searchsorted(drawn.columns, labels - 1) + 1) * (labels > 0)
        truth = logits.new_zeros(len(logits), logits.shape[1] + 1).scatter_(1, places, 1)[:, 1:]
        terms = F.binary_cross_entropy_with_logits(logits, truth, drawn.weights, reduction="none")
        surprises = (logits + drawn.weights.log()).logsumexp(1, keepdim=True) - logits
        return reduce_rows(terms.lerp(truth * surprises, _SOFTMAX).sum(1), target[:, 0] >= 0, "mean")

    def loss_of_blocks(self, features: Tensor, target: Tensor, blocks: Blocks) -> Tensor:
        return self.loss(features, target)

    def label_logits(self, features: Tensor) -> Tensor:
        """One for each node but the root."""
        features, matches = self._split(features)
        logits = matches.added_to(self.head.unordered(features))
        return logits if self._draw else self.head.ordered(logits)

    def scored(self, features: Tensor) -> Scored:
        if not self._draw:
            return Scored.whole(self.label_logits(features))
        return self._search(self.head, *self._split(features))

    def logits_at(self, features: Tensor, columns: Tensor) -> Tensor:
        if not self._draw:
            return self.label_logits(features)
        return logits_at(self.head, *self._split(features), columns)

    def predict(self, features: Tensor) -> Tensor:
        listed = self.scored(features)
        return (
            listed.logits > 0
            if listed.is_whole
            else self._lineage.filled((listed.columns + 1) * (listed.logits > 0))
        )

    def tune(self, batches: Batches) -> None:
        """Nothing: the best answer is every node above ½, and calibration is the decider's."""

    def _split(self, features: Tensor) -> tuple[Tensor, Matches]:
        features, matches = Matches.split(features, self.matches)
        return self.hidden(features), matches
