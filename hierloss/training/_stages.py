"""Carrying out a plan: building the encoder, and training its stages.

A frozen encoder's features are cheap, so with folds every row can both validate and train. For the same
reason fine-tuning first trains the frozen model, and keeps that unless it is beaten.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from hierloss._classifier.cases import in_batches
from hierloss._classifier.decider import Unseen
from hierloss._core.shortlist import Scored
from hierloss._core.tensors import concatenated
from hierloss._data.inputs import sampled
from hierloss._data.splits import first_of_each, joined
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import device_of
from hierloss.encoders._views import Views
from hierloss.methods._method import Batches
from hierloss.training._callbacks import BestEpoch, seed_all
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._features import FeatureStore
from hierloss.training._module import HierarchicalModule
from hierloss.training._plan import Plan
from hierloss.training._trainer import build_trainer

Say = Callable[[str], None]
_SHORTER = 0.45  # the later folds train for this share of the epochs
_WATCHED = 500  # the first fold finds when to stop on this many of its rows, or on a twentieth of all


def build_body(plan: Plan, store: FeatureStore) -> Encoder | None:
    """The encoder without any views around it. If it is frozen, runs and folds can share it."""
    seed_all(plan.seed)
    if body := plan.body():
        set_frozen(body, plan)
        store.fit_statistics(body)
    return body


def set_frozen(body: Encoder, plan: Plan) -> None:
    if plan.freeze is not None and plan.freeze != body.frozen:
        body.requires_grad_(not plan.freeze)


def with_views(body: Any, plan: Plan, store: FeatureStore) -> Encoder:
    if plan.views is None:
        return body
    seed_all(plan.seed)
    views = Views(body, **plan.views)
    views.fit_statistics(sampled(store.inputs("train")), torch.zeros(0))
    views.fit_names(store.labelled())
    return views


class Folds(NamedTuple):
    """What the folds found."""

    unseen: Unseen
    epochs: int  # how long to train
    first: BestEpoch  # with the first fold's figures
    tuned: dict[str, Tensor]  # the buffers that tuning set in the first fold, such as the thresholds


def train_stages(
    plan: Plan,
    store: FeatureStore,
    encoder: Encoder,
    trainer: L.Trainer,
    *,
    callbacks: Sequence[L.Callback] = (),
    resume_from: Path | None = None,
    say: Say | None = None,
) -> tuple[HierarchicalModule, Folds | None]:
    """Train any folds or the frozen model, and then the model itself with `trainer`."""
    folds = train_folds(plan, store, encoder.get_body(), say) if plan.first_fold else None
    plan = replace(plan, epochs=folds.epochs) if folds else plan
    if plan.frozen and not resume_from:  # a checkpoint holds what there is to beat
        uncached = FeatureStore(store.corpus)  # fine-tuning leaves no vectors of users' texts on disk
        module = _after_frozen(plan, uncached, encoder, callbacks, say)
    else:
        module = HierarchicalModule.planned(plan, encoder, *callbacks, refits_whitening=folds is not None)
    module.best.verbose, module.best.shows_limit = say is not None, bool(folds or not plan.stopping)
    if folds:
        module.best.borrowed = folds.first.figures
        module.load_state_dict(folds.tuned, strict=False)
    return _fit(plan, store, module, trainer, resume_from), folds


def _after_frozen(
    plan: Plan, store: FeatureStore, encoder: Encoder, callbacks: Sequence[L.Callback], say: Say | None
) -> HierarchicalModule:
    """The module to fine-tune, with the frozen model as its best so far.

    It keeps the spelling and the other columns as that model learnt them, with the head's weights on them.
    The rest of the head starts again from the class means: it fits the training rows so closely that the body
    would get little to learn from.
    """
    body = encoder.get_body()
    assert plan.frozen and body
    trained = [weight for weight in body.parameters() if weight.requires_grad]  # with adapters, only some
    body.requires_grad_(False)
    frozen = HierarchicalModule.planned(plan.frozen, encoder)
    best = _fit(plan.frozen, store, frozen).best
    module = HierarchicalModule.planned(plan, encoder, *callbacks)
    module.start(store)  # while the rows' features are at hand
    for head, learnt in zip(_heads(module), _heads(frozen), strict=True):
        head.weight.data[:, body.out_features :] = learnt.weight.data[:, body.out_features :]
    for weight in trained:
        weight.requires_grad_(True)
    module.best.keep(frozen, 0, best.distance, best.score)
    if say:
        say(f"Frozen: {best.describe(best.distance, best.score)}")
    return module


def _heads(module: HierarchicalModule) -> list[Any]:
    """The built-in linear heads of its method."""
    parts = [part for part in module.method.modules() if hasattr(part, "randomize")]
    return [getattr(part, "head", part) for part in parts]


def train_folds(plan: Plan, store: FeatureStore, body: Encoder | None, say: Say | None) -> Folds:
    """Train a model without each fold, and have it answer that fold's rows.

    The first finds how long to train, the trust in each view and the thresholds. The others only add rows for
    the promise, so they stop sooner: more rows make a model more like the last one than more epochs do.
    """
    assert plan.first_fold is not None
    methods, scales, cases, rows = list[Any](), list[float](), [], []

    def train(stage: Plan, watched: int, borrowed: Sequence[dict[str, float]] = ()) -> HierarchicalModule:
        fold = store.fold(len(methods), watched)
        encoder = with_views(body if body is None or body.frozen else build_body(stage, fold), stage, fold)
        module = HierarchicalModule.planned(stage, encoder, refits_whitening=True)  # it is fitted with labels
        module.best.borrowed = borrowed
        _fit(stage, fold, module)
        target = fold.corpus.truth(fold.corpus.splits["held_out"].target)
        module.tune((embedded := fold.embedded(encoder, "held_out"))[0], target)
        found = fold.cases(encoder, "held_out", embedded)
        once = first_of_each(fold.corpus.splits["held_out"].keys)  # or one frequent text would set the scale
        batches = in_batches(module.method, found.features[once], target[once])
        scales.append(plan.task.logit_scale(module.method, batches))
        cases.append(found._replace(features=F.pad(found.features, (0, 1), value=len(methods))))
        methods.append(module.method)
        rows.append(fold.corpus.splits["held_out"])
        if say:
            say(f"Fold {len(methods)}: {len(module.best.history)} epochs, validated on {len(target):,} rows")
        return module

    first = train(plan.first_fold, max(_WATCHED, store.corpus.rows["train"] // 20))
    epochs = round(len(first.best.history) * plan.epochs / plan.first_fold.epochs)
    for _ in range(1, plan.fold_models):
        train(plan.for_fold(epochs=math.ceil(_SHORTER * epochs)), 0, first.best.figures)
    method = _OutOfFold(methods, [scale / scales[0] for scale in scales])
    unseen = Unseen(method, concatenated(cases), joined(rows), typical=len(rows[0].keys))
    tuned = {name: values for name, values in first.named_buffers() if name in first.tuned}
    return Folds(unseen, epochs, first.best, tuned)


def _fit(
    plan: Plan,
    store: FeatureStore,
    module: HierarchicalModule,
    trainer: L.Trainer | None = None,
    resume_from: Path | None = None,
) -> HierarchicalModule:
    """Gives the module back on the Trainer's device, ready to answer."""
    trainer = trainer or build_trainer(plan, store.corpus)
    trainer.fit_loop.max_epochs = plan.epochs
    data = CorpusDataModule(store, plan.batch_size, plan.seed, plan.workers)
    trainer.fit(module, data, ckpt_path=resume_from, weights_only=True)
    return module.to(trainer.strategy.root_device).eval()


class _OutOfFold(nn.Module):
    """The folds' methods as one. A row's last feature is the number of the one that answers it.

    `scales` are factors on their logits, which bring them all to the first one's temperature.
    """

    def __init__(self, methods: list[Any], scales: list[float]) -> None:
        super().__init__()
        self.tree, self.scored_labels, self._scales = methods[0].tree, methods[0].scored_labels, scales
        self.folds: Any = nn.ModuleList(methods)
        self.register_buffer("_here", torch.zeros((), device=device_of(methods[0])))  # a method may have none

    def predict(self, features: Tensor) -> Tensor:
        return self._by_fold(features, lambda fold, rows: self.folds[fold].predict(rows))

    def label_logits(self, features: Tensor) -> Tensor:
        return self._by_fold(features, lambda fold, x: self.folds[fold].label_logits(x) * self._scales[fold])

    def scored(self, features: Tensor) -> Scored:
        if not self.folds[0].has_shortlist:
            return Scored.whole(self.label_logits(features))

        def of(fold: int, rows: Tensor) -> Tensor:
            listed = self.folds[fold].scored(rows)
            return torch.cat([listed.columns.float(), listed.with_rest * self._scales[fold]], 1)

        columns, logits, rest = self._by_fold(features, of).split(self.scored_labels, 1)
        return Scored(columns.long(), logits, rest)

    def tune(self, batches: Batches) -> None:
        """Nothing: each was tuned on its own fold."""

    def _by_fold(self, features: Tensor, call: Callable[[int, Tensor], Tensor]) -> Tensor:
        folds = features[:, -1]
        parts = [call(int(fold), features[folds == fold, :-1]) for fold in folds.unique().tolist() or [0]]
        return torch.cat(parts)[folds.argsort(stable=True).argsort()]
