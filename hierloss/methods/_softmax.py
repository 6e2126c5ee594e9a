"""Cross-entropy over the labels, answered with the deepest node whose probability is above ½."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.temperature import fit_logit_scale
from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.loss import reduce_rows
from hierloss._core.majority import MajorityDecoder
from hierloss.methods._headed import Headed
from hierloss.methods._method import Batches, checked_target


class Softmax(Headed):
    """The head of `Cascade` trained with cross-entropy, with a fitted temperature and `MajorityDecoder`."""

    logit_scale: Tensor

    def __init__(self, in_features: int, tree: Hierarchy, *, hidden: int = 0) -> None:
        super().__init__(CascadeHead(in_features, tree, kind="coupled"), hidden=hidden)
        self.decoder = MajorityDecoder(tree)
        self.register_buffer("logit_scale", torch.ones(()))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        tables = self._tables(features.device)
        labels, counted = checked_target(features, target, tables)
        index = torch.searchsorted(tables.labels, labels)
        losses = F.cross_entropy(self.label_logits(features).float(), index, reduction="none")
        return reduce_rows(losses, counted, "mean")

    def predict(self, features: Tensor) -> Tensor:
        return self.decoder((self.label_logits(features).float() * self.logit_scale).softmax(-1))

    def tune(self, batches: Batches) -> None:
        self.logit_scale.fill_(fit_logit_scale(self.tree, self.label_logits, list(batches)))
