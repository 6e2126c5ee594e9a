"""Opening a Hugging Face model, whole and without running any code of its own, and pooling as its files say.

sentence-transformers is not used for its own models: by default it hands transformers whatever arguments
their files hold, and those can name a kernel to download and run.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss.encoders._encoder import evaluating

SAVED_TYPE = "hierloss"  # the model_type of a folder that `hierloss.hf` saved
_PLAIN_ATTENTION = ("albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")
_MODES = {  # with the flag that older files have for each
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {cls.__name__: cls for cls in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)}


@torch.inference_mode(False)
def open_pretrained(name: str, *, revision: str | None, weights: bool) -> tuple[Any, Any]:
    """The tokenizer and the float32 model called `name`. The weights that it never uses are frozen."""
    with _refusing(name):
        config, tokenizer = read_config(name, revision=revision), _tokenizer(name, revision)
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        if weights:
            options |= {"revision": revision, "config": config}
            with no_progress_bars() if Path(name).is_dir() or not sys.stderr.isatty() else nullcontext():
                model, loaded = auto_class(config).from_pretrained(
                    name, use_kernels=False, ignore_mismatched_sizes=True, output_loading_info=True, **options
                )
            absent = {*loaded["missing_keys"], *(key for key, *_ in loaded["mismatched_keys"])}
        else:
            model, absent = auto_class(config).from_config(config, **options), set()
        for tensor in chain(model.parameters(), model.buffers()):
            tensor.data = tensor.data.clone()  # or it stays mapped to its file, which Windows cannot replace
        freeze_unused(model)
        check_complete(model, absent)
    return tokenizer, model


def open_tokenizer(name: str) -> Any:
    with _refusing(name):
        return _tokenizer(name, None)


def _tokenizer(name: str, revision: str | None) -> Any:
    import transformers as hf  # takes seconds, which models of numeric features can do without

    tokenizer = hf.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer files")
    return tokenizer


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the encoder {name!r}; give a text model on huggingface.co or a folder ({reason})"
        ) from error


def unknown_script(tokenizer: Any, texts: Sequence[str]) -> str | None:
    """What shows that a tokenizer lacks the script of a sample of these texts, if anything does.

    A word of such a script is unknown, or takes a token for each letter or byte.
    """
    sample = islice(texts, 0, None, 1 + len(texts) // 2000)
    words = [" ".join(re.findall(r"[^\W\d_]{2,}", text[:200])) for text in sample]
    ids = list(chain(*tokenizer(words, add_special_tokens=False)["input_ids"]))
    letters = sum(1 + (unicodedata.east_asian_width(c) == "W") for c in "".join(words) if c != " ")
    if (unknown := ids.count(tokenizer.unk_token_id) / max(len(ids), 1)) > 0.1:
        return f"{unknown:.0%} of the tokens are unknown"
    return "it spells the words out" if len(ids) > 0.7 * letters else None


def read_config(name: str, **hub_options: Any) -> Any:
    import transformers as hf

    settings, _ = hf.PreTrainedConfig.get_config_dict(name, **hub_options)
    # These keys can name kernels, which transformers would download and run.
    if any("_implementation" in key and "/" in str(value) for key, value in _entries(settings)):
        raise ValueError("its config.json asks for code from elsewhere")
    if settings.get("model_type") == SAVED_TYPE:  # a config class finds the part that is of its own type
        return hf.CONFIG_MAPPING[settings["body"]["model_type"]].from_pretrained(name, **hub_options)
    return hf.AutoConfig.from_pretrained(name, trust_remote_code=False, **hub_options)


def auto_class(config: Any) -> Any:
    """What builds the model without a head, and where it can also without a decoder."""
    import transformers as hf

    return hf.AutoModelForTextEncoding if type(config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING else hf.AutoModel


def freeze_unused(model: Any) -> None:
    """Try `model` on a few tokens, and freeze the weights that take no part, for which DDP would wait."""
    ids = torch.full((1, min(8, most_tokens(model) or 8)), 2, device=model.device)
    try:
        with evaluating(model), torch.enable_grad():
            states = model(input_ids=ids, attention_mask=torch.ones_like(ids))[0]
    except Exception as error:  # each architecture has its own way to ask for other inputs
        raise ValueError(f"a {type(model).__name__} cannot run on token ids alone: {error}") from error
    if states.shape != (*ids.shape, getattr(model.config, "hidden_size", None)):
        raise ValueError(f"a {type(model).__name__} does not give a vector of hidden_size for each token")
    used = _leaves_of(states)
    for name, weight in model.named_parameters():
        if weight not in used and "expert" not in name:  # other tokens choose other experts
            weight.requires_grad_(False)


def check_complete(model: Any, absent: set[str]) -> None:
    """Refuse a model if a weight to be trained is among those that its files lack, and so is random."""
    if names := [
        name for name, weight in model.named_parameters() if weight.requires_grad and name in absent
    ]:
        raise ValueError(
            f"its files lack {len(names)} weights of a {type(model).__name__}, or hold them in other shapes: "
            f"{', '.join(names[:3])}{', …' * (len(names) > 3)}; check model_type in its config.json"
        )


def most_tokens(model: Any) -> int | None:
    """The longest input that the model's positions allow. RoBERTa numbers them from its padding id on."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    positions = getattr(model.config, "max_position_embeddings", 0) - (0 if padding is None else padding + 1)
    return positions if positions > 0 else None


def attention_mask(config: Any, is_token: Tensor) -> Tensor:
    """The mask `[rows, tokens]` as a model takes it.

    To expand a mask, transformers first asks whether it hides anything, and so waits for the device. A model
    in which every token attends to every other gets its mask expanded already.
    """
    is_plain = config.model_type in _PLAIN_ATTENTION and not getattr(config, "is_decoder", False)
    if is_plain and config._attn_implementation == "sdpa":  # noqa: SLF001  (it has no public name)
        return is_token[:, None, None, :]
    return is_token.long()


def without_adapters(model: Any) -> Any:
    """`model`; or, if PEFT has changed it, a plain copy with the adapters merged into the weights."""
    if not getattr(model, "peft_config", None):
        return model
    shared = {id(weight): weight for name, weight in model.named_parameters() if "base_layer" not in name}
    copy = deepcopy(model, shared)
    if hasattr(copy, "merge_and_unload"):
        return copy.merge_and_unload()
    for name, layer in list(copy.named_modules()):  # as `add_adapter` leaves them
        if hasattr(layer, "base_layer"):
            layer.merge()
            copy.set_submodule(name, layer.get_base_layer())
    copy._hf_peft_config_loaded = False  # noqa: SLF001  (or transformers would save the adapters alone)
    return copy


@contextmanager
def no_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()


def _leaves_of(result: Tensor) -> set[Tensor]:
    """The weights in the graph that computed `result`."""
    steps, waiting = set[Any](), [result.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in steps:
            steps.add(step)
            waiting += [earlier for earlier, _ in step.next_functions]
    return {step.variable for step in steps if hasattr(step, "variable")}


def _entries(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    nested = [entry for value in settings.values() if isinstance(value, dict) for entry in _entries(value)]
    return [*settings.items(), *nested]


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
