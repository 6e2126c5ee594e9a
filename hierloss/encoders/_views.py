"""The encoder that a run builds for texts: what they mean, how they are spelt, and their other columns."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from lightning_utilities import apply_to_collection
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._calibration.temperature import fit_logit_weights
from hierloss._core.shortlist import Matches
from hierloss._core.tensors import CPU, Blocks, to_device
from hierloss._data.inputs import Texts, sample_of
from hierloss._tables.source import MAX_CELL
from hierloss.encoders._bags import BagEncoder, Bags, OtherColumns, as_bags
from hierloss.encoders._encoder import (
    OPTIONS,
    Embedded,
    Encoder,
    Labelled,
    Prepared,
    batch_to,
    device_of,
    load_tensors,
    save_tensors,
)
from hierloss.encoders._names import Names
from hierloss.encoders._spelling import Spelling, code_points
from hierloss.encoders._text import TextEncoder
from hierloss.methods._method import HiddenLayer

_OPTIONS, _WEIGHTS = "views.json", "views.safetensors"
_KEPT_CHARACTERS = 2**26  # up to which the rows' n-grams are kept between epochs, if the rows are few too
_KEPT_ROWS = 2**18
_MOST_LOGITS = 2**21  # of each view, to fit their few weights to


class ViewsBatch(NamedTuple):
    """A batch for `Views`."""

    text: Any  # token ids, or `Embedded` features; None without a `TextEncoder`
    bags: list[Bags | Tensor]
    matches: Matches | None = None  # by the spelling
    rivals: Tensor | None = None  # of training rows, in their place: `Names.rivals`
    unknown: Tensor | None = None  # `Spelling.unknown_shares`

    def to(self, device: torch.device | str, **_: Any) -> "ViewsBatch":
        return batch_to(self, torch.device(device))


class _Read(NamedTuple):
    """What the bags and the names make of some rows."""

    weights: list[sparse.csr_array]
    matches: Matches | None
    rivals: Tensor | None
    unknown: Tensor | None

    def take(self, rows: Tensor) -> "_Read":
        weights = [x[rows.numpy()] for x in self.weights]
        return _Read(weights, *apply_to_collection(self[1:], Tensor, lambda x: x[rows]))

    def batch(self, text: Any) -> ViewsBatch:
        return ViewsBatch(text, list(map(as_bags, self.weights)), *self[1:])


class Views(Encoder):
    """Joins the features of a `TextEncoder`, of `Spelling` and of `OtherColumns`; any may be absent.

    The first two are views of one text. Trained together, a head would lean on whichever fits the training
    rows first. So each view is trained to find the label alone, with the other's features at zero, and the
    validation rows say how far to trust each. A head is linear, so scaling a view's features by its trust
    averages the views' logits. The other columns belong to both views. The `Names` are not trained at all:
    the same rows give each of their comparisons a weight.

    Args:
        text: The view of the meaning.
        hidden: The width of a residual layer on its features; 0 for none.
        spelling: The arguments of `Spelling`.
        columns: Those of `OtherColumns`.
        names: Those of `Names`, which need the spelling.
        typos: The share of the training rows that an epoch sees mistyped.
    """

    reads_text = True
    names: Names | None
    trust: Tensor  # of each view; they add up to 1
    alone: Tensor  # the factor on the meaning's features that keeps the calibration without the spelling
    masks: Tensor  # `[views, out_features]`: 1 for the features that each view has
    name_weights: Tensor  # one for each comparison, if there are names

    def __init__(
        self,
        text: TextEncoder | None,
        *,
        hidden: int = 0,
        spelling: dict[str, Any] | None = None,
        columns: dict[str, int] | None = None,
        names: dict[str, Any] | None = None,
        typos: float = 0.0,
    ) -> None:
        super().__init__()
        self.text, self.typo_share, self._hidden_width = text, typos, hidden
        self.hidden = HiddenLayer(text.out_features, hidden) if text and hidden else nn.Identity()
        self.spelling = None if spelling is None else Spelling(**spelling)
        self.columns = None if columns is None else OtherColumns(**columns)
        own = torch.block_diag(*(torch.ones(1, view.out_features) for view in (text, self.spelling) if view))
        masks = F.pad(own, (0, self.columns.out_features if self.columns else 0), value=1)
        self._width, self._base = masks.shape[1], masks
        self.register_buffer("trust", torch.ones(len(masks)) / len(masks))
        self.register_buffer("alone", torch.ones(()))
        names = names and {"meaning": text.out_features if text else 0, **names}
        self._hold(Names(**names) if names else None)

    def _hold(self, names: Names | None) -> None:
        self.names, self.matches = names, names.comparisons * names.each if names else 0
        masks = F.pad(F.pad(self._base, (0, self.matches), value=1), (0, self.matches))
        self.register_buffer("masks", masks, persistent=False)
        self.register_buffer("name_weights", torch.zeros(names.comparisons) if names else None)
        self.out_features = masks.shape[1]

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that would build it again."""
        bags = {"spelling": self.spelling, "columns": self.columns, "names": self.names}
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

    def fit_names(self, rows: Labelled, sources: Tensor | None = None) -> None:
        """`sources` has each label's column in the names so far, or -1, if those are of an earlier model."""
        if (earlier := self.names) and self.spelling:
            self._hold(
                names := Names(rows.labels.shape[1], means=earlier.means, meaning=earlier.titles.shape[1])
            )
            names.fit(self.spelling, rows, None if sources is None else (earlier, sources))

    def holds_means(self) -> bool:
        return bool(self.names and self.names.means)

    def drop_names(self) -> None:
        self._hold(None)

    def fit_titles(self, directions: Callable[[], Tensor]) -> None:
        if self.names and self.text:
            self.names.titles.copy_(directions())

    def prepare(self, inputs: Sequence[str]) -> ViewsBatch:
        return self.prepare_all(inputs).batch(torch.arange(len(inputs)))

    def prepare_all(self, inputs: Sequence[str]) -> Prepared:
        return self._by_batch(self.text and self.text.prepare_all(inputs), inputs)

    def forward(self, batch: ViewsBatch) -> Tensor:
        return self.weighted_by_trust(self.unweighted(batch))

    def embed(self, inputs: Sequence[str], device: torch.device = CPU) -> Tensor:
        return self.embed_with_signs(inputs, device)[0]

    def embed_with_signs(self, inputs: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        body = self.text.embed(inputs, device) if self.text else None
        return self.weighed(*self.embed_around(body, inputs, device))

    def remarks_on(self, inputs: Sequence[str]) -> list[str]:
        return [note for view in (self.text, self.spelling) if view for note in view.remarks_on(inputs)]

    def known_columns(self, inputs: Sequence[str]) -> list[bool] | None:
        return self.columns.known_columns(inputs) if self.columns else None

    def get_body(self) -> TextEncoder | None:
        return self.text

    def prepare_around(self, body: Any, inputs: Sequence[str], *, training: bool = False) -> Prepared:
        if len(inputs) > _KEPT_ROWS or sum(map(len, inputs)) > _KEPT_CHARACTERS:
            return self._by_batch(body, inputs, training=training)
        read = self._read(inputs, training=training)
        return Prepared(
            len(inputs),
            lambda rows: read.take(rows).batch(body and body.batch(rows)),
            lengths=body.lengths if body else None,
        )

    def _by_batch(self, body: Any, inputs: Sequence[str], *, training: bool = False) -> Prepared:
        """Rows whose n-grams are read only when their batch is asked for."""
        texts = Texts.of(inputs)

        def batch(rows: Tensor) -> ViewsBatch:
            return self._read(texts[rows.numpy()], training=training).batch(body and body.batch(rows))

        return Prepared(len(inputs), batch, lengths=body.lengths if body else None, at_once=512)

    def _read(self, inputs: Sequence[str], *, training: bool) -> "_Read":
        """The texts are hashed once, for the spelling and for the names."""
        others = [self.columns.weigh(inputs)] if self.columns else []
        if not self.spelling:
            return _Read(others, None, None, torch.zeros(len(inputs), 2))
        weights, matches, rivals, unknown = [], [], [], []
        for counts in self.spelling.counted(inputs):
            weights.append(self.spelling.weigh_counts(counts))
            if training:
                rivals += [self.names.rivals(counts)] if self.names else []
            else:
                matches += [self.names.by_spelling(counts)] if self.names else []
                unknown.append(self.spelling.unknown_shares(counts))
        spelt = sparse.vstack(weights, format="csr") if weights[1:] else weights[0]
        found = Matches(*map(torch.cat, zip(*matches, strict=True))) if matches else None
        return _Read([spelt, *others], found, *(torch.cat(x) if x else None for x in (rivals, unknown)))

    def embed_around(
        self, body: Tensor | None, inputs: Sequence[str], device: torch.device = CPU
    ) -> tuple[Tensor, Tensor]:
        prepared = self._by_batch(None if body is None else Prepared.of(body), inputs)
        both = self._apply_to_all(lambda x: torch.cat([self.unweighted(x), x.unknown], 1), prepared, device)
        return both[:, : self.out_features], both[:, self.out_features :].view(-1, 2)

    def weighed(self, unweighted: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.weighted_by_trust(unweighted)
        return features, torch.cat([features[:, : self._width].norm(dim=1, keepdim=True), signs], 1)

    def unweighted(self, batch: ViewsBatch) -> Tensor:
        meaning = self.text.unweighted(batch.text) if self.text else None
        parts = [] if meaning is None else [self.hidden(meaning)]
        parts += [bag(x) for bag, x in zip(self.bags, batch.bags, strict=True)]
        if self.names and batch.matches:
            parts += [x.float() for x in self.names.with_meaning(batch.matches, meaning)]
        elif batch.rivals is not None:  # as matches that add nothing
            columns = batch.rivals.repeat(1, self.matches)[:, : self.matches].float()
            parts += [columns, torch.zeros_like(columns)]
        return torch.cat(parts, 1)

    def view_by_view(self, unweighted: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Blocks]:
        if not (self.text and self.spelling):
            return super().view_by_view(unweighted, target)
        first, second = slice(len(target)), slice(len(target), None)
        meaning, spelling = self.text.out_features, self.text.out_features + self.spelling.out_features
        blocks = [(first, slice(meaning)), (second, slice(meaning, None)), (first, slice(spelling, None))]
        rows = (unweighted * self.masks[:, None]).flatten(0, 1)
        return rows, torch.cat([target, target]), blocks[: 2 + bool(self.columns)]

    @torch.no_grad()
    def fit_trust(self, method: Any, unweighted: Tensor, target: Tensor, task: Any) -> None:
        if len(self.masks) == 1 and not self.names:
            return
        some = sample_of(len(target), max(64, _MOST_LOGITS // method.scored_labels))
        rows, target = (x[some].to(device_of(self)) for x in (unweighted, target))
        listed = method.scored(self.weighted_by_trust(rows))
        truth, counted = (x.cpu() for x in task.truth_among(listed, target))
        parts = [method.logits_at(rows * mask, listed.columns).float() for mask in self.masks]
        if self.names:
            for each in zip(
                *(x.split(self.names.each, 1) for x in Matches.split(rows, self.matches)[1]), strict=True
            ):
                zeros = torch.zeros_like(listed.logits)
                parts.append(
                    Matches(*each).added_to(zeros) if listed.is_whole else Matches(*each).at(listed.columns)
                )
        logits, views = torch.stack(parts).cpu()[:, counted], len(self.masks)
        weights = fit_logit_weights(logits, truth[counted], len(parts) - views)
        total = weights[:views].sum()
        self.trust.copy_(weights[:views] / total)
        if self.names:
            self.name_weights.copy_(weights[views:] / total)
        if views > 1:
            self.alone.fill_(float(fit_logit_weights(logits[:1], truth[counted]) / total))

    def weighted_by_trust(self, unweighted: Tensor) -> Tensor:
        return unweighted * to_device(self._factors(), unweighted.device)

    def _factors(self) -> Tensor:
        """On each feature. The columns of the matches must stay as they are."""
        factors = (self.trust[:, None] * self.masks[:, : self._width]).sum(0)
        if not self.names:
            return factors
        values = self.name_weights[:, None].expand(-1, self.names.each).flatten()
        return torch.cat([factors, torch.ones_like(values), values])

    def from_body_alone(self, features: Tensor) -> Tensor | None:
        if not (self.text and self.spelling):
            return None
        factors = self.masks[0, : self._width] * self.alone / self._factors()[: self._width]
        return features * to_device(torch.cat([factors, self.masks[0, self._width :]]), features.device)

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
        own: dict[str, Any] = {
            "spelling": self.spelling.out_features if self.spelling else 0,
            "typos": self.typo_share,
        }
        own["names"] = self.names is not None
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
        hashes = self.spelling.hashes_of(characters)
        matches = self.names.by_characters(hashes) if self.names else None
        features = self(ViewsBatch(text, [self.spelling.weigh_hashes(hashes)], matches))
        alone = self.from_body_alone(features)
        return features if alone is None else torch.where(characters[:, :1] > 0, features, alone)

    def onnx_metadata(self) -> dict[str, str]:
        own = {"max_characters": str(self.spelling.longest or MAX_CELL)} if self.spelling else {}
        return own | (self.text.onnx_metadata() if self.text else {})
