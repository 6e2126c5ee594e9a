"""Training and prediction from end to end, on naics with the default encoder."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import lightning as L
import pandas as pd
import torch

import hierloss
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
        if setting.device.type == "cuda":
            yield from _precisions(setting)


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


def _precisions(setting: Setting) -> Iterator[Row]:
    """The default fine-tuning, whole, in either mixed precision and in float32."""
    naics = setting.data / "data/naics"

    def run(precision: str) -> tuple[Cost, float]:
        start = _now(setting.device)
        model = hierloss.fit(
            *(naics / f"{split}.csv.gz" for split in ("train", "val", "test")),
            taxonomy=naics / "taxonomy.txt",
            trainer_options={"accelerator": setting.device.type, "precision": precision},
            verbose=False,
        )
        return Cost(_now(setting.device) - start), model.metrics["test/tree_distance"]

    plain, expected = run("32-true")
    for precision in ("bf16-mixed", "16-mixed"):
        cost, distance = run(precision)
        figures = f"tree distance {distance:.3f} / {expected:.3f}"
        yield Row(f"`fit` on naics, {precision}", "32-true", cost, plain, active=figures)
