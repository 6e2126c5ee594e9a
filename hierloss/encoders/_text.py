"""Hugging Face models as text encoders."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._core.tensors import CPU, to_device
from hierloss._settings import ENCODER_PRESETS, TEXT_MODEL
from hierloss._tables.spelling import tidy
from hierloss.encoders._cache import VectorCache
from hierloss.encoders._encoder import (
    OPTIONS,
    Prepared,
    WhitenedEncoder,
    Whitening,
    digest_of,
    load_tensors,
    save_tensors,
)
from hierloss.encoders._pretrained import (
    ModelFiles,
    Pooling,
    Usage,
    attention_mask,
    most_tokens,
    no_progress_bars,
    open_pretrained,
    unknown_script,
    without_adapters,
)

_STATISTICS = "statistics.safetensors"
_TOKENIZED_AT_ONCE = 4096
_CHARACTERS_PER_TOKEN = 64  # at most; text beyond this many times max_length is not even tokenized


class TextEncoder(WhitenedEncoder):
    """A Hugging Face model's pooled output, beside the IDF-weighted mean of its input embeddings.

    The first says what a text means. The second says which words it uses, which pooling blurs although
    it often decides the label. Training fits the IDF weights, and a whitening of the whole vector.

    Args:
        name: A model on huggingface.co, or a folder with a model and its tokenizer. Its code is never run.
        freeze: Whether to leave the weights as they are, so that each text is embedded only once.
        revision: A branch, tag or commit of a model on huggingface.co.
        max_length: Texts are cut to this many tokens, and never more than the model takes. By default a
            sentence-transformers model has its own length, and any other 256.
        pooling: `"auto"` gives a sentence-transformers model's own vectors, with its pooling, prompt and
            Dense layers, and any other model's mean. `"mean"` and `"cls"`, the first token, ignore those.
        prompt: What to put before each text, such as `"query: "`, in place of the model's default.
        words: How much the word part varies, where the pooled part varies by 1; 0 leaves it out.
        dropout: The share of the features that are dropped in a training step.
    """

    idf: Tensor
    reads_text = True

    def __init__(
        self,
        name: str | PathLike[str] = TEXT_MODEL,
        *,
        freeze: bool = False,
        revision: str | None = None,
        max_length: int | None = None,
        pooling: str = "auto",
        prompt: str | None = None,
        words: float = 0.7,
        dropout: float = 0.2,
        _weights: bool = True,
        _usage: dict[str, Any] | None = None,
        _source: str | None = None,
    ) -> None:
        super().__init__()
        if pooling not in ("auto", "mean", "cls"):
            raise ValueError(f"pooling must be 'auto', 'mean' or 'cls', got {pooling!r}")
        if max_length is not None and max_length < 3:
            raise ValueError(f"max_length must be at least 3, got {max_length!r}")
        self.dropout = nn.Dropout(dropout)
        self.tokenizer, self.model = open_pretrained(str(name), revision=revision, weights=_weights)
        self._unused = [weight for weight in self.model.parameters() if not weight.requires_grad]
        files = ModelFiles(str(name), revision)
        self.usage = Usage(**_usage) if _usage else files.usage() if pooling == "auto" else Usage([pooling])
        self.usage.prompt = self.usage.prompt if prompt is None else prompt
        self.pool = Pooling(self.usage, self.model.config.hidden_size)
        if self.usage.layers and not _usage:
            files.load_weights(self.pool)
        self._skipped = 0 if self.usage.pools_prompt else self._prompt_length()
        limits = max_length or files.max_length, self.tokenizer.model_max_length, most_tokens(self.model) or 0
        self.max_length = int(min((limit for limit in limits if 0 < limit < 10**9), default=256))
        self.revision, self.pooling, self.words = revision, pooling, words
        self._source = _source if Path(name).is_dir() else str(name)  # its name on the hub, if that is known
        vocabulary, width = self.model.get_input_embeddings().weight.shape
        self.out_features = self.pool.out_features + (width if words else 0)
        self.register_buffer("idf", torch.ones(vocabulary))
        self.whitening = Whitening(self.out_features)
        self.requires_grad_(not freeze)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword options that would build it again."""
        options = {"max_length": self.max_length, "pooling": self.pooling, "prompt": self.usage.prompt}
        return {"freeze": self.frozen, **options, "words": self.words, "dropout": self.dropout.p}

    def _prompt_length(self) -> int:
        """The tokens that come before a text's own, if there is a prompt."""
        ids = self.tokenizer(self.usage.prompt)["input_ids"] if self.usage.prompt else []
        return len(ids) - (bool(ids) and ids[-1] in self.tokenizer.all_special_ids)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        super().requires_grad_(requires_grad)
        for weight in self._unused:
            weight.requires_grad_(False)
        return self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and not self.frozen)
        return self

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Token ids `[rows, tokens]` for `forward`, padded with -1."""
        return self.prepare_all(texts).batch(torch.arange(len(texts)))

    def prepare(self, inputs: Sequence[str]) -> Tensor:
        return self.tokenize(inputs)

    def prepare_all(self, inputs: Sequence[str]) -> "Tokens":
        ids = [torch.zeros(0, dtype=torch.int32)]
        lengths: list[int] = []
        options = {"return_attention_mask": False, "return_token_type_ids": False}
        for start in range(0, len(inputs), _TOKENIZED_AT_ONCE):
            texts = inputs[start : start + _TOKENIZED_AT_ONCE]
            texts = [self.usage.prompt + text[: self.max_length * _CHARACTERS_PER_TOKEN] for text in texts]
            texts = [text.lower() for text in texts] if self.usage.lower_case else texts
            encoded = self.tokenizer(texts, truncation=True, max_length=self.max_length, **options)
            rows = [row or [0] for row in encoded["input_ids"]]  # a model needs at least one token
            ids.append(torch.tensor(list(chain.from_iterable(rows)), dtype=torch.int32))
            lengths += map(len, rows)
        return Tokens(torch.cat(ids), torch.tensor(lengths, dtype=torch.long))

    def fit_statistics(self, inputs: Sequence[str], target: Tensor) -> None:
        """Fit the IDF weights. A token that no training text has, or that is no word, weighs nothing."""
        tokens, vocabulary = self.prepare_all(inputs), len(self.idf)
        pairs = torch.repeat_interleave(tokens.lengths) * vocabulary + tokens.ids
        counts = (pairs.unique() % vocabulary).bincount(minlength=vocabulary)
        counts[self.tokenizer.all_special_ids] = 0
        self.idf.copy_(torch.where(counts > 0, 1 + ((1 + len(inputs)) / (1 + counts)).log(), 0))
        self.whitening.fitted.fill_(False)

    def fit_whitening(self, raw: Tensor, target: Tensor) -> None:
        """The parts are first balanced by how much they vary: some models' vectors all but coincide."""
        parts = raw.tensor_split([self.pool.out_features], 1)
        spreads = [(part - part.mean(0)).square().sum(1).mean().sqrt().clamp_min(1e-3) for part in parts]
        scale = torch.ones(self.out_features) / spreads[0]
        scale[self.pool.out_features :] = self.words / spreads[1]
        self.whitening.fit(raw, target, scale)

    def remarks_on(self, texts: Sequence[str]) -> list[str]:
        """What the user should know about how the model reads these texts, from a sample of them."""
        texts, notes = texts[:: 1 + len(texts) // 2000], []
        if (cut := (self.prepare_all(texts).lengths >= self.max_length).float().mean()) > 0.1:
            notes.append(
                f"{cut:.0%} of the texts are cut short at {self.max_length} tokens. "
                "If their ends matter, raise encoder.max_length, as far as the model allows."
            )
        if sign := unknown_script(self.tokenizer, texts):
            notes.append(
                f"The encoder does not know these texts' script: {sign}. "
                f"Try encoder=multilingual, which is {ENCODER_PRESETS['multilingual'].name}."
            )
        return notes

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens)

    def _raw(self, batch: Tensor) -> Tensor:
        pooled = self._pooled(batch)
        return torch.cat([pooled, self._word_part(batch)], 1) if self.words else pooled

    def embed_raw(
        self, inputs: Sequence[str], cache: VectorCache | None = None, device: torch.device = CPU
    ) -> Tensor:
        """The model runs once for each distinct row of tokens that the cache does not hold."""
        tokens = self.prepare_all(inputs)
        keys, place = tokens.as_bytes(), dict[bytes, int]()
        first = torch.tensor([place.setdefault(key, row) for row, key in enumerate(keys)], dtype=torch.long)
        pooled = torch.empty(len(keys), self.pool.out_features)
        missing = first == torch.arange(len(keys))
        if cache:
            missing &= ~cache.read(keys, pooled)
        pooled = to_device(pooled, device)
        for rows, vectors in self._apply_in_batches(self._pooled, tokens, missing.nonzero()[:, 0]):
            pooled[to_device(rows, device)] = to_device(vectors, device)
            if cache:
                cache.write([keys[row] for row in rows.tolist()], vectors.cpu())
        if not keys:
            return pooled.new_empty(0, self.out_features)
        words = [self._apply_to_all(self._word_part, tokens, device)] if self.words else []
        return torch.cat([pooled[to_device(first, device)], *words], 1)

    def _pooled(self, tokens: Tensor) -> Tensor:
        mask = tokens >= 0
        ids = torch.where(mask, tokens, self.tokenizer.pad_token_id or 0)
        states = self.model(input_ids=ids, attention_mask=attention_mask(self.model.config, mask))[0].float()
        return self.pool(states, mask & (mask.long().cumsum(1) > self._skipped))

    def _word_part(self, tokens: Tensor) -> Tensor:
        ids = tokens.clamp_min(0)
        vectors = F.normalize(F.embedding(ids, self.model.get_input_embeddings().weight.detach()), dim=2)
        return self.words * F.normalize((vectors * (self.idf[ids] * (tokens >= 0))[..., None]).sum(1))

    def cache_key(self) -> bytes:
        """A hash of the weights and settings, since one name can stand for other weights over time."""
        # A prompt and lower case show in the tokens.
        plain = not (self.usage.layers or self.usage.width or self._skipped)
        pooling = " ".join(self.usage.modes) if plain else asdict(self.usage)
        config = self.model.config.to_dict() | {"_name_or_path": "", "pooling": pooling}
        return digest_of(config, chain(self.model.state_dict().values(), self.pool.parameters()))

    def describe(self) -> dict[str, Any]:
        """The files of `save_to` that hold no weights."""
        with TemporaryDirectory() as folder:
            self._save_but_weights(Path(folder))
            return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        with TemporaryDirectory() as folder:
            for name, content in description.items():
                (Path(folder) / Path(name).name).write_bytes(content)
            return cls(folder, **json.loads(description[OPTIONS]), _weights=False)

    def rebuilt_state(self) -> dict[str, Tensor] | None:
        """With any PEFT adapters merged into the weights."""
        if (plain := without_adapters(self.model)) is self.model:
            return None
        others = {key: value for key, value in self.state_dict().items() if not key.startswith("model.")}
        return others | plain.state_dict(prefix="model.")

    def save_to(self, folder: Path) -> None:
        """The folder is one that transformers can open."""
        with no_progress_bars():
            without_adapters(self.model).save_pretrained(folder)
        self._save_but_weights(folder)
        self._save_tidying_tokenizer(folder)
        dense = self.pool.state_dict(prefix="pool.")
        save_tensors({"idf": self.idf, **self.whitening.state_dict(), **dense}, folder / _STATISTICS)

    @classmethod
    def load_from(cls, folder: Path) -> Self:
        encoder = cls(folder, **json.loads((folder / OPTIONS).read_bytes()))
        statistics = load_tensors(folder / _STATISTICS)
        encoder.pool.load_state_dict(
            {key: statistics.pop(f"pool.{key}") for key in encoder.pool.state_dict()}
        )
        encoder.idf.copy_(statistics.pop("idf"))
        encoder.whitening.load_state_dict(statistics)
        return encoder

    def built_with(self) -> dict[str, Any]:
        options = {key: value for key, value in self.options.items() if key != "freeze"}
        return options | {"name": self._source, "spelling": 0, "typos": 0.0, "names": False}

    def onnx_inputs(self) -> dict[str, Tensor]:
        tokens = self.tokenize(["one", "two words and more", "three"])
        return {"input_ids": tokens.clamp_min(0), "attention_mask": (tokens >= 0).long()}

    def onnx_features(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """The tokens become those of `tokenize`, on whichever side the caller's tokenizer pads."""
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        tokens, width = torch.where(mask > 0, ids, -1), ids.shape[1]
        places = torch.arange(width) + (mask.cumsum(1) == 0).sum(1, keepdim=True)
        return self(torch.where(places < width, tokens.gather(1, places.clamp_max(width - 1)), -1))

    def onnx_metadata(self) -> dict[str, str]:
        lower_case = json.dumps(self.usage.lower_case)
        return {"max_length": str(self.max_length), "prompt": self.usage.prompt, "lower_case": lower_case}

    def _save_but_weights(self, folder: Path) -> None:
        self.model.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        options = self.options | {"_usage": asdict(self.usage), "_source": self._source}
        (folder / OPTIONS).write_text(json.dumps(options))

    def _save_tidying_tokenizer(self, folder: Path) -> None:
        """`predict` tidies a text's spaces. Callers of an exported graph have only the tokenizer for that."""
        text = self.usage.prompt + "a b"
        tidied, untidy = self.tokenizer([text, text.replace(" ", " \n ") + " "])["input_ids"]
        if tidied == untidy or text != tidy(text) or not self.tokenizer.is_fast:
            return
        from tokenizers import Regex, normalizers
        from transformers import PreTrainedTokenizerFast

        backend = deepcopy(self.tokenizer.backend_tokenizer)
        steps = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.Strip(), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        kept = {name: getattr(self.tokenizer, name) for name in ("model_max_length", "truncation_side")}
        # A model's own class of tokenizer would build its steps anew.
        general = PreTrainedTokenizerFast(
            tokenizer_object=backend, **kept, **self.tokenizer.special_tokens_map
        )
        general.save_pretrained(folder)


class Tokens(Prepared):
    """Rows of token ids, stored end to end. A batch is padded with -1."""

    lengths: Tensor

    def __init__(self, ids: Tensor, lengths: Tensor) -> None:
        super().__init__(len(lengths), self._padded, lengths=lengths)
        self.ids, self._starts = ids, lengths.cumsum(0) - lengths

    def as_bytes(self) -> list[bytes]:
        ids, spans = self.ids.numpy(), zip(self._starts.tolist(), self.lengths.tolist(), strict=True)
        return [ids[start : start + length].tobytes() for start, length in spans]

    def _padded(self, rows: Tensor) -> Tensor:
        lengths = self.lengths[rows]
        steps = torch.arange(int(lengths.max()))
        ids = self.ids[(self._starts[rows, None] + steps).clamp_max(len(self.ids) - 1)]
        return torch.where(steps < lengths[:, None], ids, -1).long()
