"""Hugging Face models as text encoders."""

import json
from collections.abc import Sequence
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss.encoders._encoder import CHUNK_ROWS, Encoder, Tokens
from hierloss.encoders._pretrained import no_progress_bars, open_pretrained
from hierloss.encoders._whitening import Whitening

_OPTIONS_FILE, _STATISTICS_FILE = "options.json", "statistics.safetensors"
_CHARACTERS_PER_TOKEN = 64  # at most; text beyond this many times max_length is not even tokenized


class TextEncoder(Encoder):
    """A Hugging Face model's pooled output, beside the IDF-weighted mean of its input embeddings.

    The first says what a text means and the second which words it uses, which pooling blurs and
    taxonomies often turn on. Training with a `TextDataModule` fits the IDF weights, and a whitening of the
    whole vector.

    Args:
        name: A model on huggingface.co, or a folder with a model and its tokenizer. Its code is never run.
        freeze: Whether to leave the weights as they are, so that each text is embedded only once.
        max_length: Texts are cut to this many tokens, or to the model's own limit if that is lower.
        pooling: The `"mean"` of the tokens, or the first of them, `"cls"`.
        words: The length of the word part, where the pooled part has length 1; 0 leaves it out.
        dropout: The share of the features that are dropped in a training step.
    """

    idf: Tensor

    def __init__(
        self,
        name: str | PathLike[str] = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        freeze: bool = False,
        max_length: int = 256,
        pooling: Literal["mean", "cls"] = "mean",
        words: float = 0.7,
        dropout: float = 0.2,
        _weights: bool = True,
    ) -> None:
        super().__init__()
        if pooling not in ("mean", "cls"):
            raise ValueError(f"pooling must be 'mean' or 'cls', got {pooling!r}")
        if max_length < 3:
            raise ValueError(f"max_length must be at least 3, got {max_length!r}")
        self.dropout = nn.Dropout(dropout)
        self.tokenizer, self.model = open_pretrained(str(name), weights=_weights)
        limits = self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 0)
        self.max_length = int(min(max_length, *(limit for limit in limits if limit > 0)))
        self.pooling, self.words = pooling, words
        vocabulary, width = self.model.get_input_embeddings().weight.shape
        self.out_features = self.model.config.hidden_size + (width if words else 0)
        self.register_buffer("idf", torch.ones(vocabulary))
        self.whitening = Whitening(self.out_features)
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
        return self.dropout(self.whitening(self._raw(tokens)))

    def _raw(self, tokens: Tensor) -> Tensor:
        mask = tokens >= 0
        ids = torch.where(mask, tokens, self.tokenizer.pad_token_id or 0)
        states = self.model(input_ids=ids, attention_mask=mask.long())[0].float()
        parts = [F.normalize(states[:, 0] if self.pooling == "cls" else (states * mask[..., None]).sum(1))]
        if self.words:
            vectors = F.embedding(ids, self.model.get_input_embeddings().weight.detach())
            weighted = F.normalize(vectors, dim=2) * (self.idf[ids] * mask)[..., None]
            parts.append(self.words * F.normalize(weighted.sum(1)))
        return torch.cat(parts, 1)

    def _finish(self, raw: Tensor) -> Tensor:
        return self.whitening(raw)

    def _count_words(self, texts: Sequence[str]) -> None:
        """Fit the IDF weights. A token that no training text has, or that is no word, weighs nothing."""
        tokens, vocabulary = self._prepare(texts), len(self.idf)
        pairs = torch.repeat_interleave(tokens.sizes) * vocabulary + tokens.ids
        counts = (pairs.unique() % vocabulary).bincount(minlength=vocabulary)
        counts[self.tokenizer.all_special_ids] = 0
        self.idf.copy_(torch.where(counts > 0, 1 + ((1 + len(texts)) / (1 + counts)).log(), 0))

    def _prepare(self, inputs: Sequence[str]) -> Tokens:
        ids = [torch.zeros(0, dtype=torch.int32)]
        sizes: list[int] = []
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
        options = {
            "freeze": self.frozen,
            "max_length": self.max_length,
            "pooling": self.pooling,
            "words": self.words,
            "dropout": self.dropout.p,
        }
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
        with no_progress_bars():
            self.model.save_pretrained(folder)
        save_file({"idf": self.idf, **self.whitening.state_dict()}, folder / _STATISTICS_FILE)
        self._save_all_but_weights(folder)

    @classmethod
    def _load(cls, folder: Path, *, weights: bool = True) -> Self:
        encoder = cls(folder, **json.loads((folder / _OPTIONS_FILE).read_bytes()), _weights=weights)
        if weights:
            statistics = load_file(folder / _STATISTICS_FILE)
            encoder.idf.copy_(statistics.pop("idf"))
            encoder.whitening.load_state_dict(statistics)
        return encoder
