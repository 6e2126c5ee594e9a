"""The encoder that a run builds for texts: what they mean, how they are spelt, and their other columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._calibration.temperature import fit_logit_weights
from hierloss._core.tensors import CPU
from hierloss.encoders._bags import BagEncoder, Bags
from hierloss.encoders._columns import OtherColumns
from hierloss.encoders._encoder import Encoder, Prepared, batch_to, device_of
from hierloss.encoders._spelling import Spelling
from hierloss.encoders._text import TextEncoder
from hierloss.encoders._whitening import features_of
from hierloss.methods import Method
from hierloss.methods._method import HiddenLayer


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
        spelling: dict[str, int] | None = None,
        columns: dict[str, int] | None = None,
        typos: float = 0.0,
    ) -> None:
        super().__init__()
        self.text, self.typos, self._hidden_width = text, typos, hidden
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
        return {"hidden": self._hidden_width, **sizes, "typos": self.typos}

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

    tokenize = prepare  # so that it can stand in for a `TextEncoder`

    def prepare_all(self, inputs: Sequence[str]) -> Prepared:
        return self.prepare_with_text(self.text.prepare_all(inputs) if self.text else None, inputs)

    def prepare_with_text(self, text: Prepared | None, inputs: Sequence[str]) -> Prepared:
        """`prepare_all`, given the `TextEncoder`'s part of it."""
        bags = [bag.prepare_all(inputs) for bag in self.bags]
        prepared = Prepared(
            len(inputs),
            lambda rows: ViewsBatch(text and text.batch(rows), [bag.batch(rows) for bag in bags]),
            lengths=text.lengths if text else None,
            at_once=512,
        )
        prepared.unknown = bags[0].unknown if self.spelling else None
        return prepared

    def prepare_embedded(self, inputs: Sequence[str], device: torch.device) -> Prepared:
        """`prepare_all`, with the `TextEncoder`'s features on `device` in place of its tokens."""
        text = Prepared.of(self.text.embed(inputs, device)) if self.text else None
        return self.prepare_with_text(text, inputs)

    def embed(self, inputs: Sequence[str], device: torch.device = CPU) -> Tensor:
        return self.embed_prepared(self.prepare_embedded(inputs, device), device)

    def forward(self, batch: ViewsBatch) -> Tensor:
        return self.weighted_by_trust(self.unweighted(batch))

    def unweighted(self, batch: ViewsBatch) -> Tensor:
        meaning = [self.hidden(features_of(self.text, batch.text))] if self.text else []
        return torch.cat([*meaning, *(bag(x) for bag, x in zip(self.bags, batch.bags, strict=True))], 1)

    def weighted_by_trust(self, unweighted: Tensor) -> Tensor:
        return unweighted * (self.trust[:, None] * self.masks).sum(0).to(unweighted.device)

    def without_trust(self, features: Tensor) -> Tensor:
        """The inverse of `weighted_by_trust`."""
        return features / (self.trust @ self.masks).to(features.device)

    def one_at_a_time(self, unweighted: Tensor) -> Tensor:
        """`[views, rows, out_features]`: each view's features, with the other's at zero."""
        return unweighted * self.masks[:, None]

    def without_spelling(self, features: Tensor) -> Tensor:
        """These features with the spelling's at zero and the others rescaled, for ONNX without characters."""
        return self.without_trust(features) * (self.masks[0] * self.alone).to(features.device)

    @torch.no_grad()
    def fit_trust(self, method: Method, unweighted: Tensor, target: Tensor) -> None:
        """Weigh the views so that `method`'s logits have the least cross-entropy on these rows."""
        if len(self.masks) == 1:
            return
        step = 1 + len(target) * len(method.tree.labels) // 2**23  # two numbers need no more rows than that
        rows, target = unweighted[::step].to(device_of(self)), target[::step]
        logits = torch.stack([method.label_logits(view).float().cpu() for view in self.one_at_a_time(rows)])
        weights = fit_logit_weights(method.tree.labels, logits, target)
        self.trust.copy_(weights / weights.sum())
        self.alone.fill_(float(fit_logit_weights(method.tree.labels, logits[:1], target) / weights.sum()))


def body_of(encoder: Any) -> Any:
    """The part of an encoder that has a rate of its own and may be frozen; None for spelling alone."""
    return encoder.text if isinstance(encoder, Views) else encoder


def is_fine_tuned(encoder: Any) -> bool:
    """Whether training changes the body, so that it must embed the rows anew in each epoch."""
    return (body := body_of(encoder)) is not None and not getattr(body, "frozen", False)
