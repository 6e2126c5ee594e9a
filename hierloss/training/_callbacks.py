"""What a run adds to Lightning's loop."""

import io
import math
import random
import sys
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor

from hierloss._tables.writers import atomic_file
from hierloss.encoders._views import Views, is_fine_tuned


class BestEpoch(L.Callback):
    """Keeps each epoch's figures, and the weights with the least `figure`, which it restores at the end.

    Without a `figure` it keeps the last weights.

    Both are part of the checkpoint, so one file is enough to resume from. An epoch without a validation
    has a distance of NaN, and is kept only if none has one.

    Attributes:
        distance: The validation tree distance of the weights that are kept; infinite before there is one.
    """

    def __init__(self, figure: str | None, distance: str) -> None:
        self._distance_key = distance
        self.figure, self.verbose, self.shows_limit = figure, False, True
        self.history: list[dict[str, float]] = []
        self.epoch, self.distance, self.score = 0, math.inf, math.inf
        self.weights: dict[str, Tensor] = {}
        self._has_start = False
        self._distances: list[float] = []  # of the running epoch's validations

    def start_with(self, other: "BestEpoch", module: L.LightningModule) -> None:
        """Keep `module` as it is, with the figures of `other`, as epoch 0."""
        self.weights = {
            k: v.to("cpu", copy=True) for k, v in module.state_dict().items() if isinstance(v, Tensor)
        }
        self.distance, self.score, self._has_start = other.distance, other.score, True

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        """A run that stopped early has finished, so resuming it must train no further."""
        trainer.should_stop |= any(callback.stopped_epoch for callback in trainer.early_stopping_callbacks)

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.current_epoch == 0 and not self._has_start:
            self.history, self.weights, self.distance, self.score = [], {}, math.inf, math.inf

    def on_validation_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        distance = float(trainer.callback_metrics[self._distance_key])
        score = float(trainer.callback_metrics[self.figure]) if self.figure else 0.0
        # The epochs of format 1 have a distance and no score.
        if score <= self.score if math.isfinite(self.score) else distance <= self.distance:
            body = "encoder.text." if isinstance(module.encoder, Views) else "encoder."
            frozen = not is_fine_tuned(module.encoder)
            changing = {k: v for k, v in module.state_dict().items() if not (frozen and k.startswith(body))}
            self.epoch, self.distance, self.score = trainer.current_epoch + 1, distance, score
            self.weights = {k: v.to("cpu", copy=True) for k, v in changing.items() if isinstance(v, Tensor)}
        self._distances.append(distance)

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        module.on_train_epoch_end()  # Lightning would call it, and so log the loss, only after this
        epoch, loss = trainer.current_epoch + 1, float(trainer.callback_metrics["train/loss"])
        if not math.isfinite(loss):
            raise ValueError(f"the loss became {loss} in epoch {epoch}; lower method.lr or encoder.lr")
        distance, self._distances = min(self._distances, default=math.nan), []
        self.history.append({"epoch": epoch, "train/loss": loss, "val/tree_distance": distance})
        self.epoch = self.epoch if self.weights else epoch
        if self.verbose:
            name = self._distance_key.removeprefix("val/").replace("_", " ")
            validation = "" if math.isnan(distance) else f", validation {name} {distance:.3f}"
            limit = f"/{trainer.max_epochs}" if self.shows_limit else ""
            module.print(f"Epoch {epoch}{limit}: loss {loss:.3f}{validation}")
            sys.stdout.flush()

    def on_fit_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        module.load_state_dict(self.weights, strict=False)

    def state_dict(self) -> dict[str, Any]:
        figures = {"distance": self.distance, "score": self.score}
        return {"history": self.history, "epoch": self.epoch, "weights": self.weights, **figures}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history, self.epoch, self.weights = (state_dict[key] for key in ("history", "epoch", "weights"))
        self.score = state_dict.get("score", math.inf)  # format 1 has neither figure
        least = min((epoch["val/tree_distance"] for epoch in self.history), default=math.inf)
        self.distance = state_dict.get("distance", least)


class SeedEachEpoch(L.Callback):
    """Gives an epoch the same dropout whether or not the run was resumed before it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        seed_all(hash((self.seed, trainer.current_epoch, trainer.global_rank)) % 2**32)


def seed_all(seed: int) -> None:
    """NumPy and Python too, with which an encoder of the user's may augment its inputs."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class Checkpoints(TorchCheckpointIO):
    """Replaces a checkpoint in one step, within its own folder, and names the file in every error."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        content = io.BytesIO()
        torch.save(checkpoint, content)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as draft:
            draft.write_bytes(content.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        """It runs no code of the file's."""
        with Path(path).open("rb") as file:
            try:
                return dict(torch.load(file, map_location="cpu", weights_only=True))
            except Exception as error:  # which kind depends on where the file ends
                raise ValueError(
                    f"{path} is truncated, damaged or no checkpoint of hierloss's ({type(error).__name__}); "
                    "restore it, or train afresh with overwrite=true"
                ) from error
