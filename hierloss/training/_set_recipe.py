"""The training recipe for sets of labels."""

import math
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from hierloss._classifier.sets import SetCalibration
from hierloss._data.sets import SetCorpus
from hierloss._data.splits import joined
from hierloss._settings import (
    ENCODER_DEFAULTS,
    METHOD_DEFAULTS,
    LinearEncoderSettings,
    Settings,
    TextEncoderSettings,
)
from hierloss.encoders import Encoder
from hierloss.encoders._ranks import RankEncoder
from hierloss.training._callbacks import seed_all
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._folds import obstacle_to_training_on_all
from hierloss.training._recipe import build_encoder
from hierloss.training._set_module import SetModule
from hierloss.training._trainer import build_trainer, fit_for

T = TypeVar("T")
_SMALL = 10_000  # rows, up to which an MLP trains for a fixed number of epochs and text gets its full decay
_SHORTER = 0.4  # the share of the epochs for which a copy trains that only calibrates


def check_set_settings(settings: Settings) -> None:
    """Refuse what has no meaning for sets, or is not there for them."""
    data, method, default = settings.data, asdict(settings.method), asdict(METHOD_DEFAULTS["cascade"])
    if (name := method["name"]) != "cascade":
        raise ValueError(f"method={name} gives one label a row; for sets of labels, leave method out")
    given = [f"method.{key}" for key in ("margin", "cross_entropy") if method[key] != default[key]]
    of_trees = ("concordance", "folds", "nest_codes", "non_answers", "partial_labels")
    given += [f"data.{key}" for key in of_trees if getattr(data, key, None)]
    if given := given + ["start_from"] * bool(settings.start_from):
        raise ValueError(f"{given[0]} does not work with sets of labels; leave it out")
    if getattr(data, "train", None) is None:
        raise ValueError("sets of labels need coded rows; name a file, as in data.train=train.csv")


def with_set_defaults(corpus: SetCorpus, settings: Settings) -> Settings:
    """Settings that are at their defaults become those that suit sets: few rows with many nodes."""
    if settings.encoder.kind in ("linear", "spelling"):  # the logistic loss has far to go from a node's prior
        return replace(settings, method=_where_default(settings.method, METHOD_DEFAULTS["cascade"], lr=1e-2))
    if isinstance(settings.encoder, TextEncoderSettings) and settings.encoder.freeze:
        decay = 0.5 * min(1, _SMALL / corpus.rows["train"])
        return replace(  # or the hidden layer learns the rows by heart
            settings,
            encoder=_where_default(settings.encoder, ENCODER_DEFAULTS["text"], dropout=0.4),
            method=_where_default(settings.method, METHOD_DEFAULTS["cascade"], weight_decay=decay),
        )
    if settings.encoder.kind != "mlp" or sparse.issparse(corpus.splits["train"].inputs):
        return settings
    rows, width = corpus.splits["train"].inputs.shape
    # Weights fade over about 16 epochs, and faster in a table that is wide for its length.
    rates = {"lr": 1e-2, "weight_decay": min(1, 1600 / rows) * (1 + 3 * min(width / rows, 1.5))}
    epochs = settings.trainer.max_epochs or (100 if rows <= _SMALL else None)
    return replace(
        settings,
        encoder=_where_default(settings.encoder, ENCODER_DEFAULTS["mlp"], **rates, dropout=0.7),
        method=_where_default(settings.method, METHOD_DEFAULTS["cascade"], **rates),
        trainer=replace(settings.trainer, max_epochs=epochs),
    )


def _where_default(settings: T, defaults: Any, **values: Any) -> T:
    changes = {
        key: value for key, value in values.items() if getattr(settings, key) == getattr(defaults, key)
    }
    return replace(settings, **changes)  # type: ignore[type-var]


def trains_on_all(settings: Settings, corpus: SetCorpus) -> bool:
    """Whether an MLP of a fixed length trains on the rows that were split off to validate, too."""
    is_fixed = settings.encoder.kind == "mlp" and settings.trainer.max_epochs is not None
    is_free = settings.data.folds != 0 and not obstacle_to_training_on_all(settings)
    return is_fixed and is_free and corpus.rows["test"] > 0 and not corpus.was_given("held_out")


def with_all_rows(corpus: SetCorpus) -> SetCorpus:
    """The corpus with its validation rows among those to train on."""
    train = joined([corpus.splits[name] for name in ("train", "tuning", "held_out")])
    splits = corpus.splits | {"train": train, "tuning": train.take(np.arange(0))}
    return replace(corpus, splits=splits, trained_on=train.keys.unique())


def calibrate_on_a_copy(settings: Settings, corpus: SetCorpus) -> tuple[SetCalibration, float]:
    """The calibration and the validation distance of a shorter run."""
    epochs = math.ceil(_SHORTER * (settings.trainer.max_epochs or 0))
    settings = replace(settings, trainer_arguments={})
    data = CorpusDataModule(corpus, settings.data.batch_size, settings)
    module = SetModule(settings, data, build_set_encoder(settings, data))
    fit_for(epochs, build_trainer(settings, data, checkpoint=None, verbose=False), module, data)
    return module.calibration(data), module.best.distance


def build_set_encoder(settings: Settings, data: CorpusDataModule) -> Encoder:
    """As for a tree, but dense features go by their ranks."""
    if not isinstance(settings.encoder, LinearEncoderSettings) or sparse.issparse(
        data.corpus.splits["train"].inputs
    ):
        return build_encoder(settings, data)
    seed_all(settings.seed)
    layers = {
        key: value for key, value in vars(settings.encoder).items() if key in ("width", "depth", "dropout")
    }
    data.fit_statistics(encoder := RankEncoder(**layers))
    return encoder
