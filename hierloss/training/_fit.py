"""Training from Python: keywords into the settings that the command line has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import partial
from os import PathLike, fspath
from types import FunctionType
from typing import Any

import numpy as np
from scipy import sparse
from torch import nn

from hierloss._classifier.classifier import Classifier
from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.rows import as_frame
from hierloss._settings import (
    ENCODER_PRESETS,
    METHOD_DEFAULTS,
    OPTIMIZERS,
    SCHEDULERS,
    DataSettings,
    FeatureData,
    MethodSettings,
    RunSettings,
    Settings,
    TextData,
    TrainerSettings,
    changed,
    choose,
    encoder_defaults,
    taxonomy_settings,
)
from hierloss.encoders import TextEncoder
from hierloss.training import _run
from hierloss.training._datamodule import TextDataModule
from hierloss.training._module import HierarchicalModule
from hierloss.training._plan import RUN_OPTIONS, make_plan, reads_text
from hierloss.training._stages import build_body, with_views

Options = Mapping[str, Any] | None
Choice = str | Callable[..., Any]  # a key, or what builds the thing
_PARTS = ("encoder", "method", "optimizer", "scheduler")
_KEYWORDS = ("max_epochs", "trainer_options", *(f"{part}_options" for part in _PARTS), *vars(RunSettings()))


def fit(
    train: Any = None,
    val: Any = None,
    test: Any = None,
    text: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    taxonomy: str | PathLike[str] | Hierarchy | LabelGraph | None = None,
    encoder: str | nn.Module | None = None,
    method: Choice = "cascade",
    seed: int = RunSettings.seed,
    *,
    max_epochs: int | None = None,
    encoder_options: Options = None,
    method_options: Options = None,
    optimizer: Choice = "adamw",
    optimizer_options: Options = None,
    scheduler: Choice = "auto",
    scheduler_options: Options = None,
    trainer_options: Options = None,
    verbose: bool = True,
    **options: Any,
) -> Classifier:
    """Train, calibrate and test a model, as `hierloss train` does. Without `output_dir` no run is written.

    Args:
        train: A file, a folder of Parquet files, a table of pandas, polars, Arrow or `datasets`, a pair
            `(inputs, labels)`, or a list of these; or None, to learn from the taxonomy alone.
        val: The same; by default a tenth of the training rows, or with a frozen encoder all of them,
            in folds.
        test: The same; by default another tenth.
        text: The text column, or several to be joined; by default `text`, or those of `start_from`.
        label: The label column, or one for each level; by default `label`, or those of `start_from`.
        taxonomy: A taxonomy file, a tree or a graph; by default the tree of the labels of all splits.
        encoder: `"text"`, `"multilingual"`, `"large"`, `"spelling"`, `"linear"` or `"mlp"`; a `TextEncoder`;
            or a module of your own, as `hierloss.encoders.Encoder` describes it. A module is copied, and the
            copy is trained. The default is `"text"`, or `"linear"` for `columns` or an array of numbers.
        method: The key of a method, or your own subclass of `hierloss.methods.Method`.
        seed: Picks the starting weights, the order of the batches and the dropout.
        max_epochs: By default it trains until the validation rows stop improving.
        encoder_options: The command's `encoder.*` settings, such as `{"freeze": True}` or `{"lr": 1e-4}`.
        method_options: Its `method.*` settings, such as `{"weight": "balanced"}`; or your class's arguments.
        optimizer: `"adamw"`, `"adam"`, `"sgd"`, or the class of any other. The rates are the method's and
            the encoder's `lr`.
        optimizer_options: Its other arguments.
        scheduler: `"auto"`, `"linear"`, `"cosine"`, `"constant"`, or what makes one from an optimiser.
        scheduler_options: Its arguments, and `interval`: `"step"` or `"epoch"`.
        trainer_options: Any arguments of Lightning's `Trainer`, such as `callbacks` or `logger`.
        verbose: Whether to print what the command prints, its notes on the rows included.
        **options: The command's other `data.*` settings, such as `categories`, `label_sep`, `columns`
            or `val_fraction`; and `output_dir`, `overwrite`, `resume`, `start_from`, `cache_dir` and
            `cache_gb`.
    """
    keywords = {name: value for name, value in locals().items() if name not in ("verbose", "options")}
    return _run.train(settings_of(**keywords, **options), verbose=verbose)


def settings_of(**options: Any) -> Settings:
    """From keywords of `fit`, among which must be `train`."""
    for name in ("taxonomy", "start_from"):
        if not isinstance(value := options.get(name), str | PathLike | Hierarchy | LabelGraph | None):
            how = "a file, or Hierarchy.from_paths(…)" if name == "taxonomy" else "a saved model's folder"
            raise TypeError(f"{name} must be {how}, not a {type(value).__name__}")
    run = changed("hierloss.fit", RunSettings(), _plain(_take(RunSettings, options)))
    arguments = {
        "max_epochs": options.pop("max_epochs", None),
        **(options.pop("trainer_options", None) or {}),
    }
    trainer = TrainerSettings(**_take(TrainerSettings, arguments))
    if options.get("encoder") is None:
        options["encoder"] = "linear" if "columns" in options or _is_numbers(options["train"]) else "text"
    text, parts = options.pop("text", None), _take_parts(options)
    options["taxonomy_options"] = taxonomy_settings(options.get("taxonomy_options"))
    if _reads_text(parts):
        data: DataSettings = changed("fit for texts", TextData(text=text), options, _KEYWORDS)
    else:
        columns = None if text == "text" else text
        data = changed("fit for features", FeatureData(columns=columns), options, _KEYWORDS)
    return _recorded(Settings(**vars(run), data=data, **parts, trainer=trainer, trainer_arguments=arguments))


def build_module(
    data: TextDataModule,
    encoder: str | nn.Module | None = None,
    method: Choice = "cascade",
    *,
    max_epochs: int | None = None,
    **options: Any,
) -> HierarchicalModule:
    """The `HierarchicalModule` that `hierloss.fit` would train with `folds=0`, for a Trainer of your own.

    It is one stage, so its fine-tuning has no frozen model to start from or to beat.
    It has the recipe's method and rates, keeps its best epoch, and gives the recipe's limit on epochs as
    `.epochs`. It takes its seed from `data`. The other arguments are as for `fit`, and `options` are its
    `optimizer` and `scheduler`, and the options of those, of the encoder and of the method.
    """
    options |= {"encoder": "text" if encoder is None else encoder, "method": method}
    parts, trainer = _take_parts(options), TrainerSettings(max_epochs=max_epochs)
    if options:
        raise TypeError(f"build_module has no argument {min(options)!r}")
    if not _reads_text(parts):
        raise ValueError("a TextDataModule needs an encoder that reads text; give yours reads_text = True")
    settings = _recorded(Settings(seed=data.seed, data=data.settings, trainer=trainer, **parts))
    plan = make_plan(settings, data.corpus, frozen_first=False)
    return HierarchicalModule.planned(plan, with_views(build_body(plan, data.store), plan, data.store))


def _take_parts(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the `_PARTS` and their options from `options`, and give them as fields of `Settings`."""
    of = {part: dict(options.pop(f"{part}_options", None) or {}) for part in _PARTS}
    parts = _encoder(options.pop("encoder"), of["encoder"])
    if isinstance(method := options.pop("method", "cascade"), str):
        named = {key: value for key, value in METHOD_DEFAULTS.items() if key != "own"}
        parts["method"] = changed("method_options", choose("method", named, method), of["method"])
    else:
        own = _as_config(method) | of["method"]
        rates = {key: own.pop(key, None) for key in ("lr", "weight_decay")}
        parts |= {
            "method": MethodSettings("own", **rates),
            "own_method": own,
        }
    for part, choices, usual in (("optimizer", OPTIMIZERS, "adamw"), ("scheduler", SCHEDULERS, "auto")):
        given = options.pop(part, usual)
        config = choose(part, choices, given) if isinstance(given, str) else _as_config(given)
        parts[part] = config | of[part]
    return parts


def _as_config(target: Any) -> dict[str, Any]:
    """The keywords of a `partial` are options like any others, to be checked and recorded."""
    if isinstance(target, partial) and not target.args:
        return {"_target_": target.func, **target.keywords}
    return {"_target_": target}


def _reads_text(parts: dict[str, Any]) -> bool:
    return reads_text(parts["encoder"].kind if parts["given_encoder"] is None else parts["given_encoder"])


def _encoder(encoder: str | nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The fields `encoder` and `given_encoder` of the settings."""
    named, module = encoder_defaults() | ENCODER_PRESETS, encoder if isinstance(encoder, nn.Module) else None
    defaults = named.pop("own")
    if type(module) is TextEncoder:
        if built_in := set(options) - set(RUN_OPTIONS):
            raise ValueError(f"give {min(built_in)!r} to TextEncoder itself, not in encoder_options")
        defaults = changed(
            "encoder",
            named["text"],
            {"name": module.built_with()["name"] or module.model.name_or_path, "revision": module.revision},
        )
    elif isinstance(encoder, str) and encoder in named:
        defaults = named[encoder]
    elif module is None:
        raise ValueError(
            f"encoder is {encoder!r:.80}; give {', '.join(map(repr, named))} or a module, "
            "such as hierloss.encoders.TextEncoder(name)"
        )
    return {"encoder": changed("encoder_options", defaults, options), "given_encoder": module}


def _recorded(settings: Settings) -> Settings:
    """With their `record`, in the form that the command gives it."""
    record = {field.name: getattr(settings, field.name) for field in fields(RunSettings)}
    record |= {group: getattr(settings, group) for group in ("encoder", "data", "optimizer", "scheduler")}
    method = vars(settings.method) | settings.own_method
    record["method"] = {key: x.tolist() if hasattr(x, "tolist") else x for key, x in method.items()}
    record["trainer"] = vars(settings.trainer) | settings.trainer_arguments
    return replace(settings, record=_plain(record))


def _take(settings: type, options: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of a class of settings from `options`, and return them."""
    return {field.name: options.pop(field.name) for field in fields(settings) if field.name in options}


def _is_numbers(train: Any) -> bool:
    """Whether `train` is, or starts with, a pair whose inputs are rows of numbers."""
    pair = train[0] if isinstance(train, list) and train else train
    if not isinstance(pair, tuple) or isinstance(inputs := pair[0], str | PathLike):
        return False
    first = as_frame(inputs)[:1]  # a long list of texts would make a huge array
    return sparse.issparse(first) or (np.ndim(first) > 1 and np.asarray(first).dtype.kind in "biuf")


def _plain(value: Any) -> Any:
    """A setting as config.yaml records it, with a class's name in place of any object."""
    if is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, type | FunctionType):
        return f"{value.__module__}.{value.__qualname__}"
    is_flat = isinstance(value, tuple) and all(map(np.isscalar, value))  # and so no pair of a user's rows
    if isinstance(value, list) or is_flat:
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PathLike):
        return fspath(value)
    return value if type(value) in (str, int, float, bool, type(None)) else f"<{type(value).__name__}>"
