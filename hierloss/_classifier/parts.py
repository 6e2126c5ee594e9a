"""Methods and encoders as model folders and checkpoints hold them: by key, never by import path."""

import json
import warnings
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor, nn

from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._tables.spelling import tidy
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._numeric import LinearEncoder, MlpEncoder
from hierloss.encoders._own import OwnEncoder
from hierloss.encoders._pretrained import no_progress_bars, without_adapters
from hierloss.encoders._ranks import RankEncoder
from hierloss.encoders._views import Views, body_of
from hierloss.methods import _METHODS, Method
from hierloss.methods._sets import SetMethod

# A key is never changed or removed. Any other class is saved as "own", and the user passes it in again.
ENCODERS: dict[str, Any] = {
    "text": TextEncoder,
    "views": Views,
    "linear": LinearEncoder,
    "mlp": MlpEncoder,
    "ranks": RankEncoder,
}
_SAVED_METHODS: dict[str, Any] = _METHODS | {"sets": SetMethod}
_OPTIONS, _WEIGHTS, _STATISTICS = "options.json", "model.safetensors", "statistics.safetensors"
_VIEWS, _VIEW_WEIGHTS = "views.json", "views.safetensors"

T = TypeVar("T")


def method_key(method: Method) -> str | None:
    """None for a class of the user's."""
    return next((key for key, cls in _SAVED_METHODS.items() if type(method) is cls), None)


def encoder_key(encoder: nn.Module) -> str:
    return next((key for key, cls in ENCODERS.items() if type(encoder) is cls), "own")


def encoder_kind(encoder: nn.Module) -> str:
    """The `encoder.kind` of the settings that build it."""
    return encoder_key(body) if (body := body_of(encoder)) else "spelling"


def describe_method(method: Method) -> dict[str, Any]:
    return {"name": method_key(method), "in_features": method.in_features, "options": method.options}


def rebuild_method(description: dict[str, Any], saved_labels: dict[str, Any]) -> Any:
    """`saved_labels` is the `to_dict` of its tree or graph."""
    tree = (LabelGraph if description["name"] == "sets" else Hierarchy).from_dict(saved_labels)
    return _class_of(description["name"], _SAVED_METHODS)(
        description["in_features"], tree, **description["options"]
    )


def describe_encoder(encoder: nn.Module) -> dict[str, Any]:
    """Plain values from which `rebuild_encoder` makes it again, but for its weights."""
    if isinstance(encoder, Views):
        return {"text": encoder.text and describe_encoder(encoder.text), "options": encoder.options}
    if type(encoder) is TextEncoder:
        with TemporaryDirectory() as folder:
            _save_text_but_weights(encoder, Path(folder))
            return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
    if isinstance(encoder, OwnEncoder):
        return {"class": type(encoder.module).__name__, "out_features": encoder.out_features}
    return {"class": type(encoder).__name__} if encoder_key(encoder) == "own" else dict(encoder.options)  # type: ignore[arg-type]


def merged_state(encoder: nn.Module) -> dict[str, Tensor] | None:
    """For a text encoder with PEFT adapters, the state that fits the plain one of `rebuild_encoder`."""
    if (
        type(text := body_of(encoder)) is not TextEncoder
        or (plain := without_adapters(text.model)) is text.model
    ):
        return None
    prefix = "model." if text is encoder else "text.model."
    return _without(prefix, encoder) | plain.state_dict(prefix=prefix)


def rebuild_encoder(key: str, description: dict[str, Any], module: nn.Module | None) -> Any:
    """`module` is the user's own, which is all that a key of "own" can be rebuilt from."""
    if key == "own":
        if module is None:
            raise ValueError(
                f"this model's encoder is a {description['class']} of your own, whose code is not saved; "
                "load it in Python, and pass such a module as encoder="
            )
        if (
            name := type(module.module if isinstance(module, OwnEncoder) else module).__name__
        ) != description["class"]:
            warnings.warn(f"the model was trained with a {description['class']}, not a {name}", stacklevel=4)
        wrap = "out_features" in description and not isinstance(module, OwnEncoder)
        return OwnEncoder(module, description["out_features"]) if wrap else module
    if key == "views":
        text = description["text"] and rebuild_encoder("text", description["text"], None)
        return Views(text, **description["options"])
    if key != "text":
        return _class_of(key, ENCODERS)(**description)
    with TemporaryDirectory() as folder:
        for name, content in description.items():
            (Path(folder) / Path(name).name).write_bytes(content)
        return TextEncoder(folder, **json.loads(description[_OPTIONS]), _weights=False)


def save_encoder(encoder: Encoder, folder: Path) -> None:
    """A text encoder's folder is one that transformers can open."""
    folder.mkdir(exist_ok=True)
    if isinstance(encoder, Views):
        (folder / _OPTIONS).write_text("null")  # no text encoder; saving one overwrites this
        if encoder.text:
            save_encoder(encoder.text, folder)
        (folder / _VIEWS).write_text(json.dumps(encoder.options))
        save_tensors(_without("text.", encoder), folder / _VIEW_WEIGHTS)
    elif type(encoder) is TextEncoder:
        with no_progress_bars():
            without_adapters(encoder.model).save_pretrained(folder)
        _save_text_but_weights(encoder, folder)
        _save_tidying_tokenizer(encoder, folder)
        dense = encoder.pool.state_dict(prefix="pool.")
        save_tensors({"idf": encoder.idf, **encoder.whitening.state_dict(), **dense}, folder / _STATISTICS)
    else:
        (folder / _OPTIONS).write_text(json.dumps(describe_encoder(encoder)))
        save_tensors(encoder.state_dict(), folder / _WEIGHTS)


def load_encoder(key: str, folder: Path, module: nn.Module | None) -> Encoder:
    """The inverse of `save_encoder`. The weights go into a copy of the user's `module`."""
    options = json.loads((folder / _OPTIONS).read_bytes())
    if module is not None and key != "own":
        raise ValueError(f"this model holds its own encoder, of the kind {key!r}; leave out encoder=")
    if key == "views":
        text: Any = options and load_encoder("text", folder, None)
        views = Views(text, **json.loads((folder / _VIEWS).read_bytes()))
        views.load_state_dict(load_tensors(folder / _VIEW_WEIGHTS), strict=False)
        return views
    if key == "text":
        encoder, statistics = TextEncoder(folder, **options), load_tensors(folder / _STATISTICS)
        encoder.pool.load_state_dict(
            {name: statistics.pop(f"pool.{name}") for name in encoder.pool.state_dict()}
        )
        encoder.idf.copy_(statistics.pop("idf"))
        encoder.whitening.load_state_dict(statistics)
        return encoder
    encoder = rebuild_encoder(key, options, deepcopy(module))
    try:
        encoder.load_state_dict(load_tensors(folder / _WEIGHTS))
    except RuntimeError as error:
        raise ValueError(
            f"the saved weights do not fit this encoder; build it as for training. {error}"
        ) from None
    return encoder


def save_tensors(tensors: Mapping[str, Any], file: Path) -> None:
    if others := [name for name, value in tensors.items() if not isinstance(value, Tensor)]:
        raise ValueError(f"cannot save {others[0]!r}: a model folder holds only tensors")
    untied = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    file.write_bytes(safetensors.torch.save(untied))


def load_tensors(file: Path) -> dict[str, Tensor]:
    """Read, not mapped: Windows cannot replace a folder while one of its files is mapped."""
    return safetensors.torch.load(file.read_bytes())


def _save_text_but_weights(encoder: TextEncoder, folder: Path) -> None:
    encoder.model.config.save_pretrained(folder)
    encoder.tokenizer.save_pretrained(folder)
    (folder / _OPTIONS).write_text(json.dumps(encoder.options | {"_usage": asdict(encoder.usage)}))


def _save_tidying_tokenizer(encoder: TextEncoder, folder: Path) -> None:
    """`predict` tidies a text's spaces. Callers of an exported graph have only the tokenizer to do that."""
    text = encoder.usage.prompt + "a b"
    tidied, untidy = encoder.tokenizer([text, text.replace(" ", " \n ") + " "])["input_ids"]
    if tidied == untidy or text != tidy(text) or not encoder.tokenizer.is_fast:
        return
    from tokenizers import Regex, normalizers
    from transformers import PreTrainedTokenizerFast

    backend = deepcopy(encoder.tokenizer.backend_tokenizer)
    steps = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    kept = {name: getattr(encoder.tokenizer, name) for name in ("model_max_length", "truncation_side")}
    # A model's own class of tokenizer would build its steps anew.
    general = PreTrainedTokenizerFast(
        tokenizer_object=backend, **kept, **encoder.tokenizer.special_tokens_map
    )
    general.save_pretrained(folder)


def _without(prefix: str, module: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in module.state_dict().items() if not key.startswith(prefix)}


def _class_of(key: str, classes: Mapping[str, T]) -> T:
    if key not in classes:
        raise ValueError(f"{key!r} is unknown to this version of hierloss, which has {', '.join(classes)}")
    return classes[key]
