"""Cross-entropy over the labels, answered with the deepest node whose probability is above ½."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.temperature import fit_logit_scale
from hierloss._core.classes import checked_target
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import reduce_rows
from hierloss._core.majority import MajorityDecoder
from hierloss.methods._headed import Headed
from hierloss.methods._method import Batches


class Softmax(Headed):
    """The head of `Cascade` trained with cross-entropy, with a fitted temperature and `MajorityDecoder`."""

    logit_scale: Tensor

    def __init__(
        self, in_features: int, tree: Hierarchy, *, hidden: int = 0, partial_labels: bool = False
    ) -> None:
        super().__init__(
            CascadeHead(in_features, tree, kind="coupled"), hidden=hidden, partial_labels=partial_labels
        )
        self.decoder = MajorityDecoder(tree, classes=tree.labels)
        self._add_buffer("logit_scale", torch.ones((), device="cpu"))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        if self._target_options:  # −log of the probability of the target's subtree
            nodes, counted = checked_target(target, self.tree, any_node=True)
            within = tables.ancestors[tables.labels].T[tables.levels[nodes]] == nodes[..., None]
            within &= tables.is_broader[nodes][..., None] | (tables.labels == nodes[..., None])
            log_p = self.label_logits(features).float().log_softmax(-1)
            return reduce_rows(-log_p.masked_fill(~within, -torch.inf).logsumexp(-1), counted, "mean")
        labels, counted = self._labels(features, target)
        index = torch.searchsorted(tables.labels, labels)
        losses = F.cross_entropy(self.label_logits(features).float(), index, reduction="none")
        return reduce_rows(losses, counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder((self.label_logits(features).float() * self.logit_scale).softmax(-1))

    def tune(self, batches: Batches) -> None:
        rows = [(features, self._exact(target)) for features, target in batches]
        self.logit_scale.fill_(fit_logit_scale(self.tree.labels, self.label_logits, rows))
