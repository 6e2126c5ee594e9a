"""The baseline that always answers with the root."""

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss.methods._method import Method
from hierloss.methods._targets import checked_target


class Root(Method):
    """Learns nothing and has no parameters. Its tree distance is the mean depth of the labels."""

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        checked_target(features, target, self._tables(features.device))
        return features[:, :0].float().sum()  # 0, through which an encoder can still be differentiated

    def predict(self, features: Tensor) -> Tensor:
        return torch.zeros(features.shape[0], dtype=torch.long, device=features.device)

    def label_logits(self, features: Tensor) -> Tensor:
        labels = self._tables(features.device).labels
        return torch.zeros(features.shape[0], len(labels), device=features.device)
