"""The training recipe: from settings to an encoder, a module and a trainer."""

import inspect
import logging
import math
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.seed import isolate_rng

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.parts import ENCODERS, encoder_key, method_key
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.rows import Kind
from hierloss._settings import MethodSettings, Settings
from hierloss.encoders import Encoder, TextEncoder
from hierloss.encoders._own import as_encoder
from hierloss.methods import _METHODS, Method
from hierloss.training._callbacks import BestEpoch, Checkpoints, SeedEachEpoch
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._module import HierarchicalModule
from hierloss.training._warm_start import WarmStart

_RATES = ("lr", "weight_decay")


class RecipeModule(HierarchicalModule):
    """A module with the recipe's method, rates and callbacks, which keeps its best epoch.

    Attributes:
        epochs: The recipe's number of epochs on one device, for the Trainer's `max_epochs`.
    """

    def __init__(
        self, settings: Settings, data: CorpusDataModule, encoder: Encoder, earlier: Classifier | None = None
    ) -> None:
        torch.manual_seed(settings.seed)
        method = _method_like(earlier, settings.method, data.tree) if earlier else None
        super().__init__(
            encoder,
            method or build_method(settings.method, data.tree, encoder),
            **{key: getattr(settings.method, key) for key in _RATES},
            **{f"encoder_{key}": getattr(settings.encoder, key, 0.0) for key in _RATES},
        )
        self.best, self.epochs = BestEpoch(), default_epochs(data, encoder)
        self.warm_start = WarmStart(earlier.method, self.method) if earlier else None
        self._seed, self._record = settings.seed, settings.record

    def on_train_start(self) -> None:
        for logger in self.loggers if self._record else ():
            logger.log_hyperparams(self._record)

    def configure_callbacks(self) -> list[L.Callback]:
        return [self.best, SeedEachEpoch(self._seed), *filter(None, [self.warm_start])]


def input_kind(settings: Settings) -> Kind:
    """What the encoder takes; an error if the data has no such thing."""
    data, encoder = settings.data.kind, settings.encoder.kind
    if encoder == "own":
        return "text" if data != "features" and getattr(settings.module, "reads_text", False) else "own"
    if (data == "features") == (encoder == "text"):
        fitting = "linear or encoder=mlp" if data == "features" else "text"
        raise ValueError(f"encoder={encoder} cannot read data={data}; use encoder={fitting}")
    return "text" if encoder == "text" else "numbers"


def build_encoder(settings: Settings, data: CorpusDataModule, earlier: Classifier | None = None) -> Encoder:
    """A new encoder with the statistics of the training rows, or the `earlier` model's as it is."""
    torch.manual_seed(settings.seed)
    if earlier:
        encoder = earlier.encoder
        if (kind := encoder_key(encoder)) != settings.encoder.kind:
            raise ValueError(f"start_from holds a model with encoder={kind}; set the same")
        if earlier.columns.kind == "numbers" and earlier.columns.inputs != data.corpus.columns.inputs:
            raise ValueError(f"start_from was trained on other feature columns: {earlier.columns.inputs}")
        if kind == "text":
            encoder.requires_grad_(True)
    elif settings.module is not None:
        encoder = as_encoder(deepcopy(settings.module))
    else:
        encoder = ENCODERS[settings.encoder.kind](**_options(settings.encoder))
    if getattr(settings.encoder, "freeze", False):
        encoder.requires_grad_(False)
    if not earlier:
        data.fit_statistics(encoder)
    return encoder


def build_method(settings: MethodSettings, tree: Hierarchy, encoder: Encoder | None = None) -> Method:
    """Without an encoder this only checks that the method takes its options and the tree."""
    options = _options(settings)
    if options.get("hidden", 0) is None:
        options["hidden"] = 512 if isinstance(encoder, TextEncoder) and encoder.frozen else 0
    return _METHODS[settings.name](encoder.out_features if encoder else 1, tree, **options)


def default_epochs(data: CorpusDataModule, encoder: Any, batches_per_step: int = 1) -> int:
    """For text, a few epochs, or more where so few rows would give too few steps."""
    if not isinstance(encoder, TextEncoder):
        return 40
    least, steps, most = (10, 200, 30) if encoder.frozen else (3, 160, 10)
    rows_per_step = data.rows_per_batch(encoder) * batches_per_step
    return min(max(least, math.ceil(steps * rows_per_step / len(data.corpus.splits["train"].target))), most)


def build_trainer(
    settings: Settings, data: CorpusDataModule, encoder: Encoder, *, checkpoint: Path | None, verbose: bool
) -> L.Trainer:
    """A trainer that saves `checkpoint` after each epoch. The user's own arguments beat any default."""
    options = vars(settings.trainer) | settings.trainer_arguments
    if unknown := set(options) - set(inspect.signature(L.Trainer).parameters):
        raise ValueError(f"Lightning's Trainer has no argument {min(unknown)!r}")
    options |= _hardware(settings)
    if options["max_epochs"] is None:
        devices = options["devices"]
        if not isinstance(devices, int) or devices < 1:
            devices = len(devices) if isinstance(devices, list) else max(torch.cuda.device_count(), 1)
        batches = devices * options["num_nodes"] * options.get("accumulate_grad_batches", 1)
        options["max_epochs"] = default_epochs(data, encoder, batches)

    callbacks, plugins = (_as_list(options.pop(name, None)) for name in ("callbacks", "plugins"))
    bar = verbose and sys.stdout.isatty() and options.get("enable_progress_bar", True)
    if bar and not _any_is(ProgressBar, callbacks):
        callbacks.append(TQDMProgressBar())
    if checkpoint and options.get("enable_checkpointing", True):
        callbacks.insert(0, _LastEpoch(checkpoint))
    if not _any_is(CheckpointIO, plugins):
        plugins.append(Checkpoints())
    if settings.trainer.one_process and not _any_is(ClusterEnvironment, plugins):
        plugins.append(
            LightningEnvironment()
        )  # which, unlike SLURM's, does not mind how many tasks there are
    defaults: dict[str, Any] = {
        "default_root_dir": settings.output_dir and Path(settings.output_dir).expanduser(),
        "logger": False,
        "enable_checkpointing": _any_is(ModelCheckpoint, callbacks),
        "enable_progress_bar": _any_is(ProgressBar, callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "deterministic": "warn" if options["accelerator"] in ("cuda", "gpu") else None,
    }
    return L.Trainer(callbacks=callbacks, plugins=plugins, **defaults | options)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide Lightning's advice, turn its refusals into `ValueError`, and keep the caller's random state."""
    levels = {
        logging.getLogger(name): logging.getLogger(name).level
        for name in ("lightning.pytorch", "lightning.fabric")
    }
    try:
        for logger in levels:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings(), isolate_rng():
            warnings.filterwarnings("ignore", module="lightning")
            yield
    except MisconfigurationException as error:
        raise ValueError(f"trainer: {error}") from error
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


class _LastEpoch(ModelCheckpoint):
    """A class of its own, so that Lightning tells its state from that of the user's `ModelCheckpoint`."""

    def __init__(self, file: Path) -> None:
        super().__init__(file.parent, file.stem, save_on_train_epoch_end=True, enable_version_counter=False)


def _hardware(settings: Settings) -> dict[str, Any]:
    """What "auto" stands for."""
    accelerator, precision, strategy = (
        getattr(settings.trainer, k) for k in ("accelerator", "precision", "strategy")
    )
    if accelerator == "auto":
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    if precision == "auto" and accelerator in ("cuda", "gpu") and torch.cuda.is_available():
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if strategy == "ddp" or (strategy == "auto" and not settings.trainer.one_process):
        strategy = DDPStrategy(broadcast_buffers=False)  # the tree's tables never change
    return {
        "accelerator": accelerator,
        "precision": "32-true" if precision == "auto" else precision,
        "strategy": strategy,
    }


def _method_like(earlier: Classifier, settings: MethodSettings, tree: Hierarchy) -> Method:
    """With the earlier model's options, which its weights depend on."""
    if (name := method_key(earlier.method)) != settings.name:
        raise ValueError(f"start_from holds a model with method={name}; set the same")
    return type(earlier.method)(earlier.method.in_features, tree, **earlier.method.options)


def _options(settings: Any) -> dict[str, Any]:
    """The settings of an encoder or a method that are arguments of its class."""
    own = ("name",) if isinstance(settings, MethodSettings) else ("kind",)
    return {key: value for key, value in asdict(settings).items() if key not in (*own, *_RATES)}


def _as_list(things: Any) -> list[Any]:
    return list(things) if isinstance(things, list | tuple) else [things] * (things is not None)


def _any_is(cls: type, things: list[Any]) -> bool:
    return any(isinstance(thing, cls) for thing in things)
