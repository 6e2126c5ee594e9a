"""Rows into batches, shared out between processes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from hierloss.encoders._encoder import Prepared

T = TypeVar("T")
_BATCHES_SORTED_TOGETHER = 32


class MistypedCopies(NamedTuple):
    """Copies stored after the training rows. Each replaces its original in a `share` of the epochs."""

    originals: Tensor
    share: float


class Loader(DataLoader):
    """This process's batches of `(inputs, truth(target))`, shuffled if there is a `seed`.

    `done()` is the number of this epoch's batches that a resumed run has had. `workers` are processes that
    make the batches.
    """

    sampler: "_Turns"

    def __init__(
        self,
        inputs: Prepared,
        target: Tensor,
        *,
        batch_size: int,
        seed: int | None,
        copies: MistypedCopies | None = None,
        truth: Callable[[Tensor], Tensor] = torch.clone,
        workers: int = 0,
        done: Callable[[], int] = int,
    ) -> None:
        every_target = torch.cat([target, target[copies.originals]]) if copies else target
        super().__init__(
            _Batches(inputs, every_target, truth),
            batch_size=None,
            sampler=_Turns(len(target), inputs.lengths, batch_size, seed, copies),
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or it would draw from the random numbers that dropout uses
            pin_memory=torch.cuda.is_available(),
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,  # the rows are not copied to them
        )
        self._done = done

    def __iter__(self) -> Any:
        """A generator: Lightning calls this before it sets the epoch, and before there are features."""
        self.sampler.skipped = self._done()
        yield from super().__iter__()


class _Batches(Dataset):
    """A batch by its rows, and by whether it counts."""

    def __init__(self, inputs: Prepared, target: Tensor, truth: Callable[[Tensor], Tensor]) -> None:
        self.inputs, self.target, self.truth = inputs, target, truth

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, turn: tuple[np.ndarray, bool]) -> tuple[Any, Tensor]:
        rows, counts = torch.from_numpy(turn[0]), turn[1]
        target = self.truth(self.target[rows])
        return self.inputs.batch(rows), target if counts else torch.full_like(target, -100)


class _Turns(DistributedSampler):
    """Batches of rows of similar length, in an order that depends on the seed and the epoch alone.

    Each process gets every n-th. Past the last one come batches that count for nothing, so that all can take
    as many. Its base keeps Lightning from replacing it.
    """

    def __init__(
        self,
        rows: int,
        lengths: Tensor | None,
        batch_size: int,
        seed: int | None,
        copies: MistypedCopies | None,
    ) -> None:
        rank, world = rank_and_world()
        super().__init__(range(rows), world, rank, shuffle=seed is not None, seed=seed or 0)  # type: ignore[arg-type]
        self._rows, self._lengths, self._batch_size, self._copies = rows, lengths, batch_size, copies
        self.skipped, self._count = 0, len(self._dealt())

    def _dealt(self) -> list[Tensor]:
        generator, size = (
            torch.Generator().manual_seed(hash((self.seed, self.epoch)) % 2**32),
            self._batch_size,
        )

        def order(count: int) -> Tensor:
            return torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)

        rows = order(self._rows)
        if self._copies:
            originals, share = self._copies
            chosen = (torch.rand(len(originals), generator=generator) < share).nonzero()[:, 0]
            rows = torch.arange(self._rows).index_copy_(0, originals[chosen], self._rows + chosen)[rows]
        if self._lengths is not None:
            groups = rows.split(size * _BATCHES_SORTED_TOGETHER)
            rows = torch.cat([group[self._lengths[group].argsort(stable=True)] for group in groups])
        batches = list(rows.split(size)) if len(rows) else []
        if len(batches) > 1 and len(batches[-1]) == 1 < size:  # BatchNorm cannot train on one row
            batches[-2:] = [torch.cat(batches[-2:])]
        return [batches[turn] for turn in order(len(batches)).tolist()]

    def __len__(self) -> int:
        return math.ceil(self._count / self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        batches, world = self._dealt(), self.num_replicas
        for turn in range(self.rank + self.skipped * world, len(self) * world, world):
            yield batches[turn if turn < len(batches) else 0].numpy(), turn < len(batches)


def _unchanged(batch: T) -> T:
    return batch


def rank_and_world() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def from_every_process(share: T) -> list[T]:
    """Each process's `share`, by rank."""
    shares = [share] * rank_and_world()[1]
    if len(shares) > 1:
        distributed.all_gather_object(shares, share)
    return shares
