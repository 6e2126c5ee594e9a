"""What the cascades and their softmax rival share, so that they differ in their loss and decoder alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.classes import Classes, checked_classes, checked_target
from hierloss._core.head import CascadeHead
from hierloss.methods._method import Method

_TARGET_DEFAULTS = {"ignore_index": -100, "label_smoothing": 0, "partial_labels": False}  # or else None
_SLOWER = 3  # the hidden weights are stored this much too large, so Adam moves them slower than the head's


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
    """A `CascadeHead`, after a hidden layer of width `hidden` unless that is 0."""

    def __init__(
        self,
        head: CascadeHead,
        *,
        hidden: int,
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
        super().__init__(head.in_features, head.tree, hidden=hidden, **options, **self._target_options)
        if not isinstance(hidden, int) or hidden < 0:
            raise ValueError(f"hidden must be a whole number from 0 up, got {hidden!r}")
        self.hidden = HiddenLayer(head.in_features, hidden) if hidden else nn.Identity()
        self.head = head

    def initialize(self, features: Tensor, target: Tensor) -> None:
        self.head.initialize(features, self._exact(target))

    def label_logits(self, features: Tensor) -> Tensor:
        return self.head.label_logits(self.hidden(features))

    def _exact(self, target: Tensor) -> Tensor:
        """`target`, checked, with -100 for the rows that are ignored or whose label is only partial."""
        is_partial = self._target_options.get("partial_labels", False)
        ignored = self._target_options.get("ignore_index", -100)
        nodes, counted = checked_target(target, self.tree, ignored, any_node=is_partial)
        if is_partial:
            counted = counted & ~self._tables(nodes.device).is_broader[nodes]
        return torch.where(counted, nodes, -100)
