"""What training and a saved model need of an encoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from tqdm import tqdm

FEATURE_LENGTH = 6.0  # the typical length of a feature vector, for which the learning rates are set
CHUNK_ROWS = 4096  # rows that are prepared, and sorted by length, at a time


class Encoder(nn.Module, ABC):
    """Maps raw inputs, which can be sliced and indexed like an array, to features `[rows, out_features]`.

    `_prepare` does the work that needs doing only once per row, and `forward` the rest.
    """

    out_features: int

    @property
    def frozen(self) -> bool:
        """Whether there is nothing to train, so that a row's features never change."""
        return not any(parameter.requires_grad for parameter in self.parameters())

    @abstractmethod
    def _prepare(self, inputs: Any) -> "Tensor | Tokens":
        """The rows in a form that gives `forward`'s argument when indexed by a tensor."""

    @abstractmethod
    def _describe(self) -> dict[str, Any]:
        """Plain values from which `_rebuild` makes this encoder again, but for its weights."""

    @classmethod
    @abstractmethod
    def _rebuild(cls, description: dict[str, Any]) -> Self: ...

    @abstractmethod
    def _save(self, folder: Path) -> None: ...

    @classmethod
    @abstractmethod
    def _load(cls, folder: Path) -> Self: ...

    def _raw(self, batch: Tensor) -> Tensor:
        """The costly part of `forward`, which does not depend on what `_finish` is fitted to."""
        return self(batch)

    def _finish(self, raw: Tensor) -> Tensor:
        return raw

    def _embed(self, inputs: Any) -> Tensor:
        """The features of all rows, in order, in float32 on the CPU."""
        return self._finish(self._embed_raw(inputs))

    @torch.no_grad()
    def _embed_raw(self, inputs: Any, *, progress: bool = False) -> Tensor:
        rows = inputs.shape[0] if hasattr(inputs, "shape") else len(inputs)
        device = next(self.buffers()).device
        raw = torch.empty(rows, self.out_features)
        bar = tqdm(
            total=rows, desc="Embedding", unit=" rows", leave=False, disable=None if progress else True
        )
        with bar, evaluating(self), torch.autocast(device.type, enabled=False):
            for start in range(0, rows, CHUNK_ROWS):
                prepared = self._prepare(inputs[start : start + CHUNK_ROWS])
                groups: Iterable[Tensor] = [torch.arange(len(prepared))]
                if isinstance(prepared, Tokens):
                    groups = prepared.groups(2048 if device.type == "cpu" else 32768)
                for index in groups:
                    raw[start + index] = self._raw(prepared[index].to(device)).cpu()
                    bar.update(len(index))
        return raw


class Tokens:
    """Rows of token ids, stored end to end. Indexing gives a batch padded with -1."""

    def __init__(self, ids: Tensor, sizes: Tensor) -> None:
        self.ids, self.sizes, self.starts = ids, sizes, sizes.cumsum(0) - sizes

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Tensor) -> Tensor:
        sizes = self.sizes[index]
        steps = torch.arange(int(sizes.max()))
        ids = self.ids[(self.starts[index, None] + steps).clamp_max(len(self.ids) - 1)]
        return torch.where(steps < sizes[:, None], ids, -1).long()

    def groups(self, tokens: int) -> Iterator[Tensor]:
        """All rows, longest first, in batches of about `tokens` tokens."""
        order = self.sizes.argsort(descending=True, stable=True)
        while len(order):
            rows = max(1, tokens // int(self.sizes[order[0]]))
            yield order[:rows]
            order = order[rows:]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode for a while."""
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)
