"""Opening a Hugging Face model: whole, fit to read text, and without running any code of its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hierloss.encoders._encoder import evaluating

SAVED_TYPE = "hierloss"  # the model_type of a folder that `hierloss.hf` saved
_PLAIN_ATTENTION = ("albert", "bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")


@torch.inference_mode(False)
def open_pretrained(name: str, *, revision: str | None, weights: bool) -> tuple[Any, Any]:
    """The tokenizer and the float32 model called `name`. The weights that it never uses are frozen."""
    import transformers as hf  # takes seconds, which models of numeric features can do without

    try:
        config = read_config(name, revision=revision)
        tokenizer = hf.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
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
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the encoder {name!r}; give a text model on huggingface.co or a folder ({reason})"
        ) from error
    return tokenizer, model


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
