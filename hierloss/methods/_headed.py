"""What the cascades and their softmax rival share, so that they differ in their loss and decoder alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.checks import as_long
from hierloss._core.head import CascadeHead
from hierloss.methods._method import Method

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

    def __init__(self, head: CascadeHead, *, hidden: int, **options: Any) -> None:
        if options.get("weight") is not None:  # options are saved as plain values
            options["weight"] = torch.as_tensor(options["weight"], device="cpu").tolist()
        given = {key: options.pop(key, None) for key in ("weight", "label_smoothing", "partial_labels")}
        self._target_options = {key: value for key, value in given.items() if value}
        super().__init__(head.in_features, head.tree, hidden=hidden, **options, **self._target_options)
        if not isinstance(hidden, int) or hidden < 0:
            raise ValueError(f"hidden must be a whole number from 0 up, got {hidden!r}")
        self.hidden = HiddenLayer(head.in_features, hidden) if hidden else nn.Identity()
        self.head = head

    def initialize(self, features: Tensor, target: Tensor) -> None:
        if self._target_options.get("partial_labels"):  # such rows are in no class mean
            is_inner = torch.isin(as_long(target, "target"), self._tables(target.device).parents)
            target = target.masked_fill(is_inner, -100)
        self.head.initialize(features, target)

    def label_logits(self, features: Tensor) -> Tensor:
        return self.head.label_logits(self.hidden(features))
