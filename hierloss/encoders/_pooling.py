"""From a vector for each token to one for the text, the way a sentence-transformers model's files say.

That library is not used for it, since it imports whichever classes those files name.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MODES = {  # with the flag that older files have for each
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


@dataclass
class Usage:
    """How a model is meant to be used. It holds plain values, which are saved with the encoder."""

    modes: list[str]  # of pooling; their vectors are joined
    layers: list[dict[str, Any]] = field(default_factory=list)  # a `_Dense`'s arguments, or {} to normalise
    pools_prompt: bool = True
    lower_case: bool = False
    prompt: str = ""
    width: int | None = None  # only so many of the first features are kept


class ModelFiles:
    """The files that sentence-transformers keeps beside a model. A plain model has none of them."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._name, self._revision = name, revision
        self._modules = [
            (module["type"].rpartition(".")[2], module["path"]) for module in self._json("modules.json")
        ]
        self._settings = self._json("sentence_bert_config.json") if self._modules else {}

    @property
    def max_length(self) -> int:
        """The model's own limit on tokens; 0 if it leaves that to its tokenizer, and 256 if it is plain."""
        return (self._settings.get("max_seq_length") or 0) if self._modules else 256

    def usage(self) -> Usage:
        if not self._modules:
            return Usage(["mean"])
        kinds = [kind for kind, _ in self._modules]
        if kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize"}:
            raise self._unreadable(f"the modules {', '.join(kinds)}")
        if not (pooling := self._json(self._modules[1][1], "config.json")):
            raise self._unreadable(f"no config.json in {self._modules[1][1]}")
        flagged = [mode for mode, flag in _MODES.items() if pooling.get(f"pooling_mode_{flag}")]
        modes = pooling.get("pooling_mode") or flagged or "mean"
        if not {*(modes := [modes] if isinstance(modes, str) else modes)} <= {*_MODES}:
            raise self._unreadable(f"the pooling {', '.join(modes)}")
        settings = self._json("config_sentence_transformers.json")
        return Usage(
            modes,
            [self._dense(path) if kind == "Dense" else {} for kind, path in self._layers()],
            pooling.get("include_prompt", True),
            self._settings.get("do_lower_case", False),
            settings.get("prompts", {}).get(settings.get("default_prompt_name")) or "",
            settings.get("truncate_dim"),
        )

    def load_weights(self, pooling: "Pooling") -> None:
        for layer, (_, path) in zip(pooling.layers, self._layers(), strict=True):
            if not isinstance(layer, _Dense):
                continue
            if file := self._file(path, "model.safetensors"):
                layer.load_state_dict(safetensors.torch.load(file.read_bytes()))
            elif file := self._file(path, "pytorch_model.bin"):
                layer.load_state_dict(torch.load(file, "cpu", weights_only=True))
            else:
                raise self._unreadable(f"no weights in {path}")

    def _layers(self) -> list[tuple[str, str]]:
        """The modules after the pooling, less a last normalisation, which every pooling ends with."""
        return self._modules[2 : -1 if self._modules and self._modules[-1][0] == "Normalize" else None]

    def _dense(self, path: str) -> dict[str, Any]:
        config = self._json(path, "config.json")
        if (activation := config.get("activation_function", "Tanh").rpartition(".")[2]) not in _ACTIVATIONS:
            raise self._unreadable(f"the activation {activation}")
        kept = {key: config[key] for key in ("in_features", "out_features", "bias")}
        return kept | {"activation": activation, "residual": config.get("use_residual", False)}

    def _json(self, *path: str) -> Any:
        return json.loads(file.read_bytes()) if (file := self._file(*path)) else {}

    def _file(self, *path: str) -> Path | None:
        from transformers.utils import cached_file

        found = cached_file(
            self._name,
            "/".join(path),
            revision=self._revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,  # offline, a file that is not cached is absent
        )
        return Path(found) if found else None

    def _unreadable(self, what: str) -> ValueError:
        return ValueError(
            f"the encoder {self._name!r} has {what}, which hierloss cannot follow; "
            "to use its transformer alone, set pooling to mean or cls"
        )


class Pooling(nn.Module):
    """Token vectors `[rows, tokens, width]` into one vector of length 1 for each row."""

    def __init__(self, usage: Usage, width: int) -> None:
        super().__init__()
        self.modes = usage.modes
        self.layers = nn.Sequential(*(_Dense(**layer) if layer else _Normalize() for layer in usage.layers))
        whole = [width * len(self.modes), *(x["out_features"] for x in usage.layers if x)][-1]
        self.out_features = min(whole, usage.width or whole)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """`mask` marks the tokens to pool, which are consecutive."""
        pooled = torch.cat([_pooled(mode, states, mask[..., None].float()) for mode in self.modes], 1)
        return F.normalize(self.layers(pooled)[:, : self.out_features].float())


def _pooled(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "max":
        return states.masked_fill(mask == 0, -1e9).amax(1)
    if mode in ("cls", "lasttoken"):
        weights = mask * (mask.cumsum(1) == (1 if mode == "cls" else mask.sum(1, keepdim=True)))
    else:
        weights = mask * torch.ones_like(mask).cumsum(1) if mode == "weightedmean" else mask
    total = weights.sum(1).clamp_min(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class _Dense(nn.Module):
    """Its weights have the names that sentence-transformers saves them under."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool, activation: str, residual: bool
    ) -> None:
        super().__init__()
        self.linear, self.activation = nn.Linear(in_features, out_features, bias), _ACTIVATIONS[activation]()
        self.residual: nn.Module | None = None
        if residual:
            same = in_features == out_features
            self.residual = nn.Identity() if same else nn.Linear(in_features, out_features, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result = self.activation(self.linear(vectors))
        return result + self.residual(vectors) if self.residual else result
