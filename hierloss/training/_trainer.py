"""Lightning's Trainer as a run sets it up."""

import inspect
import logging
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.seed import isolate_rng

from hierloss._data.corpus import Corpus
from hierloss._settings import Settings, as_list
from hierloss.training._callbacks import Checkpoints, starts_stretch
from hierloss.training._plan import Plan

_TRAINING_PER_WRITING = 30  # so that checkpoints take about 3% of a run's time
_BYTES_PER_SECOND = 250e6  # of a disk, until the first checkpoint has been timed
_PRECISIONS = {"32-true": "float32", "bf16-mixed": "mixed bfloat16", "16-mixed": "mixed float16"}


def build_trainer(
    plan: Plan,
    corpus: Corpus,
    *,
    folder: Path | None = None,
    checkpoint: Path | None = None,
    verbose: bool = False,
) -> L.Trainer:
    """A trainer that keeps `checkpoint` up to date. The user's own arguments beat its defaults.

    It is built before any training, so that bad arguments are refused early. Its epochs are set later.
    """
    options = dict(plan.trainer)
    if unknown := set(options) - set(inspect.signature(L.Trainer).parameters):
        raise ValueError(f"Lightning's Trainer has no argument {min(unknown)!r}")
    callbacks, plugins = (as_list(options.pop(name, None)) for name in ("callbacks", "plugins"))
    if plan.one_process:  # a run can build several trainers, and each changes its strategy
        options["strategy"] = deepcopy(options["strategy"])
    if not corpus.has_tuning_rows:
        options["limit_val_batches"] = 0

    bar = verbose and sys.stdout.isatty() and options.get("enable_progress_bar", True)
    if bar and not _any_is(ProgressBar, callbacks):
        callbacks.append(TQDMProgressBar())
    if checkpoint and options.get("enable_checkpointing", True):
        callbacks.insert(0, _LastEpoch(checkpoint))
    if not _any_is(CheckpointIO, plugins):
        plugins.append(Checkpoints(corpus.source.origin))
    if plan.one_process and not _any_is(ClusterEnvironment, plugins):
        plugins.append(LightningEnvironment())  # SLURM's would refuse a job of several tasks
    defaults: dict[str, Any] = {
        "default_root_dir": folder,
        "max_epochs": plan.epochs,
        "logger": False,
        "enable_checkpointing": _any_is(ModelCheckpoint, callbacks),
        "enable_progress_bar": _any_is(ProgressBar, callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return L.Trainer(callbacks=callbacks, plugins=plugins, **defaults | options)


def describe_device(trainer: L.Trainer) -> str:
    """Where a run computes and in what precision, and whether it misses a GPU."""
    device = trainer.strategy.root_device
    name = device.type.upper()
    if name_of := getattr(torch.get_device_module(device), "get_device_name", None):
        name = f"{name_of(device)} ({device})"
    processes = f", {trainer.world_size} processes" if trainer.world_size > 1 else ""
    line = f"Device: {name}{processes}. Precision: {_PRECISIONS.get(trainer.precision, trainer.precision)}."
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        line += (
            f"\nThis machine has NVIDIA's driver, but torch {torch.__version__} can use no GPU. "
            "Install the build of torch for the CUDA version that nvidia-smi shows, or a newer driver."
        )
    return line


def is_first_process(settings: Settings) -> bool:
    """A run on one device is its own first process, whichever of a SLURM job's tasks it is."""
    if settings.trainer.one_process:
        rank_zero_only.rank = 0  # type: ignore[attr-defined]
    return rank_zero_only.rank == 0  # type: ignore[attr-defined]


@contextmanager
def quietly() -> Iterator[None]:
    """Hide Lightning's advice, make its refusals `ValueError`s, and restore torch's global state."""
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels, benchmark = [logger.level for logger in loggers], torch.backends.cudnn.benchmark
    strict = torch.are_deterministic_algorithms_enabled()
    warn = torch.is_deterministic_algorithms_warn_only_enabled()
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings(), isolate_rng():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    except (MisconfigurationException, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not str(error).startswith("Early stopping"):
            raise
        raise ValueError(f"trainer: {error}") from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        torch.use_deterministic_algorithms(strict, warn_only=warn)
        torch.backends.cudnn.benchmark = benchmark


class _LastEpoch(ModelCheckpoint):
    """Saves the run's last epoch, and earlier ones or parts of them if the time since makes writing cheap."""

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent, file.stem, save_on_train_epoch_end=True, enable_version_counter=False)
        self._file, self._due = file, 0.0

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        super().on_train_start(trainer, module)
        # A trained weight comes with Adam's two moments and with its value in the best epoch.
        size = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in module.parameters())
        self._wait_after_writing(size / _BYTES_PER_SECOND)

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        is_last = (
            trainer.should_stop
            or trainer.current_epoch + 1 == trainer.max_epochs
            or trainer.global_step == trainer.max_steps
        )
        self._save_if_due(trainer, lambda: ModelCheckpoint.on_train_epoch_end(self, trainer, module), is_last)

    def on_train_batch_end(
        self, trainer: L.Trainer, module: L.LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if starts_stretch(trainer, index + 1):
            self._save_if_due(trainer, lambda: trainer.save_checkpoint(self._file))

    def _save_if_due(self, trainer: L.Trainer, save: Callable[[], None], is_due: bool = False) -> None:
        start = time.monotonic()
        if trainer.strategy.broadcast(is_due or start >= self._due):  # the processes' clocks differ
            save()
            self._wait_after_writing(time.monotonic() - start)

    def _wait_after_writing(self, seconds: float) -> None:
        self._due = time.monotonic() + _TRAINING_PER_WRITING * seconds


def _any_is(cls: type, things: list[Any]) -> bool:
    return any(isinstance(thing, cls) for thing in things)
