"""Generated labels and rows, to see how time and memory grow with them."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch.nn import functional as F

import hierloss
from benchmarks.large.real import Figures

_WIDTH, _BATCH, _WORDS, _SHARD = 256, 256, 30_000, 100_000


def paths_of(labels: np.ndarray) -> list[str]:
    """A tree in which a node has up to a hundred children."""
    return [f"a{x // 10_000} > b{x // 100} > c{x}" for x in labels.tolist()]


def rows_of(labels: np.ndarray, seed: int) -> pd.DataFrame:
    """Five words each: one of the label's parent, two of the label's own, and two at random."""
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (_WORDS, 7))
    words = np.array(list(map("".join, letters)), object)
    noise = np.random.default_rng(seed).integers(_WORDS, size=(2, len(labels)))
    chosen = words[
        np.array([labels // 100, labels * 7919, labels * 104_729 + labels // _WORDS, *noise]) % _WORDS
    ]
    return pd.DataFrame({"text": list(map(" ".join, chosen.T)), "label": paths_of(labels)})


def _milliseconds(call: Callable[[], object], times: int) -> float:
    def once() -> float:
        start = time.process_time()
        call()
        return time.process_time() - start

    call()
    return 1000 * median(once() for _ in range(times))


def own_model(labels: int, *, linear: bool = False) -> Figures:
    """A step with SGD, and one row's answer, of `Cascade` with a shortlist or of a linear layer."""
    features = torch.randn(_BATCH, _WIDTH, requires_grad=True)
    if linear:
        head = torch.nn.Linear(_WIDTH, labels)
    else:
        head = hierloss.Cascade(
            _WIDTH, hierloss.Hierarchy.from_classes(paths_of(np.arange(labels))), shortlist=1024
        )
    optimizer = torch.optim.SGD(head.parameters(), lr=0.1)

    def step() -> None:
        target = torch.randint(labels, (_BATCH,))
        optimizer.zero_grad()
        (F.cross_entropy(head(features), target) if linear else head.loss(features, target)).backward()
        optimizer.step()

    figures = {"ms a step": _milliseconds(step, 5 if linear else 30)}
    with torch.no_grad():
        head.eval()
        return figures | {"ms for one row": _milliseconds(lambda: head(features[:1]).argmax(), 100)}


class _Steps(L.Callback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_train_batch_end(self, *_: object) -> None:
        self.ends.append(time.process_time())


def whole_run(labels: int, rows: int) -> Figures:
    """One epoch with `encoder=spelling` from Parquet shards. Every label has a row if there are enough."""
    steps, target = _Steps(), np.random.default_rng(0).permutation(np.arange(rows) % labels)
    test = rows_of(target[:2000], 0)
    with TemporaryDirectory() as folder:
        for start in range(0, rows, _SHARD):
            rows_of(target[start : start + _SHARD], 1 + start).to_parquet(Path(folder, f"{start}.parquet"))
        begun = time.process_time()
        model = hierloss.fit(
            f"{folder}/*.parquet",
            val=rows_of(target[-2000:], 2),
            test=test,
            encoder="spelling",
            max_epochs=1,
            folds=0,
            trainer_options={"callbacks": [steps]},
            verbose=False,
        )
    return {
        "first label right": model.metrics["test/top1_accuracy"],
        "CPU seconds": time.process_time() - begun,
        "ms a step": 1000 * float(np.median(np.diff(steps.ends))),
        "ms for one row": _milliseconds(lambda: model.predict(["an unknown " + test.text[0]]), 100),
    }
