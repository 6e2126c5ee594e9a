"""The contract that every method keeps, and what the cascades and their softmax rival share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.head import CascadeHead
from hierloss._core.hierarchy import Hierarchy
from hierloss._core.shortlist import Matches, Scored
from hierloss._core.targets import Classes, checked_classes, checked_target
from hierloss._core.tensors import CPU, Blocks, check_rows, check_width
from hierloss._core.tree_module import TreeModule

Batches = Iterable[tuple[Tensor, ...]]  # of features and their target
_TARGET_DEFAULTS = {"ignore_index": -100, "label_smoothing": 0, "partial_labels": False}  # or else None
_SLOWER = 3  # the hidden weights are stored this much too large, so Adam moves them slower than the head's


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

    # What follows is not public. It lets a method save work.

    has_shortlist = False  # whether it trains against some labels, and scores some

    @property
    def scored_labels(self) -> int:
        """How many labels `scored` gives."""
        return len(self._tables(CPU).labels)

    def scored(self, features: Tensor) -> Scored:
        """The logits that answers and calibration go by."""
        return Scored.whole(self.label_logits(features))

    def logits_at(self, features: Tensor, columns: Tensor) -> Tensor:
        """The logits of the `columns` of another call of `scored`."""
        return self.label_logits(features)

    def loss_of_blocks(self, features: Tensor, target: Tensor, blocks: Blocks) -> Tensor:
        """`loss`, for which the features outside the `blocks` need neither products nor a gradient."""
        return self.loss(features, target)

    def sparse_parameters(self) -> list[nn.Parameter]:
        """Those whose gradients are sparse."""
        return []

    def _labels(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """A label for every row of `features`, and the mask of the rows that are not ignored."""
        labels, counted = checked_target(target, self.tree)
        check_rows(features, target)
        return labels, counted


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


class HiddenLayer(nn.Module):
    """Adds one hidden layer's output to the features. It starts at zero, so the class means still apply."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(features, width), nn.Linear(width, features)
        self._start()

    def reset_parameters(self) -> None:
        self.first.reset_parameters()
        self._start()

    def _start(self) -> None:
        with torch.no_grad():
            for first, second in zip(self.first.parameters(), self.second.parameters(), strict=True):
                first.mul_(_SLOWER)
                second.zero_()

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(F.gelu(self.first(features) / _SLOWER)) / _SLOWER


class Headed(Method):
    """A `CascadeHead`, after a hidden layer of width `hidden` unless that is 0.

    The features may end in some `Matches`, which add to the logits and take no part in training.
    """

    def __init__(
        self,
        head: CascadeHead,
        *,
        hidden: int,
        matches: int = 0,
        weight: Sequence[float] | Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        partial_labels: bool = False,
        classes: Classes | None = None,
        **options: Any,
    ) -> None:
        given = {  # as plain values, which can be saved
            "weight": None if weight is None else torch.as_tensor(weight, device="cpu").tolist(),
            "ignore_index": ignore_index,
            "label_smoothing": label_smoothing,
            "partial_labels": partial_labels,
            "classes": None if classes is None else checked_classes(classes, head.tree, "classes").tolist(),
        }
        self._target_options: dict[str, Any] = {
            k: v for k, v in given.items() if v != _TARGET_DEFAULTS.get(k)
        }
        options |= {"hidden": hidden} | ({"matches": matches} if matches else {}) | self._target_options
        super().__init__(head.in_features + 2 * matches, head.tree, **options)
        if not isinstance(hidden, int) or hidden < 0:
            raise ValueError(f"hidden must be a whole number from 0 up, got {hidden!r}")
        self.hidden = HiddenLayer(head.in_features, hidden) if hidden else nn.Identity()
        self.head, self.matches = head, matches

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(Matches.split(features, self.matches)[0], self._exact(target))

    def label_logits(self, features: Tensor) -> Tensor:
        features, matches = self._split(features)
        return matches.added_to(self.head.label_logits(features))

    def _split(self, features: Tensor) -> tuple[Tensor, Matches]:
        """The head's input, and the matches."""
        check_width(features, self.in_features, "in_features")
        features, matches = Matches.split(features, self.matches)
        return self.hidden(features), matches

    def _exact(self, target: Tensor) -> Tensor:
        """`target`, checked, with -100 for the rows that are ignored or whose label is only partial."""
        is_partial = self._target_options.get("partial_labels", False)
        ignored = self._target_options.get("ignore_index", -100)
        nodes, counted = checked_target(target, self.tree, ignored, any_node=is_partial)
        if is_partial:
            counted = counted & ~self._tables(nodes.device).is_broader[nodes]
        return torch.where(counted, nodes, -100)
