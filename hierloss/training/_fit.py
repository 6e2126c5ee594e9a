"""A run's settings into data, an encoder, a method and a fitted module.

Settings are plain dictionaries with the keys of `conf/`.
"""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import lightning as L
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy

from hierloss._classifier.model import Model
from hierloss._classifier.parts import class_of
from hierloss._core.hierarchy import Hierarchy
from hierloss.encoders import _ENCODERS, TextEncoder
from hierloss.encoders._encoder import Encoder
from hierloss.methods import _METHODS, Method
from hierloss.training._callbacks import AtomicCheckpoints, BestEpoch, SeedEachEpoch
from hierloss.training._corpus import Corpus, Splitting
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._demo import demo_corpus
from hierloss.training._module import HierarchicalModule
from hierloss.training._reading import read_feature_corpus, read_text_corpus

Settings = dict[str, Any]
T = TypeVar("T")
_OPTIMIZER_KEYS = ("lr", "weight_decay")


def read_corpus(settings: Settings) -> Corpus:
    data, encoder = settings["data"], settings["encoder"]["kind"]
    if (data["kind"] == "features") == (encoder == "text"):
        fitting = "linear or encoder=mlp" if data["kind"] == "features" else "text"
        raise ValueError(f"encoder={encoder} cannot read data={data['kind']}; use encoder={fitting}")
    trained_on = (
        Model.read_trained_on(Path(settings["start_from"]).expanduser()) if settings["start_from"] else None
    )
    splitting = Splitting(data["val_fraction"], data["test_fraction"], data["split_seed"], trained_on)
    if data["kind"] == "demo":
        corpus = demo_corpus(splitting)
    else:
        files = {split: data[split] for split in ("train", "val", "test")}
        options = {key: value for key, value in data["taxonomy_options"].items() if value is not None}
        common = {"label": data["label"], "taxonomy": data["taxonomy"], "taxonomy_options": options}
        if data["kind"] == "features":
            label_files = {split: data[f"{split}_labels"] for split in files}
            return read_feature_corpus(
                files, label_files, columns=data["columns"], splitting=splitting, **common
            )
        corpus = read_text_corpus(files, text=data["text"], splitting=splitting, **common)
    return corpus.with_label_names() if data["label_names"] else corpus


def build_encoder(settings: Settings, corpus: Corpus) -> Encoder:
    torch.manual_seed(settings["seed"])
    options = _without(settings["encoder"], "kind", *_OPTIMIZER_KEYS)
    cls: Any = class_of(settings["encoder"]["kind"], _ENCODERS)
    if cls is TextEncoder:
        return _call("encoder", cls, **options)
    if "freeze" in options:
        raise ValueError("encoder.freeze, which experiment=quick sets too, is for text encoders")
    return _call("encoder", cls.fit, corpus.splits["train"].inputs, **options)


def build_method(settings: Settings, in_features: int, tree: Hierarchy) -> Method:
    torch.manual_seed(settings["seed"])
    options = _without(settings["method"], "name", *_OPTIMIZER_KEYS)
    if options.get("hidden", 0) is None:
        options["hidden"] = 512 if settings["encoder"].get("freeze") else 0
    return _call("method", class_of(settings["method"]["name"], _METHODS), in_features, tree, **options)


def build_module(settings: Settings, encoder: Encoder, method: Method) -> HierarchicalModule:
    rates = {key: settings["method"][key] for key in _OPTIMIZER_KEYS}
    rates |= {
        f"encoder_{key}": settings["encoder"][key] for key in _OPTIMIZER_KEYS if key in settings["encoder"]
    }
    return HierarchicalModule(encoder, method, **rates)


def build_trainer(
    settings: Settings,
    data: CorpusDataModule,
    encoder: Encoder,
    callbacks: Sequence[L.Callback],
    *,
    checkpoint: Path | None,
) -> L.Trainer:
    """A trainer that saves `checkpoint` after each epoch; `callbacks` include a `BestEpoch`."""
    options = dict(settings["trainer"])
    if options["accelerator"] == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    on_gpu = options["accelerator"] in ("cuda", "gpu") and torch.cuda.is_available()
    if options["precision"] == "auto":
        half = "bf16" if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "16"
        options["precision"] = f"{half}-mixed" if on_gpu else "32-true"
    if options["strategy"] == "ddp" or (
        options["strategy"] == "auto" and (options["devices"], options["num_nodes"]) != (1, 1)
    ):
        options["strategy"] = DDPStrategy(broadcast_buffers=False)  # the tree's tables never change
    options["max_epochs"] = options["max_epochs"] or _default_epochs(data, encoder, options)
    callbacks = [*callbacks, SeedEachEpoch(settings["seed"])]
    if bar := sys.stdout.isatty():
        callbacks.append(TQDMProgressBar())
    if checkpoint:
        when = {"save_on_train_epoch_end": True, "enable_version_counter": False}
        callbacks.append(ModelCheckpoint(checkpoint.parent, checkpoint.stem, **when))  # type: ignore[arg-type]
    defaults = {
        "logger": False,
        "enable_checkpointing": bool(checkpoint),
        "enable_progress_bar": bar,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "deterministic": "warn" if on_gpu else None,
    }
    try:
        return _call(
            "trainer", L.Trainer, callbacks=callbacks, plugins=[AtomicCheckpoints()], **defaults | options
        )
    except MisconfigurationException as error:
        raise ValueError(f"trainer: {error}") from error


def fit_quietly(settings: Settings, data: CorpusDataModule, encoder: Encoder) -> HierarchicalModule:
    """A module at its best epoch, on the device it was trained on. Nothing is written."""
    module = build_module(settings, encoder, build_method(settings, encoder.out_features, data.tree))
    data._seed = settings["seed"]
    trainer = build_trainer(settings, data, encoder, [BestEpoch(verbose=False)], checkpoint=None)
    trainer.fit(module, data)
    return module.to(trainer.strategy.root_device)


def _default_epochs(data: CorpusDataModule, encoder: Encoder, trainer: Settings) -> int:
    """The recipe's epochs, or more where so few rows would give too few steps."""
    if not isinstance(encoder, TextEncoder):
        return 40
    least, steps, most = (10, 200, 30) if encoder.frozen else (3, 160, 10)
    devices = trainer["devices"]
    if not isinstance(devices, int) or devices < 1:
        devices = len(devices) if isinstance(devices, list) else max(torch.cuda.device_count(), 1)
    batches_per_step = devices * trainer["num_nodes"] * trainer.get("accumulate_grad_batches", 1)
    steps_per_epoch = len(data._corpus.splits["train"].target) / (
        data._rows_per_batch(encoder) * batches_per_step
    )
    return min(max(least, math.ceil(steps / steps_per_epoch)), most)


def _without(options: Settings, *keys: str) -> Settings:
    return {key: value for key, value in options.items() if key not in keys}


def _call(group: str, factory: Callable[..., T], *arguments: Any, **options: Any) -> T:
    try:
        inspect.signature(factory).bind(*arguments, **options)
    except TypeError as error:
        raise ValueError(f"{group} {error}") from error
    return factory(*arguments, **options)
