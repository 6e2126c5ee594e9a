"""A corpus as Lightning's data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hierloss._core.hierarchy import Hierarchy
from hierloss.encoders import TextEncoder
from hierloss.encoders._encoder import Encoder
from hierloss.training._batches import from_every_process, loader, rank_and_world
from hierloss.training._corpus import Corpus, Splitting
from hierloss.training._reading import File, read_text_corpus


class CorpusDataModule(L.LightningDataModule):
    """Batches for the encoder of the module in training: features if it is frozen, else its own inputs."""

    def __init__(self, corpus: Corpus, *, batch_size: int | None = None, seed: int = 0) -> None:
        super().__init__()
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        self._corpus, self._batch_size, self._seed = corpus, batch_size, seed
        self._embeddings: dict[tuple[Encoder, str], Tensor] = {}

    @property
    def tree(self) -> Hierarchy:
        """The labels; it has internal labels if a row has one."""
        return self._corpus.tree

    def train_dataloader(self) -> DataLoader:
        return self._loader("train", self._seed)

    def val_dataloader(self) -> DataLoader:
        """Half of the validation rows. The other half is kept back for the promise of precision."""
        return self._loader("tuning", None)

    def test_dataloader(self) -> DataLoader:
        return self._loader("test", None)

    def state_dict(self) -> dict[str, Any]:
        return {"digest": self._corpus.digest()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer and self.trainer.state.fn == "fit" and state_dict != self.state_dict():
            raise ValueError(
                "cannot resume: the rows or the tree have changed since the checkpoint was saved"
            )

    def _rows_per_batch(self, encoder: Encoder) -> int:
        fine_tuning = not encoder.frozen and isinstance(self._corpus.splits["train"].inputs, list)
        return self._batch_size or (64 if fine_tuning else 256)

    def _loader(self, split: str, seed: int | None) -> DataLoader:
        encoder = self.trainer and self.trainer.lightning_module.encoder
        if not isinstance(encoder, Encoder):
            raise ValueError("these loaders need a Trainer that runs a HierarchicalModule with a TextEncoder")
        inputs, target = self._corpus.splits[split]
        rows = self._rows(encoder, split, together=True)[0] if encoder.frozen else encoder._prepare(inputs)
        return loader(
            rows, target, embedded=encoder.frozen, batch_size=self._rows_per_batch(encoder), seed=seed
        )

    def _rows(self, encoder: Encoder, split: str, *, together: bool = False) -> tuple[Tensor, Tensor]:
        """A split's features and target. `together` shares the work, so every process must call it."""
        if isinstance(encoder, TextEncoder) and not encoder.whitening.fitted:
            texts, target = self._corpus.splits["train"]
            encoder._count_words(texts)
            self._embeddings[encoder, "train"] = self._embed(encoder, "train", together)
            encoder.whitening.fit(self._embeddings[encoder, "train"], target)
        raw = self._embeddings.pop((encoder, split), None)
        raw = self._embed(encoder, split, together) if raw is None else raw
        if encoder.frozen:
            self._embeddings[encoder, split] = raw
        return encoder._finish(raw), self._corpus.splits[split].target

    def _embed(self, encoder: Encoder, split: str, together: bool) -> Tensor:
        inputs, target = self._corpus.splits[split]
        rank, world = rank_and_world() if together else (0, 1)
        share = math.ceil(len(target) / world)
        mine = encoder._embed_raw(inputs[rank * share : (rank + 1) * share], progress=rank == 0)
        return torch.cat(from_every_process(mine)) if world > 1 else mine


class TextDataModule(CorpusDataModule):
    """Tables of texts and labels, read and checked at once.

    Args:
        train: The training table.
        val: The validation table; by default `val_fraction` of the training rows.
        test: The test table; by default `test_fraction` of the training rows.
        text: The text column, or several to be joined.
        label: The label column, or one for each level.
        taxonomy: A taxonomy file or a tree; by default the tree of the labels of all splits.
        taxonomy_options: For `hierloss.io.read_hierarchy`.
        label_names: Whether each label's own name is a training row too.
        batch_size: Rows per process; by default 64 for fine-tuning and 256 for a frozen encoder.
        split_seed: Picks the rows that are split off.
        seed: Picks the order of the batches.
    """

    def __init__(
        self,
        train: File,
        val: File | None = None,
        test: File | None = None,
        *,
        text: str | Sequence[str] = "text",
        label: str | Sequence[str] = "label",
        taxonomy: File | Hierarchy | None = None,
        taxonomy_options: Mapping[str, Any] | None = None,
        label_names: bool = True,
        val_fraction: float = 0.1,
        test_fraction: float = 0.1,
        batch_size: int | None = None,
        split_seed: int = 0,
        seed: int = 0,
    ) -> None:
        corpus = read_text_corpus(
            {"train": train, "val": val, "test": test},
            text=text,
            label=label,
            taxonomy=taxonomy,
            taxonomy_options=taxonomy_options,
            splitting=Splitting(val_fraction, test_fraction, split_seed),
        )
        super().__init__(
            corpus.with_label_names() if label_names else corpus, batch_size=batch_size, seed=seed
        )
