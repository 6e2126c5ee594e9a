"""A corpus as Lightning's data."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from hashlib import blake2b
from os import PathLike
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from hierloss._core.hierarchy import Hierarchy
from hierloss._data.corpus import Corpus, read_corpus
from hierloss._data.rows import count
from hierloss._data.typos import mistyped_rows
from hierloss._settings import RunSettings, TextData, taxonomy_settings
from hierloss.encoders import Encoder
from hierloss.encoders._cache import VectorCache
from hierloss.encoders._encoder import Embedded, Prepared
from hierloss.encoders._numeric import LinearEncoder
from hierloss.encoders._ranks import RankEncoder
from hierloss.encoders._views import Views, body_of, is_fine_tuned
from hierloss.encoders._whitening import WhitenedEncoder
from hierloss.training._batches import MistypedCopies, from_every_process, loader, rank_and_world


class CorpusDataModule(L.LightningDataModule):
    """Batches for the encoder of the module in training. A frozen encoder embeds each row only once."""

    def __init__(self, corpus: Corpus, batch_size: int | None, run: RunSettings) -> None:
        super().__init__()
        self.corpus, self.seed, self._batch_size = corpus, run.seed, batch_size
        self._run = run
        self._features: dict[Encoder, dict[str, Tensor]] = {}  # of frozen encoders, by split
        self._raw: dict[tuple[Encoder, str], Tensor] = {}  # before the whitening, which each fold fits anew
        self._digests: dict[Encoder, bytes | None] = {}
        self._caches: dict[bytes, VectorCache] = {}
        self._raw_of_whole: Callable[[Encoder, str], Tensor] | None = None  # where a fold gets its features

    @property
    def tree(self) -> Hierarchy:
        """The labels; it has internal labels if a row has one."""
        return self.corpus.tree

    def follow_checkpoint(self, digest: str | None) -> None:
        """Split the rows as format 1 did, if that is what a checkpoint with this digest trained on."""
        if digest not in (None, self.corpus.digests["digest"]):
            earlier = self.corpus.by_position()
            if earlier.digests["digest"] == digest:
                self.corpus, self._features = earlier, {}

    def fit_statistics(self, encoder: Encoder) -> None:
        """Fit what `encoder` learns from the training inputs alone. That may settle its width."""
        encoder.fit_statistics(self.corpus.splits["train"].inputs, self.corpus.training_classes()[0])
        self._forget(encoder)

    def fit_whitening(self, encoder: Encoder) -> Tensor:
        """Fit the encoder's whitening, if it has one that is not fitted. Gives the training rows' features.

        Every process must call this, and embeds a share of the rows.
        """
        if not isinstance(encoder, WhitenedEncoder) or encoder.whitening.fitted:
            return self.features(encoder, "train", shared=True)
        raw = self._raw_features(encoder, "train", shared=True)
        target, full = self.corpus.training_classes()
        encoder.fit_whitening(*(raw, target) if full.all() else (raw[full], target[full]))
        features = encoder.whitening(raw)
        if encoder.frozen:
            self._features[encoder] = {"train": features}
        return features

    def features(self, encoder: Encoder, split: str, *, shared: bool = False) -> Tensor:
        """A split's features. With `shared` every process must call this, and each embeds a share."""
        if isinstance(encoder, Views):
            text = Prepared.of(self.features(encoder.text, split, shared=shared)) if encoder.text else None
            return encoder.embed_prepared(encoder.prepare_with_text(text, self._inputs(split)))
        known = self._features.setdefault(encoder, {})
        if not encoder.frozen or split not in known:
            raw = self._raw_features(encoder, split, shared=shared)
            known[split] = encoder.whitening(raw) if isinstance(encoder, WhitenedEncoder) else raw
        if not encoder.frozen:
            self._forget(encoder)
        return known[split]

    def embed_frozen(self, encoder: Encoder) -> None:
        """Have a frozen body embed all that training will show it. Every process must call this."""
        if (body := body_of(encoder)) and body.frozen:
            for split in ("tuning", *self._training_splits(encoder)):
                self.features(body, split, shared=True)

    def rows_per_batch(self, encoder: nn.Module) -> int:
        cheap = isinstance(encoder, LinearEncoder | RankEncoder) or not is_fine_tuned(encoder)
        return self._batch_size or (256 if cheap else 64)

    def train_dataloader(self) -> DataLoader:
        return self._loader("train", self.seed)

    def val_dataloader(self) -> DataLoader:
        """Half of the validation rows. The other half is kept back for the promise of precision."""
        return self._loader("tuning", None)

    def test_dataloader(self) -> DataLoader:
        return self._loader("test", None)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.corpus.digests)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        resuming = self.trainer and self.trainer.state.fn == "fit"
        if resuming and not state_dict.items() <= self.corpus.digests.items():
            raise ValueError(
                "cannot resume: the rows or the tree have changed since the checkpoint was saved"
            )

    def _loader(self, split: str, seed: int | None) -> DataLoader:
        encoder = self.trainer and self.trainer.lightning_module.encoder
        if not isinstance(encoder, Encoder):
            raise ValueError(
                "these loaders need a Trainer that runs a HierarchicalModule with an Encoder; "
                "hierloss.training.build_module makes one from any module"
            )
        splits, copies = self._training_splits(encoder) if split == "train" else [split], None
        inputs, body = self._inputs(split), body_of(encoder)
        if isinstance(encoder, Views) and "mistyped" in splits:
            inputs = inputs + self._inputs("mistyped")
            copies = MistypedCopies(torch.tensor(list(self._mistyped)), encoder.typos)
        if body and body.frozen:  # Lightning asks for loaders before the features exist
            rows = Prepared(count(inputs), lambda rows: self._embedded(body, splits, rows))
        else:
            rows = body and body.prepare_all(inputs)
        return loader(
            encoder.prepare_with_text(rows, inputs) if isinstance(encoder, Views) else rows,
            self.corpus.splits[split].target,
            batch_size=self.rows_per_batch(encoder),
            seed=seed,
            copies=copies,
        )

    @cached_property
    def _mistyped(self) -> dict[int, str]:
        return mistyped_rows(self.corpus.splits["train"].inputs)

    def _training_splits(self, encoder: Encoder) -> list[str]:
        with_typos = isinstance(encoder, Views) and encoder.typos and self._mistyped
        return ["train", "mistyped"] if with_typos else ["train"]

    def _inputs(self, split: str) -> Any:
        return list(self._mistyped.values()) if split == "mistyped" else self.corpus.splits[split].inputs

    def _embedded(self, encoder: Encoder, splits: list[str], rows: Tensor) -> Embedded:
        """The features of these rows. Those past the end of the first split are in the second."""
        first, second = self.features(encoder, splits[0]), self.features(encoder, splits[-1])
        features, beyond = first[rows.clamp_max(len(first) - 1)], rows >= len(first)
        features[beyond] = second[rows[beyond] - len(first)]
        return Embedded(features)

    def fold(self, numbers: Sequence[int], watched: int) -> "CorpusDataModule":
        """The data without some folds: their rows are `held_out`, and `watched` of them `tuning` too."""
        trained, held = self.corpus.fold(*numbers)
        order = torch.randperm(len(held), generator=torch.Generator().manual_seed(0))
        rows = {"train": trained, "tuning": held[order[:watched]], "held_out": held}
        corpus = self.corpus.with_rows(
            **{name: self.corpus.splits["train"].take(x) for name, x in rows.items()}
        )

        def raw(encoder: Encoder, split: str) -> Tensor:
            whole = "mistyped" if split == "mistyped" else "train"
            if (encoder, whole) not in self._raw:
                self._raw[encoder, whole] = self._raw_features(encoder, whole, shared=False)
            if split == "mistyped":
                return self._raw[encoder, whole][torch.isin(torch.tensor(list(self._mistyped)), trained)]
            return self._raw[encoder, whole][rows[split]]

        data = CorpusDataModule(corpus, self._batch_size, self._run)
        data.seed, data._raw_of_whole = self.seed, raw
        return data

    def _raw_features(self, encoder: Encoder, split: str, *, shared: bool) -> Tensor:
        if self._raw_of_whole:
            return self._raw_of_whole(encoder, split)
        if (encoder, split) in self._raw:  # the folds are done with it
            return self._raw.pop((encoder, split))
        inputs, (rank, world) = self._inputs(split), rank_and_world() if shared else (0, 1)
        share = math.ceil(count(inputs) / world)
        inputs = inputs[rank * share : (rank + 1) * share]
        if isinstance(encoder, WhitenedEncoder):
            mine = encoder.embed_raw(inputs, self._cache(encoder))
        else:
            mine = encoder.embed(inputs)
        return torch.cat(from_every_process(mine)) if world > 1 else mine

    def _cache(self, encoder: WhitenedEncoder) -> VectorCache | None:
        if not (encoder.frozen and self._run.cache_gb):
            return None
        if encoder not in self._digests:
            self._digests[encoder] = encoder.digest()
        if (digest := self._digests[encoder]) is None:
            return None
        if (dtype := encoder.embedding_dtype) != torch.float32:
            digest = blake2b(digest + str(dtype).encode()).digest()
        if digest not in self._caches:
            self._caches[digest] = VectorCache(self._run.cache_dir, self._run.cache_gb, digest)
        return self._caches[digest]

    def _forget(self, encoder: Encoder) -> None:
        self._features.pop(encoder, None)
        self._digests.pop(encoder, None)


class TextDataModule(CorpusDataModule):
    """Tables of texts and labels, read, checked and split at once, as `hierloss.fit` does it.

    Args:
        train: The training table: a file, a DataFrame, or a list of them.
        val: The validation table; by default `val_fraction` of the training rows.
        test: The test table; by default `test_fraction` of the training rows.
        text: The text column, or several to be joined.
        label: The label column, or one for each level.
        categories: Other columns to learn from, whose cells are categories. They need `build_module`.
        numbers: The same, for columns of numbers.
        descriptions: A table of labels with their definitions, examples or synonyms, to train on too.
        taxonomy: A taxonomy file or a tree; by default the tree of the labels of all splits.
        taxonomy_options: For `hierloss.io.read_hierarchy`.
        label_names: Whether a label's name, and what the taxonomy file says of it, are training rows too.
        partial_labels: Whether an inner node as a label means "somewhere below"; the method needs it too.
        batch_size: Rows per process; by default 64 for fine-tuning and 256 for a frozen encoder.
        split_seed: Picks the rows that are split off.
        seed: Picks the order of the batches.
        cache_dir: Where a frozen encoder's vectors are kept; by default in the user's cache folder.
        cache_gb: The most that they may take; 0 turns the cache off.
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        *,
        text: str | Sequence[str] = TextData.text,
        label: str | Sequence[str] = TextData.label,
        categories: str | Sequence[str] | None = None,
        numbers: str | Sequence[str] | None = None,
        descriptions: Any = None,
        taxonomy: str | PathLike[str] | Hierarchy | None = None,
        taxonomy_options: Mapping[str, Any] | None = None,
        label_names: bool = TextData.label_names,
        partial_labels: bool = TextData.partial_labels,
        val_fraction: float = TextData.val_fraction,
        test_fraction: float = TextData.test_fraction,
        batch_size: int | None = None,
        split_seed: int = TextData.split_seed,
        seed: int = RunSettings.seed,
        cache_dir: str | PathLike[str] | None = None,
        cache_gb: float = RunSettings.cache_gb,
    ) -> None:
        data = TextData(
            train=train,
            val=val,
            test=test,
            text=text,
            label=label,
            categories=categories,
            numbers=numbers,
            descriptions=descriptions,
            taxonomy=taxonomy,
            taxonomy_options=taxonomy_settings(taxonomy_options),
            label_names=label_names,
            partial_labels=partial_labels,
            val_fraction=val_fraction,
            test_fraction=test_fraction,
            batch_size=batch_size,
            split_seed=split_seed,
        )
        run = RunSettings(seed=seed, cache_dir=str(cache_dir) if cache_dir else None, cache_gb=cache_gb)
        super().__init__(read_corpus(data, "text"), batch_size, run)
