"""Rows into batches, shared out between processes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from hierloss.encoders._encoder import Tokens

T = TypeVar("T")
_BATCHES_SORTED_TOGETHER = 32


class Embedded(NamedTuple):
    """A batch that a frozen encoder has already turned into features."""

    features: Tensor
    target: Tensor


class _Rows(Dataset):
    """Indexed by a whole batch. Index -1 is a row to be ignored."""

    def __init__(self, inputs: Tensor | Tokens, target: Tensor, embedded: bool) -> None:
        self.inputs, self.embedded = inputs, embedded
        self.target = torch.cat([target, torch.tensor([-100])])

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: Tensor) -> tuple[Tensor, Tensor]:
        batch = self.inputs[index], self.target[index]
        return Embedded(*batch) if self.embedded else batch


class _BatchSampler(DistributedSampler):
    """Batches of texts of similar length, in an order that depends on the seed and the epoch alone.

    Every process gets as many batches, the last perhaps of one ignored row, so none waits for another and
    no row counts twice. Being a `DistributedSampler` keeps Lightning from replacing it.
    """

    def __init__(self, rows: _Rows, batch_size: int, seed: int | None) -> None:
        rank, world = rank_and_world()
        super().__init__(rows, world, rank, shuffle=seed is not None, seed=seed or 0)
        self.sizes = rows.inputs.sizes if isinstance(rows.inputs, Tokens) else None
        self.rows, self.batch_size = len(rows), batch_size

    def __len__(self) -> int:
        return math.ceil(math.ceil(self.rows / self.batch_size) / self.num_replicas)

    def __iter__(self) -> Iterator[Any]:
        generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)) % 2**32)
        order = torch.randperm(self.rows, generator=generator) if self.shuffle else torch.arange(self.rows)
        if self.sizes is not None and self.rows:
            groups = order.split(self.batch_size * _BATCHES_SORTED_TOGETHER)
            order = torch.cat([group[self.sizes[group].argsort(stable=True)] for group in groups])
        batches = order.split(self.batch_size)
        turns = (
            torch.randperm(len(batches), generator=generator).tolist()
            if self.shuffle
            else range(len(batches))
        )
        for turn in range(self.rank, len(self) * self.num_replicas, self.num_replicas):
            yield batches[turns[turn]] if turn < len(batches) else torch.tensor([-1])


def loader(
    inputs: Tensor | Tokens, target: Tensor, *, embedded: bool, batch_size: int, seed: int | None
) -> DataLoader:
    """This process's batches, shuffled if there is a `seed`."""
    rows = _Rows(inputs, target, embedded)
    return DataLoader(
        rows,
        batch_size=None,
        sampler=_BatchSampler(rows, batch_size, seed),
        collate_fn=lambda batch: batch,
        generator=torch.Generator(),  # or it would draw from the random numbers that dropout uses
        pin_memory=torch.cuda.is_available(),
    )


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
