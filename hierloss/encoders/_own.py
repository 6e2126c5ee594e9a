"""Encoders by their key, as settings and saved models name them; and the key "own", a module of the user's.

A subclass of a built-in encoder counts as the user's own, since it may change anything.
"""

import json
import pkgutil
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from hierloss._settings import ENCODER_CLASSES
from hierloss.encoders._encoder import (
    OPTIONS,
    WEIGHTS,
    Encoder,
    Prepared,
    WhitenedEncoder,
    Whitening,
    batch_to,
    device_of,
    evaluating,
    is_frozen,
    load_tensors,
    save_tensors,
)

_WIDEST = 8192  # the whitening is a square matrix of this side


def encoder_class(key: str) -> type[Encoder]:
    if key not in ENCODER_CLASSES:
        known = ", ".join(ENCODER_CLASSES)
        raise ValueError(f"{key!r} is unknown to this version of hierloss, which has {known}")
    return pkgutil.resolve_name(ENCODER_CLASSES[key])


def encoder_key(encoder: nn.Module) -> str:
    name = f"{type(encoder).__module__}:{type(encoder).__qualname__}"
    return next((key for key, each in ENCODER_CLASSES.items() if each == name), "own")


def encoder_kind(encoder: Encoder) -> str:
    """The `encoder.kind` of the settings that build it."""
    return "own" if (key := encoder_key(encoder)) == "own" else encoder.built_with().get("kind", key)


def as_encoder(module: Any) -> Encoder:
    """`module`, wrapped unless it is built in."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"an encoder must be a torch.nn.Module, got {module!r:.80}")
    is_ready = encoder_key(module) != "own" or isinstance(module, OwnEncoder)
    return module if is_ready and isinstance(module, Encoder) else OwnEncoder(module)


def describe_encoder(encoder: Any) -> dict[str, Any]:
    """Plain values for `rebuild_encoder`."""
    if isinstance(encoder, OwnEncoder):
        return {"class": type(encoder.module).__name__, "out_features": encoder.out_features}
    return {"class": type(encoder).__name__} if encoder_key(encoder) == "own" else encoder.describe()


def rebuild_encoder(key: str, description: dict[str, Any], module: nn.Module | None) -> Any:
    """`module` is the user's own, which is all that a key of "own" can be rebuilt from."""
    if key != "own":
        return encoder_class(key).rebuild(description)
    trained = description.get("class", "module")
    if module is None:
        raise ValueError(
            f"this model's encoder is a {trained} of your own, whose code is not saved; "
            "load it in Python, and pass such a module as encoder="
        )
    if (name := describe_encoder(module)["class"]) != description.get("class", name):
        warnings.warn(f"the model was trained with a {trained}, not a {name}", stacklevel=4)
    if "out_features" in description and not isinstance(module, OwnEncoder):
        return OwnEncoder(module, description["out_features"])
    return module


def save_encoder(encoder: Encoder, folder: Path) -> None:
    folder.mkdir()
    if encoder_key(encoder) == "own":
        (folder / OPTIONS).write_text(json.dumps(describe_encoder(encoder)))
        save_tensors(encoder.state_dict(), folder / WEIGHTS)
    else:
        encoder.save_to(folder)


def load_encoder(key: str, folder: Path, module: nn.Module | None) -> Encoder:
    """The inverse of `save_encoder`. The weights go into a copy of the user's `module`."""
    if key != "own":
        if module is not None:
            raise ValueError(f"this model holds its own encoder, of the kind {key!r}; leave out encoder=")
        return encoder_class(key).load_from(folder)
    encoder = rebuild_encoder(key, json.loads((folder / OPTIONS).read_bytes()), deepcopy(module))
    try:
        encoder.load_state_dict(load_tensors(folder / WEIGHTS))
    except RuntimeError as error:
        raise ValueError(
            f"the saved weights do not fit this encoder; build it as for training. {error}"
        ) from None
    return encoder


class OwnEncoder(WhitenedEncoder):
    """Gives `module` what it lacks of the contract, and its features the scale that the recipe assumes."""

    def __init__(self, module: nn.Module, out_features: int = 0) -> None:
        super().__init__()
        self.module, self.reads_text = module, getattr(module, "reads_text", False)
        self.out_features, self.whitening, self.dropout = out_features, Whitening(out_features), nn.Dropout(0)

    def prepare(self, inputs: Any) -> Any:
        return getattr(self.module, "prepare", super().prepare)(inputs)

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in evaluation mode, or a pretrained BatchNorm would still change."""
        super().train(mode)
        for part in self.module.modules():
            if any(True for _ in part.parameters()) and is_frozen(part):
                part.eval()
        return self

    def fit_statistics(self, inputs: Any, target: Tensor) -> None:
        getattr(self.module, "fit_statistics", super().fit_statistics)(inputs, target)
        prepared = self.prepare_all(inputs)
        with evaluating(self), torch.no_grad():
            sample = self.module(batch_to(prepared.batch(torch.arange(2)), device_of(self)))
        if not isinstance(sample, Tensor):
            raise ValueError(
                f"the encoder must give a tensor [rows, features], not a {type(sample).__name__}"
            )
        if sample.ndim != 2 or len(sample) != 2 or sample.shape[1] > _WIDEST:
            raise ValueError(
                f"the encoder must give [rows, features], with at most {_WIDEST:,} features, "
                f"but for 2 rows it gave the shape {list(sample.shape)}; pool or flatten it"
            )
        self.out_features, self.whitening = sample.shape[1], Whitening(sample.shape[1]).to(sample.device)
        if not self.frozen:
            self._fit_batch_norms(prepared)

    @torch.no_grad()
    def _fit_batch_norms(self, prepared: Prepared) -> None:
        """Give each BatchNorm the rows' statistics, so that the start sees features as training will."""
        norms: list[Any] = [
            m for m in self.train().modules() if m.training and getattr(m, "track_running_stats", False)
        ]
        momenta, rows = [norm.momentum for norm in norms], torch.randperm(prepared.rows)[:1024]
        for seen, batch in enumerate(rows.tensor_split(len(rows) // 64 + 1) if norms else (), 1):
            for norm in norms:
                norm.momentum = 1 / seen  # which makes the running statistics a plain mean
            self.module(batch_to(prepared.batch(batch), device_of(self)))
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum

    def _raw(self, batch: Any) -> Tensor:
        return torch.atleast_2d(self.module(batch)).float()  # a `squeeze()` drops the axis of a single row
