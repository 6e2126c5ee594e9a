"""Opening a Hugging Face model without running any code of its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any

import torch


def open_pretrained(name: str, *, weights: bool) -> tuple[Any, Any]:
    """The tokenizer and the float32 model called `name`."""
    import transformers as hf  # takes seconds, which models of numeric features can do without

    try:
        settings, _ = hf.PreTrainedConfig.get_config_dict(name)
        # These keys can name kernels, which transformers would download and run.
        if any("_implementation" in key and "/" in str(value) for key, value in _entries(settings)):
            raise ValueError("its config.json asks for code from elsewhere")
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = hf.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        encoder_only = type(config) in hf.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto = hf.AutoModelForTextEncoding if encoder_only else hf.AutoModel
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        with no_progress_bars() if Path(name).is_dir() or not sys.stderr.isatty() else nullcontext():
            model = auto.from_pretrained(name, **options) if weights else auto.from_config(config, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the encoder {name!r}; give a model on huggingface.co or a folder ({reason})"
        ) from error
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.clone()  # or it stays mapped to its file, which Windows then cannot replace
    return tokenizer, model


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


def _entries(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    nested = [entry for value in settings.values() if isinstance(value, dict) for entry in _entries(value)]
    return [*settings.items(), *nested]
