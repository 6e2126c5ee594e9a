"""Training and prediction from end to end, on naics with the default encoder."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import numpy as np
import pandas as pd
import torch

from benchmarks.speed.measure import Cost, Row, Setting, race
from hierloss import Classifier
from hierloss.encoders import TextEncoder
from hierloss.methods import Cascade
from hierloss.training import HierarchicalModule, TextDataModule
from hierloss.training._trainer import quietly


def rows(setting: Setting) -> Iterator[Row]:
    with TemporaryDirectory() as scratch, quietly():
        folder = Path(scratch)
        yield _training_step(setting, folder, freeze=False)
        yield _training_step(setting, folder, freeze=True)
        yield _prediction(setting, folder / "model")
        yield Row("`hierloss --help`", "one second", _command("--help")._replace(memory=None), Cost(1), 1)
        yield from _growth(folder)


class _TakeTurns(L.Callback):
    """After each of Lightning's steps, takes one in bare PyTorch on the same batch, and times both."""

    def __init__(self) -> None:
        self.lightning: list[float] = []
        self.bare: list[float] = []
        self.resumed: float | None = None

    def on_train_batch_end(
        self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        optimizer, schedule = trainer.optimizers[0], trainer.lr_scheduler_configs[0].scheduler
        start = _now(module.device)
        optimizer.zero_grad()
        with trainer.precision_plugin.forward_context():
            loss = module.method.loss(module._features(batch), batch[1])
        loss.backward()
        optimizer.step()
        schedule.step()
        end = _now(module.device)
        if self.resumed is not None:
            self.lightning.append(start - self.resumed)
            self.bare.append(end - start)
        self.resumed = end


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def _training_step(setting: Setting, folder: Path, *, freeze: bool) -> Row:
    naics = setting.data / "data/naics"
    data = TextDataModule(naics / "val.csv.gz", taxonomy=naics / "taxonomy.txt", label_names=False)
    encoder, turns = TextEncoder(freeze=freeze), _TakeTurns()
    module = HierarchicalModule(encoder, Cascade(encoder.out_features, data.tree, hidden=512 * freeze))
    L.Trainer(
        accelerator=setting.device.type,
        devices=1,
        precision="bf16-mixed" if setting.device.type == "cuda" else "32-true",
        max_epochs=20 if freeze else 1,
        limit_val_batches=0,
        callbacks=[turns],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, data)
    if freeze:
        module.save_model(folder / "model", data)
    case = "Lightning step, " + ("frozen encoder, batch 256" if freeze else "fine-tuning, batch 64")
    bare = median(turns.bare)
    ratio = median(ours / theirs for ours, theirs in zip(turns.lightning, turns.bare, strict=True))
    return Row(case, "bare loop, same batches", Cost(bare * ratio), Cost(bare), 1.1)


def _prediction(setting: Setting, model: Path) -> Row:
    from sentence_transformers import SentenceTransformer

    texts = list(pd.read_csv(setting.data / "data/naics/test.csv.gz").text)
    ours = Classifier.load(model, device=setting.device)
    theirs = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=str(setting.device))
    calls = {"ours": lambda: ours.predict(texts), "theirs": lambda: theirs.encode(texts)}
    costs = race(calls, setting._replace(rounds=3))
    return Row(
        f"`predict`, {len(texts):,} texts",
        "sentence-transformers' `encode`",
        costs["ours"],
        costs["theirs"],
        1,
    )


def _growth(folder: Path) -> Iterator[Row]:
    """Whole commands on numeric rows, where reading, batching and writing are not hidden by an encoder."""
    labels, rng = [f"{a} > {b}" for a in range(10) for b in range(10)], np.random.default_rng(0)
    means, costs = rng.normal(size=(len(labels), 16)), {}
    for size in (100_000, 1_000_000):
        values = np.resize(means, (size, 16)) + rng.normal(size=(size, 16))
        file, run = folder / f"{size}.csv", folder / str(size)
        pd.DataFrame(values.round(3)).add_prefix("f").assign(label=list(islice(cycle(labels), size))).to_csv(
            file, index=False
        )
        costs["train", size] = _command(
            "train", "data=features", f"data.train={file}", "trainer.max_epochs=2", f"output_dir={run}"
        )
        costs["predict", size] = _command("predict", run / "model", file, "-o", run / "coded.csv")
    for name in ("train", "predict"):
        yield Row(
            f"`hierloss {name}`, a million rows",
            "100,000 rows",
            costs[name, 1_000_000],
            costs[name, 100_000],
            10,
        )


def _command(*arguments: str | Path) -> Cost:
    """The time of a whole process, start-up included, and the most memory that it was seen to hold."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "hierloss", *arguments], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            if (statm := Path(f"/proc/{process.pid}/statm")).exists():
                peak = max(peak, int(statm.read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"hierloss {arguments[0]} failed")
    return Cost(time.perf_counter() - start, peak or None)
