"""A small network trained from scratch, with `Linear` and cross-entropy or with `Cascade` in their place."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from hierloss import Cascade, Hierarchy, MajorityDecoder
from hierloss._data.corpus import Corpus
from hierloss._data.splits import joined

WIDTH, BATCH, EPOCHS = 128, 128, 15
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], tuple[float, ...]]] = {
    "AdamW": (partial(torch.optim.AdamW, fused=True), (1e-3, 3e-3, 1e-2, 3e-2, 0.1)),
    "SGD": (partial(torch.optim.SGD, momentum=0.9, fused=True), (0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)),
}
SYSTEMS = ("cross-entropy, argmax", "cross-entropy, `MajorityDecoder`", "`Cascade`")


class Flat(nn.Linear):
    """What `Cascade` replaces."""

    def __init__(self, in_features: int, tree: Hierarchy) -> None:
        super().__init__(in_features, len(tree.labels))
        self.labels = tree.labels

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self(features), torch.searchsorted(self.labels, target))


class Task:
    """A data set as tensors: standardised features, or word ids padded with 0."""

    def __init__(self, corpus: Corpus) -> None:
        splits = corpus.splits | {"val": joined([corpus.splits["tuning"], corpus.splits["held_out"]])}
        self.tree, train = corpus.tree, splits["train"].inputs
        self.words = None
        if corpus.columns.kind == "text":
            counts = Counter(word for text in train for word in _words(text))
            self.words = {word: at for at, word in enumerate(counts, 1)}
        self.rows = {
            name: (self._tensor(splits[name].inputs, train), splits[name].target)
            for name in ("train", "val", "test")
        }

    def _tensor(self, inputs: Any, train: Any) -> Tensor:
        if self.words is None:
            return torch.from_numpy((inputs - train.mean(0)) / train.std(0).clip(1e-6))
        ids = [[self.words[word] for word in _words(text) if word in self.words] for text in inputs]
        return pad_sequence([torch.tensor(row or [0]) for row in ids], batch_first=True)

    def body(self) -> nn.Module:
        if self.words is None:
            return nn.Sequential(nn.Linear(self.rows["train"][0].shape[1], WIDTH), nn.ReLU())
        bag = nn.EmbeddingBag(len(self.words) + 1, WIDTH, padding_idx=0)
        bag.weight.data *= 0.1  # from which cross-entropy does better than from the default
        return bag

    def train(self, head_class: type, optimizer: str, lr: float, seed: int) -> tuple[nn.Module, nn.Module]:
        """The trained body and head. The rate falls linearly to zero."""
        torch.manual_seed(seed)
        body, head, (inputs, target) = self.body(), head_class(WIDTH, self.tree), self.rows["train"]
        batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(target)).split(BATCH)]
        steps = OPTIMIZERS[optimizer][0]([*body.parameters(), *head.parameters()], lr=lr)
        schedule = torch.optim.lr_scheduler.LinearLR(steps, 1, 0, len(batches))
        for rows in batches:
            steps.zero_grad()
            head.loss(body(inputs[rows]), target[rows]).backward()
            steps.step()
            schedule.step()
        return body.eval().requires_grad_(False), head.eval().requires_grad_(False)

    def distances(self, body: nn.Module, head: nn.Module, split: str) -> list[float]:
        """With argmax and with `MajorityDecoder` for a flat head; else with the head's own answers."""
        inputs, target = self.rows[split]
        if isinstance(head, Flat):
            logits = head(body(inputs))
            logits = logits.nan_to_num(0, 0, 0)  # a rate that diverged is merely a bad one
            answers = [head.labels[logits.argmax(1)], MajorityDecoder(self.tree)(logits.softmax(1))]
        else:
            answers = [head.predict(body(inputs))]
        return [float(self.tree.distance(nodes, target).mean()) for nodes in answers]

    def best_rate(self, optimizer: str) -> float:
        """The rate at which cross-entropy with argmax does best on the validation rows."""
        rates = OPTIMIZERS[optimizer][1]
        return min(rates, key=lambda lr: self.distances(*self.train(Flat, optimizer, lr, 0), "val")[0])

    def figures(self, optimizer: str, seeds: int) -> dict[str, float]:
        """That rate, and each system's mean test tree distance at it."""
        lr = self.best_rate(optimizer)
        found = [
            [
                d
                for head in (Flat, Cascade)
                for d in self.distances(*self.train(head, optimizer, lr, seed), "test")
            ]
            for seed in range(seeds)
        ]
        return {"lr": lr} | dict(zip(SYSTEMS, map(fmean, zip(*found, strict=True)), strict=True))


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
