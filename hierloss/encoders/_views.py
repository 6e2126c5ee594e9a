"""The encoder that a run builds for texts: what they mean, how they are spelt, and their other columns."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.tensors import CPU, to_device
from hierloss._tables.source import MAX_CELL
from hierloss.encoders._bags import BagEncoder, Bags, OtherColumns
from hierloss.encoders._encoder import (
    OPTIONS,
    Embedded,
    Encoder,
    Prepared,
    Weigh,
    batch_to,
    device_of,
    load_tensors,
    save_tensors,
)
from hierloss.encoders._spelling import Spelling, code_points
from hierloss.encoders._text import TextEncoder
from hierloss.methods._method import HiddenLayer

_OPTIONS, _WEIGHTS = "views.json", "views.safetensors"


class ViewsBatch(NamedTuple):
    """A batch for `Views`."""

    text: Any  # token ids, or `Embedded` features; None without a `TextEncoder`
    bags: list[Bags | Tensor]

    def to(self, device: torch.device | str, **_: Any) -> "ViewsBatch":
        return batch_to(self, torch.device(device))


class Views(Encoder):
    """Joins the features of a `TextEncoder`, of `Spelling` and of `OtherColumns`; any may be absent.

    The first two are views of one text. Trained together, a head would lean on whichever fits the training
    rows first. So each view is trained to find the label alone, with the other's features at zero, and the
    validation rows say how far to trust each. A head is linear, so scaling a view's features by its trust
    averages the views' logits. The other columns belong to both views.

    Args:
        text: The view of the meaning.
        hidden: The width of a residual layer on its features; 0 for none.
        spelling: The arguments of `Spelling`.
        columns: Those of `OtherColumns`.
        typos: The share of the training rows that an epoch sees mistyped.
    """

    reads_text = True
    trust: Tensor  # of each view; they add up to 1
    alone: Tensor  # the factor on the meaning's features that keeps the calibration without the spelling
    masks: Tensor  # `[views, out_features]`: 1 for the features that each view has

    def __init__(
        self,
        text: TextEncoder | None,
        *,
        hidden: int = 0,
        spelling: dict[str, Any] | None = None,
        columns: dict[str, int] | None = None,
        typos: float = 0.0,
    ) -> None:
        super().__init__()
        self.text, self.typo_share, self._hidden_width = text, typos, hidden
        self.hidden = HiddenLayer(text.out_features, hidden) if text and hidden else nn.Identity()
        self.spelling = None if spelling is None else Spelling(**spelling)
        self.columns = None if columns is None else OtherColumns(**columns)
        own = torch.block_diag(*(torch.ones(1, view.out_features) for view in (text, self.spelling) if view))
        masks = F.pad(own, (0, self.columns.out_features if self.columns else 0), value=1)
        self.register_buffer("masks", masks, persistent=False)
        self.register_buffer("trust", torch.ones(len(masks)) / len(masks))
        self.register_buffer("alone", torch.ones(()))
        self.out_features = masks.shape[1]

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that would build it again."""
        bags = {"spelling": self.spelling, "columns": self.columns}
        sizes = {name: bag and bag.options for name, bag in bags.items()}
        return {"hidden": self._hidden_width, **sizes, "typos": self.typo_share}

    @property
    def bags(self) -> list[BagEncoder]:
        return [bag for bag in (self.spelling, self.columns) if bag]

    @property
    def mixed_precision(self) -> bool:
        return bool(self.text and self.text.mixed_precision)

    @mixed_precision.setter
    def mixed_precision(self, value: bool) -> None:
        if self.text:
            self.text.mixed_precision = value

    def fit_statistics(self, inputs: Sequence[str], target: Tensor) -> None:
        """Those of the bags. The `TextEncoder` comes fitted, so that several runs can share it."""
        for bag in self.bags:
            bag.fit_statistics(inputs, target)

    def prepare(self, inputs: Sequence[str]) -> ViewsBatch:
        return self.prepare_all(inputs).batch(torch.arange(len(inputs)))

    def prepare_all(self, inputs: Sequence[str]) -> Prepared:
        return self.prepare_around(self.text and self.text.prepare_all(inputs), inputs)

    def forward(self, batch: ViewsBatch) -> Tensor:
        return self.weighted_by_trust(self.unweighted(batch))

    def embed(self, inputs: Sequence[str], device: torch.device = CPU) -> Tensor:
        return self.embed_with_signs(inputs, device)[0]

    def embed_with_signs(self, inputs: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """The texts' n-grams are hashed once for both."""
        prepared = self.prepare_around(self.text and Prepared.of(self.text.embed(inputs, device)), inputs)
        features = self._apply_to_all(self, prepared, device)
        return features, self._signs(features, prepared.unknown)

    def unfamiliarity(self, inputs: Sequence[str], features: Tensor) -> Tensor:
        return self._signs(features, self.spelling.unknown_shares(inputs) if self.spelling else None)

    def _signs(self, features: Tensor, unknown: Tensor | None) -> Tensor:
        signs = super().unfamiliarity(None, features)
        if unknown is not None:
            signs[:, 1:] = to_device(unknown, signs.device)
        return signs

    def remarks_on(self, inputs: Sequence[str]) -> list[str]:
        return [note for view in (self.text, self.spelling) if view for note in view.remarks_on(inputs)]

    def known_columns(self, inputs: Sequence[str]) -> list[bool] | None:
        return self.columns.known_columns(inputs) if self.columns else None

    def get_body(self) -> TextEncoder | None:
        return self.text

    def prepare_around(self, body: Any, inputs: Sequence[str]) -> Prepared:
        bags = [bag.prepare_all(inputs) for bag in self.bags]
        prepared = Prepared(
            len(inputs),
            lambda rows: ViewsBatch(body and body.batch(rows), [bag.batch(rows) for bag in bags]),
            lengths=body.lengths if body else None,
            at_once=512,
        )
        prepared.unknown = bags[0].unknown if self.spelling else None
        return prepared

    def embed_around(self, body: Tensor | None, inputs: Sequence[str]) -> Tensor:
        prepared = self.prepare_around(None if body is None else Prepared.of(body), inputs)
        return self._apply_to_all(self, prepared, CPU)

    def unweighted(self, batch: ViewsBatch) -> Tensor:
        meaning = [self.hidden(self.text.unweighted(batch.text))] if self.text else []
        return torch.cat([*meaning, *(bag(x) for bag, x in zip(self.bags, batch.bags, strict=True))], 1)

    def view_by_view(self, unweighted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return (unweighted * self.masks[:, None]).flatten(0, 1), torch.cat([target] * len(self.masks))

    @torch.no_grad()
    def fit_trust(self, method: Any, unweighted: Tensor, target: Tensor, weigh: Weigh) -> None:
        if len(self.masks) == 1:
            return
        step = 1 + len(target) * len(method.tree) // 2**24  # two numbers need no more rows than that
        rows, target = unweighted[::step].to(device_of(self)), target[::step]
        logits = torch.stack([method.label_logits(rows * mask).float().cpu() for mask in self.masks])
        weights = weigh(logits, target)
        self.trust.copy_(weights / weights.sum())
        self.alone.fill_(float(weigh(logits[:1], target) / weights.sum()))

    def weighted_by_trust(self, unweighted: Tensor) -> Tensor:
        return unweighted * (self.trust[:, None] * self.masks).sum(0).to(unweighted.device)

    def without_trust(self, features: Tensor) -> Tensor:
        return features / (self.trust @ self.masks).to(features.device)

    def from_body_alone(self, features: Tensor) -> Tensor | None:
        if not (self.text and self.spelling):
            return None
        return self.without_trust(features) * (self.masks[0] * self.alone).to(features.device)

    def describe(self) -> dict[str, Any]:
        return {"text": self.text and self.text.describe(), "options": self.options}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        text = TextEncoder.rebuild(description["text"]) if description["text"] else None
        return cls(text, **description["options"])

    def rebuilt_state(self) -> dict[str, Tensor] | None:
        if not self.text or (text := self.text.rebuilt_state()) is None:
            return None
        return self._own_state() | {f"text.{key}": value for key, value in text.items()}

    def save_to(self, folder: Path) -> None:
        if self.text:
            self.text.save_to(folder)
        else:
            (folder / OPTIONS).write_text("null")
        (folder / _OPTIONS).write_text(json.dumps(self.options))
        save_tensors(self._own_state(), folder / _WEIGHTS)

    @classmethod
    def load_from(cls, folder: Path) -> Self:
        text = TextEncoder.load_from(folder) if json.loads((folder / OPTIONS).read_bytes()) else None
        views = cls(text, **json.loads((folder / _OPTIONS).read_bytes()))
        views.load_state_dict(load_tensors(folder / _WEIGHTS), strict=False)
        return views

    def _own_state(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.state_dict().items() if not key.startswith("text.")}

    def built_with(self) -> dict[str, Any]:
        own = {"spelling": self.spelling.out_features if self.spelling else 0, "typos": self.typo_share}
        if not self.text:
            return {"kind": "spelling", **own}
        return self.text.built_with() | {"kind": "text", "hidden": self._hidden_width, **own}

    def onnx_inputs(self) -> dict[str, Tensor]:
        if self.columns:
            return {}
        characters = {"characters": code_points(["one", "two", "three"])} if self.spelling else {}
        return (self.text.onnx_inputs() if self.text else {}) | characters

    def onnx_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """A row whose characters are all padding is answered from its meaning alone."""
        text = self.text and Embedded(self.text.onnx_features(inputs))
        if not self.spelling:
            return self(ViewsBatch(text, []))
        characters = inputs["characters"]
        features = self(ViewsBatch(text, [self.spelling.weigh_characters(characters)]))
        alone = self.from_body_alone(features)
        return features if alone is None else torch.where(characters[:, :1] > 0, features, alone)

    def onnx_metadata(self) -> dict[str, str]:
        own = {"max_characters": str(self.spelling.longest or MAX_CELL)} if self.spelling else {}
        return own | (self.text.onnx_metadata() if self.text else {})
