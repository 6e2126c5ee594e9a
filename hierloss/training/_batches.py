"""Rows into batches, shared out between processes."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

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


def loader(
    inputs: Prepared,
    target: Tensor,
    *,
    batch_size: int,
    seed: int | None,
    copies: MistypedCopies | None = None,
    truth: Callable[[Tensor], Tensor] = torch.clone,
    workers: int = 0,
    done: Callable[[], int] = lambda: 0,
) -> DataLoader:
    """This process's batches of `(inputs, truth(target))`, shuffled if there is a `seed`.

    `workers` are processes that make them, and `done()` says how many a resumed epoch has had.
    """
    batches = _Batches(inputs, target, batch_size, seed, copies, truth)
    return _LateLoader(
        batches,
        batch_size=None,
        sampler=_Turns(batches, done),
        collate_fn=_unchanged,
        generator=torch.Generator(),  # or it would draw from the random numbers that dropout uses
        pin_memory=torch.cuda.is_available(),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,  # so that the rows are not copied to them
    )


class _LateLoader(DataLoader):
    def __iter__(self) -> Any:
        """A generator: Lightning calls this before it sets the epoch, and before there are features."""
        yield from super().__iter__()


class _Batches(Dataset):
    """Batches of rows of similar length, in an order that depends on the seed and the epoch alone.

    Past the last one come batches that count for nothing, so that every process can take as many.
    """

    def __init__(
        self,
        inputs: Prepared,
        target: Tensor,
        batch_size: int,
        seed: int | None,
        copies: MistypedCopies | None,
        truth: Callable[[Tensor], Tensor],
    ) -> None:
        self.inputs, self.batch_size, self.seed, self.copies = inputs, batch_size, seed, copies
        self.rows, self.truth = len(target), truth
        self.target = torch.cat([target, target[copies.originals]]) if copies else target
        self._deal(0)

    def _deal(self, epoch: int) -> None:
        generator, self.epoch = torch.Generator().manual_seed(hash((self.seed or 0, epoch)) % 2**32), epoch

        def order(size: int) -> Tensor:
            return torch.arange(size) if self.seed is None else torch.randperm(size, generator=generator)

        rows, lengths = order(self.rows), self.inputs.lengths
        if self.copies:
            originals, share = self.copies
            chosen = (torch.rand(len(originals), generator=generator) < share).nonzero()[:, 0]
            rows = torch.arange(self.rows).index_copy_(0, originals[chosen], self.rows + chosen)[rows]
        if lengths is not None:
            groups = rows.split(self.batch_size * _BATCHES_SORTED_TOGETHER)
            rows = torch.cat([group[lengths[group].argsort(stable=True)] for group in groups])
        batches = list(rows.split(self.batch_size)) if len(rows) else []
        if len(batches) > 1 and len(batches[-1]) == 1 < self.batch_size:  # BatchNorm cannot train on one row
            batches[-2:] = [torch.cat(batches[-2:])]
        self.batches = [batches[turn] for turn in order(len(batches)).tolist()]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, key: int | tuple[int, int]) -> tuple[Any, Tensor]:
        """By its turn, or by its epoch and its turn."""
        epoch, turn = key if isinstance(key, tuple) else (0, key)
        if epoch != self.epoch:
            self._deal(epoch)
        rows = self.batches[turn if turn < len(self) else 0]
        target = self.truth(self.target[rows])
        return self.inputs.batch(rows), target if turn < len(self) else torch.full_like(target, -100)


class _Turns(DistributedSampler):
    """Gives each process every n-th batch, and no row twice. Its base keeps Lightning from replacing it."""

    dataset: _Batches

    def __init__(self, batches: _Batches, done: Callable[[], int]) -> None:
        rank, world = rank_and_world()
        super().__init__(batches, world, rank, shuffle=batches.seed is not None)
        self._done = done

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        return ((self.epoch, self.rank + at * self.num_replicas) for at in range(self._done(), len(self)))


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
