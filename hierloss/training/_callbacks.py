"""What a run adds to Lightning's loop: the best epoch, when to stop, seeds, checkpoints and averaging."""

import inspect
import math
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import get_swa_avg_fn

from hierloss._tables.output import Origin, Output

_COOLING = 1.5  # a run ends after this many times the steps that it took to stall
STRETCH = 256  # steps
_WARM_UP_STEPS = 40
_WARM_UP = 0.1  # the share of a fixed length over which the rate rises


class BestEpoch(L.Callback):
    """Keeps each epoch's figures, and the weights with the least `figure`, which it restores at the end.

    Without a `figure` it keeps the last weights.

    The history and those weights are part of the checkpoint, so one file is enough to resume from. An epoch
    without a validation has a distance of NaN, and is kept only if none has one.

    Attributes:
        epoch: That of the weights that are kept; 0 for the frozen model that fine-tuning has to beat.
        distance: The validation distance of the weights that are kept; infinite before there is one.
        figures: Each epoch's validation figures.
        borrowed: A fold's `figures`, which a stage without validation rows logs as its own.
    """

    def __init__(self, figure: str | None, distance: str) -> None:
        self.distance_key = distance
        self.figure, self.verbose, self.shows_limit = figure, False, True
        self.history: list[dict[str, float]] = []
        self.figures: list[dict[str, float]] = []
        self.borrowed: Sequence[dict[str, float]] = ()
        self.epoch, self.distance, self.score = 0, math.inf, math.inf
        self.weights: dict[str, Tensor] = {}
        self._distances: list[float] = []  # of the running epoch's validations

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        """A run that stopped early has finished, so resuming it must train no further."""
        trainer.should_stop |= any(callback.stopped_epoch for callback in trainer.early_stopping_callbacks)

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self.history and not (trainer.current_epoch or trainer.global_step):  # it is fitted anew
            self.history, self.weights, self.distance, self.score = [], {}, math.inf, math.inf

    def on_validation_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking:
            return
        distance = float(trainer.callback_metrics[self.distance_key])
        score = float(trainer.callback_metrics[self.figure]) if self.figure else 0.0
        if score < self.score or (score == self.score and not self.holds_frozen):
            self.keep(module, trainer.current_epoch + 1, distance, score)
        self._distances.append(distance)

    @property
    def holds_frozen(self) -> bool:
        """Whether the weights are still those of the frozen model, which a tie does not beat."""
        return bool(self.weights) and not self.epoch

    def keep(self, module: Any, epoch: int, distance: float, score: float) -> None:
        """Take this module's weights as the ones to beat."""
        unchanging = set(map(id, module.encoder.unchanging_state()))
        state = module.state_dict(keep_vars=True)
        changing = {key: x for key, x in state.items() if isinstance(x, Tensor) and id(x) not in unchanging}
        self.weights = {}  # which frees the earlier ones first
        self.weights = {key: x.detach().to("cpu", copy=True) for key, x in changing.items()}
        self.epoch, self.distance, self.score = epoch, distance, score

    def describe(self, distance: float, score: float) -> str:
        """A validation's distance and, if another figure judges the epochs, that too."""
        said = f"validation {self.distance_key.removeprefix('val/').replace('_', ' ')} {distance:.3f}"
        return said if self.figure in (None, self.distance_key) else f"{said} ({self.figure} {score:.3f})"

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        module.on_train_epoch_end()  # Lightning would call it, and so log the loss, only after this
        epoch, loss = trainer.current_epoch + 1, float(trainer.callback_metrics["train/loss"])
        if not math.isfinite(loss):
            raise ValueError(f"the loss became {loss} in epoch {epoch}; lower method.lr or encoder.lr")
        if self.borrowed:  # which may be fewer than this stage's epochs
            module.log_dict(self.borrowed[(epoch - 1) * len(self.borrowed) // (trainer.max_epochs or epoch)])
        self.figures.append(
            {key: float(x) for key, x in trainer.callback_metrics.items() if key.startswith("val/")}
        )
        distance, self._distances = min(self._distances, default=math.nan), []
        self.history.append({"epoch": epoch, "train/loss": loss, "val/tree_distance": distance})
        self.epoch = self.epoch if self.weights else epoch
        if self.verbose:
            score = self.figures[-1].get(self.figure or "", math.nan)
            validation = "" if math.isnan(distance) else f", {self.describe(distance, score)}"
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
        self.distance, self.score = state_dict["distance"], state_dict["score"]


class SeedEachEpoch(L.Callback):
    """Gives an epoch, and each stretch of a long one, the same dropout whether or not the run was resumed."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        seed_all(hash((self.seed, trainer.current_epoch, trainer.global_rank)) % 2**32)

    def on_train_batch_start(
        self, trainer: L.Trainer, module: L.LightningModule, batch: Any, index: int
    ) -> None:
        if starts_stretch(trainer, index):
            seed_all(hash((self.seed, trainer.current_epoch, trainer.global_rank, index)) % 2**32)


def starts_stretch(trainer: L.Trainer, batch: int) -> bool:
    """Whether a run may be resumed from this batch, in the middle of an epoch."""
    return (
        0 < batch < trainer.num_training_batches and batch % (STRETCH * trainer.accumulate_grad_batches) == 0
    )


def seed_all(seed: int) -> None:
    """NumPy and Python too, with which an encoder of the user's may augment its inputs."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class Checkpoints(TorchCheckpointIO):
    """Replaces a checkpoint in one step, within its own folder, and names the file in every error."""

    def __init__(self, origin: Origin = Origin()) -> None:
        super().__init__()
        self._origin = origin

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        self._origin.make_folder(Path(path).parent)
        with Output(Path(path), self._origin).draft() as draft, draft.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's own, when it cannot close the file after a failed write
                raise error.__context__ or error from None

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


class Scheduler(NamedTuple):
    """What makes a scheduler from an optimiser, and whether that is stepped by "step" or by "epoch".

    By default those of torch's that are usually given in epochs go by epochs, and all others by steps.
    """

    build: partial[Any]
    interval: str | None = None

    def for_lightning(
        self, optimizer: torch.optim.Optimizer, steps: int, epochs: int, figure: str
    ) -> dict[str, Any]:
        """It gets the run's length under any of the usual names for that, and may watch `figure`."""
        names = inspect.signature(self.build).parameters.keys()
        by_epoch = names & {"step_size", "milestones", "gamma", "patience", "T_0"} and "max_lr" not in names
        interval = self.interval or ("epoch" if by_epoch or "T_max" in self.build.keywords else "step")
        length = steps if interval == "step" else epochs
        usual: dict[str, Any] = dict.fromkeys(
            ("num_training_steps", "total_steps", "total_iters", "T_max"), length
        )
        usual["num_warmup_steps"] = int(_WARM_UP * length)
        usual["max_lr"] = [group["lr"] for group in optimizer.param_groups]
        lacking = names - self.build.keywords.keys()
        scheduler = self.build(optimizer, **{name: x for name, x in usual.items() if name in lacking})
        watches = {"monitor": figure, "strict": False} if isinstance(scheduler, ReduceLROnPlateau) else {}
        return {"scheduler": scheduler, "interval": interval, **watches}


class UntilStalled(L.Callback):
    """Holds the rate while the validation rows improve, then lowers it to zero over half as many epochs.

    Args:
        figure: The logged figure to watch.
        gain: The share by which it must fall for an epoch to count as better.
        patience: The least number of steps to wait for that. It also waits a quarter of the epochs so far.
        cools: Whether to lower the rate once they stall, or just to stop.
    """

    def __init__(self, figure: str, gain: float, patience: int, cools: bool) -> None:
        self._figure, self._gain, self._patience, self._validated = figure, gain, patience, False
        self._cools = cools
        self._state: dict[str, float] = {}
        self._forget()

    def _forget(self) -> None:
        self._state = {"best": math.inf, "best_step": 0, "stalled": math.inf, "end": math.inf}

    def rate(self, step: int, most_steps: int) -> float:
        """The share of the peak rate. It reaches zero by the Trainer's own limit, too."""
        start = min(self._state["stalled"], most_steps / _COOLING)
        end = min(self._state["end"], most_steps)
        warm_up = min(_WARM_UP_STEPS, most_steps / 10)
        return max(0, min(1, (step + 1) / warm_up, (end - step) / (end - start)))

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        """Resuming a run that has ended must train no further."""
        if trainer.ckpt_path:
            trainer.should_stop |= bool(self._state.get("ended"))
        elif not trainer.global_step:
            self._forget()

    def on_validation_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self._validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        state, step, epoch = self._state, trainer.global_step, trainer.current_epoch + 1
        validated, self._validated, steps_per_epoch = self._validated, False, step / epoch
        if validated and state["stalled"] == math.inf:
            if (score := float(trainer.callback_metrics[self._figure])) < (1 - self._gain) * state["best"]:
                state |= {"best": score, "best_step": step}
            elif step - state["best_step"] >= max(self._patience, epoch // 4 * steps_per_epoch):
                last = max(math.ceil(_COOLING * epoch), trainer.min_epochs or 0)
                state |= {"stalled": step, "end": round(last * steps_per_epoch)}
                trainer.should_stop |= not self._cools
        if step >= state["end"] or not module.automatic_optimization:
            state["ended"] = trainer.should_stop = True

    def state_dict(self) -> dict[str, Any]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = dict(state_dict)


def allow_averaging(trainer: Any, end_validation: Callable[[], None]) -> None:
    """Have a validation tune, score and keep the averaged weights, and have no table of integers averaged.

    Such a callback swaps its weights in for a validation, and out again before the module's own last hook.
    So `end_validation` and then `BestEpoch` go ahead of all other callbacks.
    """
    others = [callback for callback in trainer.callbacks if not isinstance(callback, _EndValidation)]
    others.sort(key=lambda callback: not isinstance(callback, BestEpoch))
    trainer.callbacks = [_EndValidation(end_validation), *others]
    for callback in others:
        if isinstance(callback, WeightAveraging):
            _average_floats_alone(callback._average_model)  # noqa: SLF001  (it has no public name)


class _EndValidation(L.Callback):
    def __init__(self, end: Callable[[], None]) -> None:
        self._end = end

    def on_validation_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._end()


def _average_floats_alone(model: Any) -> None:
    """The mean of equal integers, such as BERT's position ids, can be rounded down."""
    several, one = model.multi_avg_fn, model.avg_fn or get_swa_avg_fn()

    def average(mean: Tensor, new: Tensor, count: Tensor) -> Tensor:
        if not new.is_floating_point():
            return new
        if several:
            several([mean], [new], count)
        return mean if several else one(mean, new, count)

    model.multi_avg_fn, model.avg_fn = None, average
