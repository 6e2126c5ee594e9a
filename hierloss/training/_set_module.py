"""The LightningModule for sets of labels."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._classifier.memory import Memory
from hierloss._classifier.sets import SetCalibration, SetClassifier, logits_of
from hierloss._core.tensors import to_device
from hierloss._data.sets import SetCorpus
from hierloss._settings import Settings
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import batch_to
from hierloss.encoders._ranks import RankEncoder
from hierloss.encoders._views import Views
from hierloss.methods._sets import SetMethod
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._recipe import RecipeModule

_RANDOM_NORM = 5.0  # of the head's weights on features that start at zero


class SetModule(RecipeModule):
    """Trains a `SetMethod`. Its validations log `val/set_distance` and, as for a tree, `val/brier`."""

    method: Any
    _patience = 160  # the linear part levels off before a hidden layer starts to gain

    def __init__(self, settings: Settings, data: CorpusDataModule, encoder: Encoder) -> None:
        super().__init__(settings, data, encoder)
        self._corpus = cast(SetCorpus, data.corpus)
        self._is_mlp = settings.encoder.kind == "mlp"
        if self._is_mlp and isinstance(encoder, RankEncoder) and settings.trainer.max_epochs:
            self.best.figure = None  # the decay keeps it from overfitting, so few rows would only add noise

    def _new_method(self, settings: Settings, corpus: Any, in_features: int, hidden: int) -> SetMethod:
        return SetMethod(in_features, corpus.tree, hidden=hidden)

    def _figures(self) -> tuple[str, str]:
        return "val/brier", "val/set_distance"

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
        step = 1 + len(target) * len(self.method.tree) // 2**26
        sets = self._corpus.filled(target[::step]).to(self.device)
        self.method.head.initialize(sets)
        if features.shape[1] and not self._is_mlp:  # whose features mean nothing yet
            self.method.point_at_means(features[::step].to(self.device), sets)
        if others:
            self.method.randomize(features.shape[1], _RANDOM_NORM)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """The target numbers the rows' sets, which are looked up on the CPU."""
        return batch_to(batch[0], device), batch[1]

    def _loss(self, features: Tensor, target: Tensor) -> Tensor:
        """A batch that only keeps a process in step has targets of -100."""
        sets = to_device(self._corpus.filled(target.clamp_min(0)), features.device)
        return self.method.loss(features, sets) * bool(target[0] >= 0)

    def _score(self, split: str, features: Tensor, target: Tensor, *, tune: bool) -> None:
        truth, features = self._corpus.filled(target).to(self.device), features.to(self.device)
        if isinstance(views := self.encoder, Views):
            if tune and len(views.masks) > 1:
                views.trust.copy_(
                    _best_trust(*map(self.method.label_logits, views.one_at_a_time(features)), truth=truth)
                )
            features = views.weighted_by_trust(features)
        logits, weights = self.method.label_logits(features), self.method.tree.lengths[1:].to(self.device)
        errors = {"brier": (logits.sigmoid() - truth).square(), "set_distance": (logits > 0) != truth}
        for name, each in errors.items():
            figure = (each * weights).sum(1).mean()
            self.log(f"{split}/{name}", figure, prog_bar=name == "set_distance", sync_dist=True)


def _best_trust(*logits: Tensor, truth: Tensor) -> Tensor:
    """The shares of two views' log-odds that have the least logistic loss, in tenths."""
    meaning, spelling = (x.float() for x in logits)
    losses = {
        x / 10: float(F.binary_cross_entropy_with_logits(spelling.lerp(meaning, x / 10), truth))
        for x in range(1, 10)
    }
    share = min(losses, key=losses.__getitem__)
    return torch.tensor([share, 1 - share])
