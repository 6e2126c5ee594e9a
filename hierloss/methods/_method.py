"""The contract that every method keeps, and the simplest method that keeps it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hierloss._core.checks import check_rows
from hierloss._core.classes import checked_target
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.tree_module import TreeModule

Batches = Iterable[tuple[Tensor, ...]]  # of features and their target


class Method(TreeModule, ABC):
    """A module from features `[rows, in_features]` to nodes, trained and used through five calls.

    Targets are node ids; rows whose target is -100 are ignored. All that `initialize` and `tune` find
    is in the module's state. Subclasses pass their keyword options on, to be saved with the model.
    """

    def __init__(self, in_features: int, tree: Hierarchy, **options: Any) -> None:
        super().__init__(tree, fingerprint=True)
        self.in_features, self._options = in_features, options

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that it was built with."""
        return dict(self._options)

    def initialize(self, features: Tensor, target: Tensor) -> None:
        """Choose starting weights from the training rows."""

    @abstractmethod
    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        """The mean loss of the rows, a scalar."""

    @abstractmethod
    def predict(self, features: Tensor) -> Tensor:
        """A node id for each row."""

    @abstractmethod
    def label_logits(self, features: Tensor) -> Tensor:
        """`[rows, labels]` in the order of `tree.labels`; their scale is left to the calibrator."""

    def tune(self, batches: Batches) -> None:
        """Fit the decision rule to `(features, target)` batches of validation rows, seen once."""

    def forward(self, features: Tensor) -> Tensor:
        return self.predict(features)

    def _labels(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """A label for every row of `features`, and the mask of the rows that are not ignored."""
        labels, counted = checked_target(target, self.tree)
        check_rows(features, target)
        return labels, counted


def tuned_state(method: Method) -> dict[str, Tensor]:
    """The buffers that `tune` sets in a built-in method."""
    return {name: x for name, x in method.named_buffers() if name.endswith(("thresholds", "logit_scale"))}


class Root(Method):
    """Learns nothing and has no parameters. Its tree distance is the mean depth of the labels."""

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, tree)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        self._labels(features, target)
        return features[:, :0].float().sum()  # 0, through which an encoder can still be differentiated

    def predict(self, features: Tensor) -> Tensor:
        return torch.full(features.shape[:1], self.tree.root, device=features.device)

    def label_logits(self, features: Tensor) -> Tensor:
        labels = self._tables(features.device).labels
        return torch.zeros(features.shape[0], len(labels), device=features.device)
