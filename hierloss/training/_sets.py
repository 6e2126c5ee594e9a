"""The recipe and the module for sets of labels."""

import math
from dataclasses import asdict, replace
from typing import Any, TypeVar, cast

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from hierloss._classifier.memory import Memory
from hierloss._classifier.sets import SetCalibration, SetClassifier, logits_of
from hierloss._data.sets import SetCorpus
from hierloss._data.splits import joined
from hierloss._settings import ENCODER_DEFAULTS, METHOD_DEFAULTS, LinearEncoderSettings, Settings
from hierloss.encoders import Encoder
from hierloss.encoders._ranks import RankEncoder
from hierloss.encoders._views import Views
from hierloss.methods._sets import SetMethod
from hierloss.training._callbacks import seed_all
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._folds import obstacle_to_training_on_all
from hierloss.training._recipe import RecipeModule, build_encoder
from hierloss.training._trainer import build_trainer, fit_for

T = TypeVar("T")
_SMALL = 10_000  # rows, up to which an MLP trains for a fixed number of epochs
_SHORTER = 0.4  # the share of the epochs for which a copy trains that only calibrates
_RANDOM_NORM = 3.0  # of the head's weights on features that start at zero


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


def for_sets(corpus: SetCorpus, settings: Settings) -> Settings:
    """An MLP's settings that are at their defaults become those that suit few rows with many nodes."""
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


def calibrate_on_a_copy(settings: Settings, corpus: SetCorpus) -> tuple[SetCalibration, float, SetCorpus]:
    """The calibration and the distance of a shorter run, and the corpus with all its rows to train on."""
    epochs = math.ceil(_SHORTER * (settings.trainer.max_epochs or 0))
    settings = replace(settings, trainer_arguments={})
    data = CorpusDataModule(corpus, settings.data.batch_size, settings)
    module = SetModule(settings, data, encoder := build_set_encoder(settings, data))
    fit_for(epochs, build_trainer(settings, data, encoder, checkpoint=None, verbose=False), module, data)
    train = joined([corpus.splits[name] for name in ("train", "tuning", "held_out")])
    splits = corpus.splits | {"train": train, "tuning": train.take(np.arange(0))}
    whole = replace(corpus, splits=splits, trained_on=train.keys.unique())
    return module.calibration(data), module.best.distance, whole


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


class SetModule(RecipeModule):
    """Trains a `SetMethod`. Its validations log `val/loss` and `val/set_distance`."""

    method: Any

    def __init__(self, settings: Settings, data: CorpusDataModule, encoder: Encoder) -> None:
        super().__init__(settings, data, encoder)
        self._corpus = cast(SetCorpus, data.corpus)
        if isinstance(encoder, RankEncoder) and len(encoder.layers) and settings.trainer.max_epochs:
            self.best.figure = None  # the decay keeps it from overfitting, so few rows would only add noise

    def _new_method(self, settings: Settings, corpus: Any, in_features: int, hidden: int) -> SetMethod:
        return SetMethod(in_features, corpus.tree, hidden=hidden)

    def _figures(self) -> tuple[str, str]:
        return "val/loss", "val/set_distance"

    def calibration(self, data: CorpusDataModule) -> SetCalibration:
        """On `data`'s validation rows."""
        corpus, encoder = self._corpus, cast(Encoder, self.encoder)
        halves = (
            (
                logits_of(self.method.eval(), data.features(encoder, half)),
                corpus.filled(corpus.splits[half].target),
            )
            for half in ("tuning", "held_out")
        )
        return SetCalibration.of(corpus.tree.edges, *halves)

    def classifier(self, data: CorpusDataModule, calibration: SetCalibration | None = None) -> SetClassifier:
        """With a `calibration` from another model, its promise is approximate."""
        parts = cast(Encoder, self.encoder), self.method, calibration or self.calibration(data)
        memory = Memory(approximate=calibration is not None)
        return SetClassifier(*parts, data.corpus.columns, data.corpus.trained_on, memory)

    def _match(self, data: CorpusDataModule) -> None:
        self._check_columns(data)

    def _initialize(self, features: Tensor, target: Tensor, others: int) -> None:
        self.method.head.initialize(
            self._corpus.filled(target[:: 1 + len(target) * len(self.method.tree) // 2**26]).to(self.device)
        )
        if others:
            self.method.randomize(features.shape[1], _RANDOM_NORM)

    def _loss(self, features: Tensor, target: Tensor) -> Tensor:
        """A batch that only keeps a process in step has targets of -100."""
        numbers = target.cpu()
        loss = self.method.loss(features, self._corpus.filled(numbers.clamp_min(0)).to(features.device))
        return loss * bool(numbers[0] >= 0)

    def _score(self, split: str, features: Tensor, target: Tensor, *, tune: bool) -> None:
        truth, features = self._corpus.filled(target).to(self.device), features.to(self.device)
        if isinstance(views := self.encoder, Views):
            if tune and len(views.masks) > 1:
                views.trust.copy_(
                    _best_trust(*map(self.method.label_logits, views.one_at_a_time(features)), truth=truth)
                )
            features = views.weighted_by_trust(features)
        logits = self.method.label_logits(features)
        distance = (((logits > 0) != truth) * self.method.tree.lengths[1:].to(self.device)).sum(1).mean()
        self.log(f"{split}/loss", self.method.criterion(logits, truth), sync_dist=True)
        self.log(f"{split}/set_distance", distance, prog_bar=True, sync_dist=True)


def _best_trust(*logits: Tensor, truth: Tensor) -> Tensor:
    """The shares of two views' log-odds that have the least logistic loss, in tenths."""
    meaning, spelling = (x.float() for x in logits)
    losses = {
        x / 10: float(F.binary_cross_entropy_with_logits(spelling.lerp(meaning, x / 10), truth))
        for x in range(1, 10)
    }
    share = min(losses, key=losses.__getitem__)
    return torch.tensor([share, 1 - share])
