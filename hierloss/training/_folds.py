"""Out-of-fold validation: a frozen encoder's features are cheap, so every row can validate and train."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._calibration.temperature import fit_logit_scale
from hierloss._classifier.judge import in_batches
from hierloss._core.tensors import concatenated
from hierloss._data import splits
from hierloss._settings import DataSettings, Settings
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import device_of, is_frozen
from hierloss.encoders._views import Views, body_of
from hierloss.encoders._whitening import WhitenedEncoder
from hierloss.methods import Method
from hierloss.methods._method import Batches, tuned_state
from hierloss.training._calibrate import Unseen, cases_in
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._recipe import RecipeModule, with_views
from hierloss.training._trainer import build_trainer, fit_for

_SHORTER = 0.45  # the later folds train for this share of the epochs
_MANY_ROWS = 8000  # from here on, two of the later folds share a model, to save time
_WATCHED = 500  # the first fold finds when to stop on this many of its rows, or on a twentieth of all
# The Trainer's arguments that need no validation while it runs: those that the folds get too, and others.
_SHARED = (
    "accumulate_grad_batches",
    "benchmark",
    "deterministic",
    "gradient_clip_algorithm",
    "gradient_clip_val",
)
_HARMLESS = ("default_root_dir", "enable_checkpointing", "enable_progress_bar", "log_every_n_steps", "logger")


def count_folds(settings: Settings, *, warm: bool) -> tuple[int, str | None]:
    """How many folds a run is to have, and a note if a frozen encoder gets none. `warm` is a warm start."""
    asked, encoder, given = settings.data.folds, settings.encoder, settings.given_encoder
    frozen = encoder.kind in ("spelling", "linear") or getattr(encoder, "freeze", False)
    frozen |= encoder.kind == "own" and is_frozen(given)
    obstacle = "an encoder that is not frozen" if not frozen else obstacle_to_training_on_all(settings)
    obstacle = obstacle or ("a model to start from that has seen the rows" if warm else None)
    if obstacle and asked:
        raise ValueError(f"data.folds={asked} does not go with {obstacle}; leave it out")
    if obstacle or asked == 0:
        return 0, f"There are no folds, because of {obstacle}." if frozen and asked is None else None
    # A run that finds its own length finds a short one, which leaves time for more folds.
    is_short = settings.trainer.max_epochs is None or getattr(settings.data, "val", None) is not None
    return asked or (5 if is_short else 2), None


def obstacle_to_training_on_all(settings: Settings) -> str | None:
    """The setting, if any, that needs validation rows apart from training. `data.folds` overrules most."""
    if not settings.trainer.one_process:
        return "several devices"
    if settings.data.folds is not None:
        return None
    for name, value in settings.trainer_arguments.items():
        if value and name not in _SHARED + _HARMLESS:
            return f"the trainer's {name}"
    return "data.val_fraction" if settings.data.val_fraction != DataSettings.val_fraction else None


class OutOfFold(Method):
    """The folds' methods as one. A row's last feature is the number of the one that answers it.

    `scales` are factors on their logits, which bring them all to the first one's temperature.
    """

    def __init__(self, methods: list[Method], scales: list[float]) -> None:
        super().__init__(methods[0].in_features + 1, methods[0].tree)
        self.folds: Any = nn.ModuleList(methods)
        self._scales = scales
        self.to(device_of(methods[0]))

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        raise TypeError("the folds' methods are trained one by one")

    def predict(self, features: Tensor) -> Tensor:
        return self._by_fold(features, lambda fold, rows: self.folds[fold].predict(rows))

    def label_logits(self, features: Tensor) -> Tensor:
        return self._by_fold(
            features, lambda fold, rows: self.folds[fold].label_logits(rows) * self._scales[fold]
        )

    def tune(self, batches: Batches) -> None:
        """Nothing: each was tuned on its own fold."""

    def _by_fold(self, features: Tensor, call: Callable[[int, Tensor], Tensor]) -> Tensor:
        folds = features[:, -1]
        parts = [call(int(fold), features[folds == fold, :-1]) for fold in folds.unique()]
        return torch.cat(parts)[folds.argsort(stable=True).argsort()]


class Folds(NamedTuple):
    """What the folds found."""

    unseen: Unseen
    epochs: int  # how long to train
    history: list[dict[str, float]]  # of the first fold
    tuned: dict[str, Tensor]  # the trust in each view and the thresholds, as state of a `RecipeModule`


def train_folds(
    settings: Settings, data: CorpusDataModule, body: Encoder | None, say: Callable[[str], None]
) -> Folds:
    """Train a model without each fold. Where the user's rows vouch, the folds only tune, and one is enough.

    The first finds how long to train, the trust in each view and the thresholds. The others only vouch, so
    they stop sooner: more rows make a model more like the final one than more epochs do.
    """
    corpus = data.corpus
    arguments = {name: value for name, value in settings.trainer_arguments.items() if name in _SHARED}
    settings, methods = replace(settings, trainer_arguments=arguments), list[Method]()
    scales, cases, rows = [], [], []

    def train(numbers: list[int], epochs: int | None) -> tuple[RecipeModule, dict[str, Tensor]]:
        fold = data.fold(numbers, 0 if epochs else max(_WATCHED, corpus.rows["train"] // 20))
        module = _trained(settings, fold, body, epochs)
        tuned, encoder = _tuned(module, fold), cast(Encoder, module.encoder)
        found, method = cases_in(encoder, fold, "held_out", None), module.method
        batches = in_batches(method, found.features, found.target)
        scales.append(fit_logit_scale(corpus.tree.labels, method.label_logits, batches))
        cases.append(found._replace(features=F.pad(found.features, (0, 1), value=len(methods))))
        methods.append(method)
        rows.append(fold.corpus.splits["held_out"])
        say(
            f"Fold {len(methods)}: {len(module.best.history)} epochs, validated on {len(found.target):,} rows"
        )
        return module, tuned

    first, tuned = train([0], None)
    epochs = settings.trainer.max_epochs or len(first.best.history)
    others = [] if corpus.was_given("held_out") else list(range(1, corpus.fold_count))
    together = 2 if settings.data.folds is None and corpus.rows["train"] > _MANY_ROWS else 1
    for at in range(0, len(others), together):
        train(others[at : at + together], math.ceil(_SHORTER * epochs))
    _forget_whitening(body)
    method = OutOfFold(methods, [scale / scales[0] for scale in scales])
    unseen = Unseen(method, concatenated(cases), splits.joined(rows), len(rows[0].keys))
    return Folds(unseen, epochs, first.best.history, tuned)


def _trained(
    settings: Settings, fold: CorpusDataModule, body: Encoder | None, epochs: int | None
) -> RecipeModule:
    _forget_whitening(body)
    encoder = with_views(body, settings, fold.corpus)
    # The final model runs the whole schedule in as many epochs as this one. Cooling too would take too long
    # where four more folds are to come.
    module = RecipeModule(settings, fold, encoder, epochs=epochs, cools=fold.corpus.was_given("held_out"))
    trainer = build_trainer(settings, fold, checkpoint=None, verbose=False)
    fit_for(epochs or settings.trainer.max_epochs or module.epochs, trainer, module, fold)
    return module.to(trainer.strategy.root_device).eval()


@torch.no_grad()
def _tuned(module: RecipeModule, fold: CorpusDataModule) -> dict[str, Tensor]:
    """Tune a fold's module on its own rows, and give the state that this sets."""
    encoder: Any = module.encoder
    method, target, state = module.method, fold.corpus.splits["held_out"].target, {}
    if isinstance(encoder, Views):
        encoder.fit_trust(method, encoder.without_trust(fold.features(encoder, "held_out")), target)
        state = {"encoder.trust": encoder.trust, "encoder.alone": encoder.alone}
    method.tune(in_batches(method, fold.features(encoder, "held_out"), target))
    return state | {f"method.{name}": values for name, values in tuned_state(method).items()}


def _forget_whitening(encoder: Encoder | None) -> None:
    """It is fitted with the labels, so it must not have seen a fold's own."""
    if isinstance(body := body_of(encoder), WhitenedEncoder):
        body.whitening.fitted.fill_(False)
