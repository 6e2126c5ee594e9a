"""What a run adds to Lightning's loop."""

import io
import math
import sys
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from hierloss.io._atomic import atomic_file


class BestEpoch(L.Callback):
    """Keeps each epoch's figures and the best epoch's weights, which it restores at the end.

    Both are part of the checkpoint, so one file is enough to resume from.
    """

    def __init__(self, *, verbose: bool) -> None:
        self.verbose = verbose
        self.history: list[dict[str, float]] = []
        self.epoch = 0
        self.weights: dict[str, Tensor] = {}

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        module.on_train_epoch_end()  # Lightning would call it, and so log the loss, only after this
        loss = float(trainer.callback_metrics["train/loss"])
        distance = float(trainer.callback_metrics.get("val/tree_distance", math.nan))
        epoch = trainer.current_epoch + 1
        if not math.isfinite(loss):
            raise ValueError(f"the loss became {loss} in epoch {epoch}; lower method.lr or encoder.lr")
        if not any(earlier["val/tree_distance"] < distance for earlier in self.history):
            changing = module.method if module.encoder.frozen else module  # type: ignore[union-attr]
            prefix = "" if changing is module else "method."
            self.epoch = epoch
            self.weights = {k: v.to("cpu", copy=True) for k, v in changing.state_dict(prefix=prefix).items()}  # type: ignore[union-attr]
        self.history.append({"epoch": epoch, "train/loss": loss, "val/tree_distance": distance})
        if self.verbose:
            figures = f"loss {loss:.3f}, validation tree distance {distance:.3f}"
            module.print(f"Epoch {epoch}/{trainer.max_epochs}: {figures}")
            sys.stdout.flush()

    def on_fit_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        module.load_state_dict(self.weights, strict=False)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "epoch": self.epoch, "weights": self.weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.epoch, self.weights = (state_dict[key] for key in ("history", "epoch", "weights"))


class SeedEachEpoch(L.Callback):
    """Gives an epoch the same dropout whether or not the run was resumed before it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        torch.manual_seed(hash((self.seed, trainer.current_epoch, trainer.global_rank)) % 2**32)


class AtomicCheckpoints(TorchCheckpointIO):
    """Replaces a checkpoint in one step, within its own folder, and lets every error through."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as draft:
            draft.write_bytes(content.getbuffer())
