"""A corpus as Lightning's data."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.corpus import Corpus, read_source, split_corpus
from hierloss._data.inputs import count, join_inputs, sample_of, take_inputs
from hierloss._settings import RunSettings, TextData, taxonomy_settings
from hierloss._upgrade import corpus_for_checkpoint
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import Embedded, Prepared
from hierloss.training._batches import MistypedCopies, loader
from hierloss.training._features import FeatureStore
from hierloss.training._plan import usual_batch_size

_VALIDATED = 4096  # the most rows that judge an epoch


class CorpusDataModule(L.LightningDataModule):
    """Batches for the encoder of the module in training. Those of a frozen body come from the `store`."""

    def __init__(self, store: FeatureStore, batch_size: int | None, seed: int, workers: int = 0) -> None:
        super().__init__()
        self.store, self.seed, self._batch_size, self._workers = store, seed, batch_size, workers

    @property
    def corpus(self) -> Corpus:
        return self.store.corpus

    @property
    def tree(self) -> Any:
        """The labels: a graph for sets, and otherwise a tree, which has internal labels if a row has one."""
        return self.corpus.tree

    def follow_checkpoint(self, digest: str) -> None:
        """Split the rows as they were for a checkpoint with this digest. A run has done that already."""

    def embed_frozen(self, encoder: Encoder) -> None:
        """Have a frozen body embed all that training will show it. Every process must call this."""
        if (body := encoder.get_body()) and body.frozen:
            for split in ("tuning", *self._training_splits(encoder)):
                self.store.of_body(body, split, shared=True)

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
        inputs, target, body = self.store.inputs(split), self.corpus.splits[split].target, encoder.get_body()
        places = None
        if split == "tuning" and len(target) > _VALIDATED:
            places = torch.from_numpy(sample_of(len(target), _VALIDATED))
            inputs, target = take_inputs(inputs, places.numpy()), target[places]
        if "mistyped" in splits:
            inputs = join_inputs([inputs, self.store.inputs("mistyped")])
            copies = MistypedCopies(torch.tensor(list(self.store.mistyped)), encoder.typo_share)
        if body and body.frozen:  # Lightning asks for loaders before the features exist
            rows: Any = Prepared(
                count(inputs),
                lambda rows: self._embedded(body, splits, rows if places is None else places[rows]),
            )
        else:
            rows = body and body.prepare_all(inputs)
        return loader(
            encoder.prepare_around(rows, inputs, training=split == "train"),
            target,
            batch_size=self._batch_size or usual_batch_size(cheap=body is None or body.frozen),
            seed=seed,
            copies=copies,
            truth=self.corpus.truth,
            workers=self._workers if split == "train" else 0,
            done=lambda: self._batches_done() if split == "train" else 0,
        )

    def _batches_done(self) -> int:
        loop = self.trainer and self.trainer.fit_loop.epoch_loop
        return loop.batch_progress.current.ready if loop and loop.restarting else 0

    def _training_splits(self, encoder: Encoder) -> list[str]:
        return ["train", "mistyped"] if encoder.typo_share and self.store.mistyped else ["train"]

    def _embedded(self, body: Encoder, splits: list[str], rows: Tensor) -> Embedded:
        """The features of these rows. Those past the end of the first split are in the second."""
        first, second = self.store.of_body(body, splits[0]), self.store.of_body(body, splits[-1])
        features, beyond = first[rows.clamp_max(len(first) - 1)], rows >= len(first)
        if beyond.any():
            features[beyond] = second[rows[beyond] - len(first)]
        return Embedded(features)


class TextDataModule(CorpusDataModule):
    """Tables of texts and labels, read, checked and split at once, as `hierloss.fit` does it.

    Args:
        train: The training table: a file, a DataFrame, or a list of them.
        val: The validation table; by default a tenth, or `val_fraction`, of the training rows.
        test: The test table; by default a tenth, or `test_fraction`, of the training rows.
        text: The text column, or several to be joined.
        label: The label column, or one for each level.
        categories: Other columns to learn from, whose cells are categories. They need `build_module`.
        numbers: The same, for columns of numbers.
        descriptions: A table of labels with their definitions, examples or synonyms, to train on too.
        taxonomy: A taxonomy file or a tree; by default the tree of the labels of all splits.
        taxonomy_options: For `hierloss.io.read_hierarchy`.
        label_names: Whether a label's name, and what the taxonomy file says of it, are training rows too.
        partial_labels: Whether an inner node as a label means "somewhere below"; the method needs it too.
        label_sep: The mark between the labels of a row that has a set of them. It needs `build_module`.
        graph: The same for one label a row, in a taxonomy whose nodes may have several parents.
        batch_size: Rows per process; by default 64 for fine-tuning and 256 for a frozen encoder.
        num_workers: How many processes prepare the training batches; 0 for none.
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
        text: str | Sequence[str] = "text",
        label: str | Sequence[str] = "label",
        categories: str | Sequence[str] | None = None,
        numbers: str | Sequence[str] | None = None,
        descriptions: Any = None,
        taxonomy: str | PathLike[str] | Hierarchy | LabelGraph | None = None,
        taxonomy_options: Mapping[str, Any] | None = None,
        label_names: bool = TextData.label_names,
        partial_labels: bool = TextData.partial_labels,
        label_sep: str | None = None,
        graph: bool = False,
        val_fraction: float | None = None,
        test_fraction: float | None = None,
        batch_size: int | None = None,
        num_workers: int = TextData.num_workers,
        split_seed: int = TextData.split_seed,
        seed: int = RunSettings.seed,
        cache_dir: str | PathLike[str] | None = None,
        cache_gb: float = RunSettings.cache_gb,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in vars(TextData())}
        given["taxonomy_options"] = taxonomy_settings(taxonomy_options)
        self.settings = TextData(**given)
        run = RunSettings(seed=seed, cache_dir=str(cache_dir) if cache_dir else None, cache_gb=cache_gb)
        self._source = read_source(self.settings, "text")
        corpus = split_corpus(self._source, self.settings)
        super().__init__(FeatureStore(corpus, run.cache_dir, run.cache_gb), batch_size, run.seed, num_workers)

    def follow_checkpoint(self, digest: str) -> None:
        corpus = corpus_for_checkpoint(digest, self.corpus, self._source, self.settings)
        if corpus is not self.corpus:
            self.store = FeatureStore(corpus, self.store.cache_dir, self.store.cache_gb)
