"""The contract that every method keeps."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss._core.tree_module import TreeModule

Batches = Iterable[tuple[Tensor, Tensor]]


class Method(TreeModule, ABC):
    """A module from features `[rows, in_features]` to nodes, trained and used through five calls.

    Targets are node ids; rows whose target is -100 are ignored. All that `initialize` and `tune` find
    is in the module's state. Subclasses pass their keyword options on, to be saved with the model.
    """

    def __init__(self, in_features: int, tree: Hierarchy, **options: Any) -> None:
        super().__init__(tree, fingerprint=True)
        self.in_features, self._options = in_features, options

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
