"""Hugging Face models as text encoders."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss.encoders._encoder import CHUNK_ROWS, FEATURE_LENGTH, Encoder, Tokens

_OPTIONS_FILE = "options.json"
_CHARACTERS_PER_TOKEN = 64  # at most; text beyond this many times max_length is not even tokenized


class TextEncoder(Encoder):
    """A Hugging Face model, pooled over its tokens and scaled to length 6.

    Args:
        name: A model on huggingface.co, or a folder with a model and its tokenizer. Its code is never run.
        freeze: Whether to leave the weights as they are, so that each text is embedded only once.
        max_length: Texts are cut to this many tokens, or to the model's own limit if that is lower.
        pooling: The `"mean"` of the tokens, or the first of them, `"cls"`.
    """

    def __init__(
        self,
        name: str | PathLike[str] = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        freeze: bool = False,
        max_length: int = 256,
        pooling: Literal["mean", "cls"] = "mean",
        _weights: bool = True,
    ) -> None:
        super().__init__()
        if pooling not in ("mean", "cls"):
            raise ValueError(f"pooling must be 'mean' or 'cls', got {pooling!r}")
        if max_length < 3:
            raise ValueError(f"max_length must be at least 3, got {max_length!r}")
        self.tokenizer, self.model = _open(str(name), weights=_weights)
        limits = self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 0)
        self.max_length = int(min(max_length, *(limit for limit in limits if limit > 0)))
        self.pooling, self.out_features = pooling, self.model.config.hidden_size
        self._set_frozen(freeze)

    def _set_frozen(self, freeze: bool) -> None:
        self.model.requires_grad_(not freeze)
        if getattr(self.model, "pooler", None) is not None:
            self.model.pooler.requires_grad_(False)  # unused, and DDP waits for every gradient
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Token ids `[rows, tokens]` for `forward`, padded with -1."""
        return self._prepare(texts)[torch.arange(len(texts))]

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens >= 0
        return self._pool(torch.where(mask, tokens, self.tokenizer.pad_token_id or 0), mask.long())

    def _pool(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask)[0].float()
        pooled = states[:, 0] if self.pooling == "cls" else (states * attention_mask[..., None]).sum(1)
        return F.normalize(pooled, dim=1) * FEATURE_LENGTH

    def _prepare(self, inputs: Sequence[str]) -> Tokens:
        ids, sizes = [torch.zeros(0, dtype=torch.int32)], []
        for start in range(0, len(inputs), CHUNK_ROWS):
            texts = [
                text[: self.max_length * _CHARACTERS_PER_TOKEN] for text in inputs[start : start + CHUNK_ROWS]
            ]
            options = {"return_attention_mask": False, "return_token_type_ids": False}
            encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length, **options)
            rows = [row or [0] for row in encoded["input_ids"]]  # a model needs at least one token
            ids.append(torch.tensor(list(chain.from_iterable(rows)), dtype=torch.int32))
            sizes += map(len, rows)
        return Tokens(torch.cat(ids), torch.tensor(sizes, dtype=torch.long))

    def _save_all_but_weights(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        options = {"freeze": self.frozen, "max_length": self.max_length, "pooling": self.pooling}
        (folder / _OPTIONS_FILE).write_text(json.dumps(options))

    def _describe(self) -> dict[str, Any]:
        with TemporaryDirectory() as folder:
            self._save_all_but_weights(Path(folder))
            return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}

    @classmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self:
        with TemporaryDirectory() as folder:
            for name, content in description.items():
                (Path(folder) / Path(name).name).write_bytes(content)
            return cls._load(Path(folder), weights=False)

    def _save(self, folder: Path) -> None:
        with _no_progress_bars():
            self.model.save_pretrained(folder)
        self._save_all_but_weights(folder)

    @classmethod
    def _load(cls, folder: Path, *, weights: bool = True) -> Self:
        return cls(folder, **json.loads((folder / _OPTIONS_FILE).read_bytes()), _weights=weights)


def _open(name: str, *, weights: bool) -> tuple[Any, Any]:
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
        with _no_progress_bars() if Path(name).is_dir() or not sys.stderr.isatty() else nullcontext():
            model = auto.from_pretrained(name, **options) if weights else auto.from_config(config, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load the encoder {name!r}; give a model on huggingface.co or a folder with one ({reason})"
        ) from error
    return tokenizer, model


@contextmanager
def _no_progress_bars() -> Iterator[None]:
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
