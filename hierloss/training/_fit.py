"""Training from Python: keywords into the settings that the command line has."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from os import PathLike, fspath
from typing import Any

import numpy as np
from scipy import sparse
from torch import nn

from hierloss._classifier.classifier import Classifier
from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy
from hierloss._settings import (
    ENCODER_DEFAULTS,
    ENCODER_PRESETS,
    METHOD_DEFAULTS,
    DataSettings,
    EncoderSettings,
    FeatureData,
    RunSettings,
    Settings,
    SpellingSettings,
    TextData,
    TrainerSettings,
    changed,
    choose,
    taxonomy_settings,
)
from hierloss.encoders import TextEncoder
from hierloss.training import _run
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._recipe import RecipeModule, build_encoder, for_taxonomy_alone, input_kind

Options = Mapping[str, Any] | None
_KEYWORDS = ("max_epochs", "encoder_options", "method_options", "trainer_options", *vars(RunSettings()))


def fit(
    train: Any = None,
    val: Any = None,
    test: Any = None,
    text: str | Sequence[str] = TextData.text,
    label: str | Sequence[str] = TextData.label,
    taxonomy: str | PathLike[str] | Hierarchy | LabelGraph | None = None,
    encoder: str | nn.Module | None = None,
    method: str = "cascade",
    seed: int = RunSettings.seed,
    *,
    max_epochs: int | None = None,
    encoder_options: Options = None,
    method_options: Options = None,
    trainer_options: Options = None,
    verbose: bool = True,
    **options: Any,
) -> Classifier:
    """Train, calibrate and test a model, as `hierloss train` does. Without `output_dir` no run is written.

    Args:
        train: A file, a DataFrame, a pair `(inputs, labels)`, or a list of these; or None, to learn from
            the taxonomy alone.
        val: The same; by default a tenth of the training rows, or with a frozen encoder all of them,
            in folds.
        test: The same; by default another tenth.
        text: The text column, or several to be joined.
        label: The label column, or one for each level.
        taxonomy: A taxonomy file, a tree or a graph; by default the tree of the labels of all splits.
        encoder: `"text"`, `"multilingual"`, `"large"`, `"spelling"`, `"linear"` or `"mlp"`; a `TextEncoder`;
            or a module of your own, as `hierloss.encoders.Encoder` describes it. A module is copied, and the
            copy is trained. The default is `"text"`, or `"linear"` for `columns` or an array of numbers.
        method: The key of a method.
        seed: Picks the starting weights, the order of the batches and the dropout.
        max_epochs: By default it trains until the validation rows stop improving.
        encoder_options: The command's `encoder.*` settings, such as `{"freeze": True}` or `{"lr": 1e-4}`.
        method_options: Its `method.*` settings.
        trainer_options: Any arguments of Lightning's `Trainer`, such as `callbacks` or `logger`.
        verbose: Whether to print what the command prints, its notes on the rows included.
        **options: The command's other `data.*` settings, such as `categories`, `label_sep`, `columns`
            or `val_fraction`; and `output_dir`, `overwrite`, `resume`, `start_from`, `cache_dir` and
            `cache_gb`.
    """
    rows = {"train": train, "val": val, "test": test, "text": text, "label": label, "taxonomy": taxonomy}
    groups = {
        "encoder_options": encoder_options,
        "method_options": method_options,
        "trainer_options": trainer_options,
    }
    settings = settings_of(
        **rows, encoder=encoder, method=method, seed=seed, max_epochs=max_epochs, **groups, **options
    )
    return _run.train(settings, verbose=verbose)


def settings_of(**options: Any) -> Settings:
    """From keywords of `fit`, among which must be `train`, `text` and `taxonomy`."""
    text, encoder, taxonomy = options.pop("text"), options.pop("encoder", None), options["taxonomy"]
    for name, value in (("taxonomy", taxonomy), ("start_from", options.get("start_from"))):
        if not isinstance(value, str | PathLike | Hierarchy | LabelGraph | None):
            how = "a file, or Hierarchy.from_paths(…)" if name == "taxonomy" else "a saved model's folder"
            raise TypeError(f"{name} must be {how}, not a {type(value).__name__}")
    run = changed("hierloss.fit", RunSettings(), _plain(_take(RunSettings, options)))
    trainer_arguments = {
        "max_epochs": options.pop("max_epochs", None),
        **(options.pop("trainer_options", None) or {}),
    }
    trainer = TrainerSettings(**_take(TrainerSettings, trainer_arguments))
    if encoder is None:
        encoder = "linear" if "columns" in options or _is_numbers(options["train"]) else "text"
    method, method_options = options.pop("method", "cascade"), options.pop("method_options", None)
    parts = _parts(encoder, options.pop("encoder_options", None), method, method_options)

    options["taxonomy_options"] = taxonomy_settings(options.get("taxonomy_options"))
    if isinstance(parts["encoder"], SpellingSettings) or getattr(encoder, "reads_text", False):
        data: DataSettings = changed("fit for texts", TextData(text=text), options, _KEYWORDS)
    else:
        columns = None if text == TextData.text else text
        data = changed("fit for features", FeatureData(columns=columns), options, _KEYWORDS)

    settings = Settings(**vars(run), data=data, **parts, trainer=trainer, trainer_arguments=trainer_arguments)
    groups = {"encoder": settings.encoder, "data": data, "method": settings.method}
    settings.record = _plain(vars(run) | groups | {"trainer": vars(trainer) | trainer_arguments})
    return settings


def build_module(
    data: CorpusDataModule,
    encoder: str | nn.Module | None = None,
    method: str = "cascade",
    *,
    encoder_options: Options = None,
    method_options: Options = None,
) -> RecipeModule:
    """The `HierarchicalModule` that `hierloss.fit` would train with `folds=0`, for a Trainer of your own.

    It has the recipe's method and rates, keeps its best epoch, and gives the recipe's limit on epochs as
    `.epochs`. `data` is a `TextDataModule`, whose seed it takes; the other arguments are as for `fit`.
    """
    parts = _parts("text" if encoder is None else encoder, encoder_options, method, method_options)
    settings = Settings(seed=data.seed, data=TextData(), **parts)
    if input_kind(settings) != "text":
        raise ValueError("a TextDataModule needs an encoder that reads text; give yours reads_text = True")
    settings = for_taxonomy_alone(data.corpus, settings)
    return RecipeModule(settings, data, build_encoder(settings, data))


def _parts(
    encoder: str | nn.Module, encoder_options: Options, method: str, method_options: Options
) -> dict[str, Any]:
    """The fields `encoder`, `given_encoder` and `method` of the settings."""
    module = encoder if isinstance(encoder, nn.Module) else None
    named = {key: value for key, value in (ENCODER_DEFAULTS | ENCODER_PRESETS).items() if key != "own"}
    if module is None and not (isinstance(encoder, str) and encoder in named):
        raise ValueError(
            f"encoder is {encoder!r:.80}; give {', '.join(map(repr, named))} or a module, "
            "such as hierloss.encoders.TextEncoder(name)"
        )
    defaults: EncoderSettings = ENCODER_DEFAULTS["own"] if module is not None else named[str(encoder)]
    if type(module) is TextEncoder:
        if built_in := set(encoder_options or ()) - {"lr", "weight_decay", "freeze", "spelling", "typos"}:
            raise ValueError(f"give {min(built_in)!r} to TextEncoder itself, not in encoder_options")
        source = {"name": module.model.name_or_path, "revision": module.revision}
        defaults = replace(ENCODER_DEFAULTS["text"], **source, **module.options)
    return {
        "encoder": changed("encoder_options", defaults, encoder_options),
        "given_encoder": module,
        "method": changed("method_options", choose("method", METHOD_DEFAULTS, method), method_options),
    }


def _take(settings: type, options: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of a class of settings from `options`, and return them."""
    return {field.name: options.pop(field.name) for field in fields(settings) if field.name in options}


def _is_numbers(train: Any) -> bool:
    """Whether `train` is, or starts with, a pair whose inputs are rows of numbers."""
    pair = train[0] if isinstance(train, list) and train else train
    if not isinstance(pair, tuple) or isinstance(inputs := pair[0], str | PathLike):
        return False
    first = inputs[:1]  # a long list of texts would make a huge array
    return sparse.issparse(first) or (np.ndim(first) > 1 and np.asarray(first).dtype.kind in "biuf")


def _plain(value: Any) -> Any:
    """A setting as config.yaml records it, with a class's name in place of any object."""
    if is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PathLike):
        return fspath(value)
    return value if type(value) in (str, int, float, bool, type(None)) else f"<{type(value).__name__}>"
