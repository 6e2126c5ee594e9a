"""A corpus's rows as an encoder's features. A frozen body embeds each row only once."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._classifier.cases import Cases, cases_of
from hierloss._data.corpus import Corpus
from hierloss._data.inputs import SAMPLE_ROWS, Texts, count, sample_of, take_inputs
from hierloss.encoders import Encoder
from hierloss.encoders._cache import VectorCache
from hierloss.encoders._encoder import Labelled
from hierloss.encoders._own import encoder_key
from hierloss.encoders._spelling import mistyped_rows
from hierloss.training._batches import from_every_process, rank_and_world

_AT_ONCE = 2**14  # rows that are embedded for a file


class _OnDisk:
    """Features in a temporary file without a name, from which `[rows]` reads."""

    def __init__(self, parts: Iterable[Tensor]) -> None:
        self._file, self._shape = TemporaryFile(), (0, 0)  # noqa: SIM115  (it lasts as long as this does)
        for part in parts:
            self._file.write(part.contiguous().numpy().data)
            self._shape = self._shape[0] + len(part), part.shape[1]
        self._file.flush()

    def __len__(self) -> int:
        return self._shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        """It is mapped anew each time, so that the pages which were read do not count as the run's memory."""
        return torch.from_numpy(np.memmap(self._file, "f4", "r", shape=self._shape)[rows.numpy()].copy())


class FeatureStore:
    """The features of each split, and of the split `mistyped`: a copy with typos of some training rows.

    A frozen body's are kept in memory, and those of texts on disk too: `cache_gb` of them, in `cache_dir`.
    Of very many training rows, they are kept in a temporary file.
    """

    def __init__(self, corpus: Corpus, cache_dir: str | None = None, cache_gb: float = 0.0) -> None:
        self.corpus, self.cache_dir, self.cache_gb = corpus, cache_dir, cache_gb
        self._kept: dict[Encoder, dict[str, Any]] = {}  # by split
        self._caches: dict[Encoder, dict[torch.dtype, VectorCache | None]] = {}
        self._for_folds: dict[tuple[Encoder, str], Tensor] = {}  # before the whitening, which each fits anew

    @cached_property
    def mistyped(self) -> dict[int, str]:
        """The copies, by the number of their row."""
        return mistyped_rows(self.corpus.splits["train"].inputs)

    def inputs(self, split: str) -> Any:
        if split != "mistyped":
            return self.corpus.splits[split].inputs
        originals = self.corpus.splits["train"].inputs[np.array(list(self.mistyped), np.int64)]
        return replace(originals, texts=list(self.mistyped.values()))

    def labelled(self) -> Labelled:
        train = self.corpus.splits["train"]
        return Labelled(train.inputs, self.corpus.training_labels(), (train.places[:, 0] < 0).numpy())

    @cached_property
    def sample(self) -> Tensor:
        """The numbers of the training rows that statistics and the class means are taken from."""
        return torch.from_numpy(sample_of(len(self.corpus.splits["train"].keys)))

    def fit_statistics(self, body: Encoder) -> None:
        """Fit what `body` learns from the training inputs alone. That may settle its width."""
        inputs, target = self.inputs("train"), self.corpus.training_classes()[0]
        if len(self.sample) < len(target):
            inputs, target = take_inputs(inputs, self.sample.numpy()), target[self.sample]
        body.fit_statistics(list(inputs) if isinstance(inputs, Texts) else inputs, target)
        self._forget(body)

    def fit_whitening(self, body: Encoder) -> Tensor:
        """Gives the features of the `sample`. Every process must call this, and embeds a share of them."""
        target, full = (x[self.sample] for x in self.corpus.training_classes())
        is_whole = len(target) == count(self.inputs("train"))
        raw = self._raw(body, "train", shared=True) if is_whole else self._raw_of(body, self.sample)
        body.fit_whitening(*(raw, target) if full.all() else (raw[full], target[full]))
        features = body.whiten(raw)
        self._kept[body] = {"train": features} if body.frozen and is_whole else {}
        return features

    def of_training_rows(self, body: Encoder, rows: Tensor) -> Tensor:
        """The body's features of some. Every process must call this."""
        if body.frozen:
            return self.of_body(body, "train", shared=True)[rows]
        return body.whiten(self._raw_of(body, rows))

    def title_directions(self, body: Encoder) -> Tensor:
        """`[labels, features]`: the mean direction of each label's titles. Every process must call this."""
        _, labels, is_title = self.labelled()
        sums = torch.zeros(labels.shape[1], body.out_features)
        for rows in torch.from_numpy(is_title).nonzero()[:, 0].split(_AT_ONCE) if is_title.any() else ():
            places, columns = map(torch.tensor, labels[rows.numpy()].nonzero())
            sums.index_add_(0, columns, F.normalize(self.of_training_rows(body, rows))[places])
        return F.normalize(sums)

    def embedded(self, encoder: Encoder, split: str) -> tuple[Tensor, Tensor]:
        """The encoder's `embed_around`."""
        body = encoder.get_body()
        return encoder.embed_around(body and self.of_body(body, split), self.inputs(split))

    def of_body(self, body: Encoder, split: str, *, shared: bool = False) -> Any:
        """With `shared` every process must call this, and each embeds a share of the rows."""
        if not body.frozen:
            self._forget(body)
            return body.whiten(self._raw(body, split, shared=shared))
        kept, rows = self._kept.setdefault(body, {}), len(self.corpus.splits["train"].keys)
        if split not in kept and split == "train" and rows > SAMPLE_ROWS:
            steps = torch.arange(rows).split(_AT_ONCE)
            kept[split] = _OnDisk(body.whiten(self._raw_of(body, x, shared=shared)) for x in steps)
        elif split not in kept:
            kept[split] = body.whiten(self._raw(body, split, shared=shared))
        return kept[split]

    def cases(self, encoder: Encoder, split: str, embedded: tuple[Tensor, Tensor] | None = None) -> Cases:
        """`embedded` is what that call gave, if it has been made."""
        corpus, (inputs, target, *_) = self.corpus, self.corpus.splits[split]
        features, signs = encoder.weighed(*embedded or self.embedded(encoder, split))
        cases = cases_of(inputs, features, signs, corpus.columns, corpus.tree.root)
        return cases._replace(target=corpus.truth(target))

    def fold(self, number: int, watched: int) -> "FeatureStore":
        """Without one fold to train on: its rows are `held_out`, and `watched` of them `tuning` too."""
        trained, held = self.corpus.fold(number)
        order = torch.randperm(len(held), generator=torch.Generator().manual_seed(0))
        return _FoldStore(self, {"train": trained, "tuning": held[order[:watched]], "held_out": held})

    def raw_for_folds(self, body: Encoder, split: str) -> Tensor:
        if (body, split) not in self._for_folds:
            self._for_folds[body, split] = self._raw(body, split, shared=False)
        return self._for_folds[body, split]

    def _raw(self, body: Encoder, split: str, *, shared: bool) -> Tensor:
        if (body, split) in self._for_folds:  # the folds have finished, so free these
            return self._for_folds.pop((body, split))
        return self._embed(body, self.inputs(split), shared=shared)

    def _raw_of(self, body: Encoder, rows: Tensor, *, shared: bool = True) -> Tensor:
        """Of some training rows."""
        return self._embed(body, take_inputs(self.inputs("train"), rows.numpy()), shared=shared)

    def _embed(self, body: Encoder, inputs: Any, *, shared: bool) -> Tensor:
        rank, world = rank_and_world() if shared else (0, 1)
        share = math.ceil(count(inputs) / world)
        mine = body.embed_raw(inputs[rank * share : (rank + 1) * share], self._cache(body))
        return torch.cat(from_every_process(mine)) if world > 1 else mine

    def _cache(self, body: Encoder) -> VectorCache | None:
        """A module of the user's has none, since its code may change while its weights stay the same."""
        if not (body.frozen and self.cache_gb) or encoder_key(body) == "own":
            return None
        caches, dtype = self._caches.setdefault(body, {}), body.embedding_dtype
        if dtype not in caches:
            key = body.cache_key()
            if key and dtype != torch.float32:
                key = blake2b(key + str(dtype).encode()).digest()
            caches[dtype] = VectorCache(self.cache_dir, self.cache_gb, key) if key else None
        return caches[dtype]

    def _forget(self, body: Encoder) -> None:
        self._kept.pop(body, None)
        self._caches.pop(body, None)


class _FoldStore(FeatureStore):
    """Its splits are `rows` of the training split of the `whole`, which has a frozen body's vectors."""

    def __init__(self, whole: FeatureStore, rows: dict[str, Tensor]) -> None:
        train = whole.corpus.splits["train"]
        super().__init__(whole.corpus.with_rows(**{name: train.take(each) for name, each in rows.items()}))
        self._whole, self._rows = whole, rows

    @cached_property
    def mistyped(self) -> dict[int, str]:
        copies = self._whole.mistyped
        return {at: copies[row] for at, row in enumerate(self._rows["train"].tolist()) if row in copies}

    def _raw(self, body: Encoder, split: str, *, shared: bool) -> Tensor:
        if not body.frozen:
            return super()._raw(body, split, shared=shared)
        if split != "mistyped":
            return self._whole.raw_for_folds(body, "train")[self._rows[split]]
        is_trained = torch.isin(torch.tensor(list(self._whole.mistyped)), self._rows["train"])
        return self._whole.raw_for_folds(body, split)[is_trained]

    def _raw_of(self, body: Encoder, rows: Tensor, *, shared: bool = True) -> Tensor:
        if not body.frozen:
            return super()._raw_of(body, rows, shared=shared)
        return self._whole.raw_for_folds(body, "train")[self._rows["train"][rows]]
