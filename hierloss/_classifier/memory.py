"""What a model keeps of its rows, beside its weights and its calibration. It holds no text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hierloss._classifier.archive import Archive
from hierloss._classifier.familiarity import Familiarity


class Usual(NamedTuple):
    """Some validation rows as the model sees them, to compare a month's rows with."""

    branches: Tensor  # [rows, branches]: as `Answers.branches`
    truth: Tensor  # the column of each row's true branch
    nodes: Tensor  # the answer without a precision; the root if the row is flagged in any case
    sureness: Tensor  # the probability of the likeliest label
    unfamiliar: Tensor


_PARTS: dict[str, Any] = {"archive": Archive, "familiarity": Familiarity, "usual": Usual}
_SCALARS = ("softness", "trained_on_all", "approximate", "uses_within")


@dataclass
class Memory:
    """What a model knows of its training and validation rows. One of format 1 has the defaults."""

    archive: Archive | None = None
    familiarity: Familiarity | None = None
    usual: Usual | None = None
    unchecked: Tensor | None = None  # the parts of split codes, if no row has vouched for choosing among them
    softness: float = 1.0  # the factor on the calibrated logits by which a promise ranks the answers
    trained_on_all: bool = False  # whether it trained with folds, and so on its validation rows too
    approximate: bool = False  # whether the promise rests on the folds' models, rather than on this one
    uses_within: bool = False  # whether the promise rests on rows whose answers were kept within a node

    def state(self) -> dict[str, Tensor]:
        state = {name: torch.tensor(getattr(self, name)) for name in _SCALARS}
        state |= {} if self.unchecked is None else {"unchecked": self.unchecked}
        for name in _PARTS:
            if part := getattr(self, name):
                state |= {f"{name}.{field}": values for field, values in part._asdict().items()}
        return state

    @staticmethod
    def from_state(state: Mapping[str, Tensor]) -> "Memory":
        found: dict[str, Any] = {name: state[name].item() for name in _SCALARS if name in state}
        for name, part in _PARTS.items():
            if f"{name}.{part._fields[0]}" in state:
                found[name] = part(*(state[f"{name}.{field}"] for field in part._fields))
        return Memory(**found, unchecked=state.get("unchecked"))
