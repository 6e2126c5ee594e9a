"""The model that a run starts from, which may be of an earlier edition of the taxonomy."""

from typing import Any

import lightning as L
import torch
from torch import Tensor

from hierloss._calibration.promise import Refusal
from hierloss._classifier.archive import RULED, Archive
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.tasks import RANKED
from hierloss._data.concordance import Revision
from hierloss._data.corpus import Corpus
from hierloss._data.gather import Gathered
from hierloss._data.splits import were_trained_on
from hierloss._settings import AnswerOptions, Settings
from hierloss.encoders import Encoder
from hierloss.encoders._own import encoder_kind
from hierloss.encoders._views import Views
from hierloss.methods._keys import method_key
from hierloss.methods._method import HiddenLayer
from hierloss.training._features import FeatureStore
from hierloss.training._plan import Plan, resolved
from hierloss.training._stages import set_frozen


class Start:
    """`start_from`, opened.

    A model that was trained with folds has seen all its rows, so none of them could validate one that
    starts from its weights. If those rows are here, they can teach it all again, and only its body is kept.

    Attributes:
        is_warm: Whether the run starts from all its weights.
    """

    def __init__(self, model: Classifier, source: Gathered) -> None:
        old, new = model.columns, source.columns
        needed = [x for x in ("categories", "numbers") if list(getattr(old, x)) != list(getattr(new, x))]
        _require([f"data.{key}={list(getattr(old, key))}" for key in needed])
        if old.kind == "numbers" and old.inputs != new.inputs:
            raise ValueError(f"start_from needs its own feature columns, in their order: {old.inputs}")
        keys = [rows.keys for name, rows in source.splits.items() if name in ("train", "picked")]
        is_here = bool(keys) and torch.isin(model.trained_on, torch.cat(keys)).float().mean() >= 0.9
        self.model = model
        self.is_warm = not (model.decider.trained_on_all and is_here and "val" not in source.splits)
        self.revision = Revision(model.tree, source.reader.labels, source.concordance)

    @staticmethod
    def open(settings: Settings) -> Classifier | None:
        """The model, if it has the kind of labels, of encoder and of method that the settings have."""
        if settings.start_from is None:
            return None
        encoder = settings.given_encoder if settings.encoder.kind == "own" else None
        method = resolved("method", settings.own_method)[0] if settings.own_method else None
        model = Classifier.load(settings.start_from, device="cpu", encoder=encoder, method=method)
        needed = [f"encoder={kind}"] if (kind := encoder_kind(model.encoder)) != settings.encoder.kind else []
        if model.columns.sets != settings.data.has_sets:
            if not model.columns.sets:
                raise ValueError(
                    "start_from holds a model of one label a row, and this run has sets of labels"
                )
            sep = model.columns.label_sep
            needed.append(f"data.label_sep={sep}" if sep else "data.graph=true")
        elif settings.method.name not in (names := _keys_that_build(model)):
            needed.append(f"method={names[0]}")
        _require(needed)
        return model

    def describe(self) -> str:
        if self.is_warm:
            return self.revision.describe()
        return (
            f"{self.revision.describe()}\nOnly the earlier model's encoder is kept. All its training rows "
            "are here, and a model that starts afresh can be validated on them."
        )

    def encoder(self, plan: Plan, store: FeatureStore) -> Encoder | None:
        """The earlier model's own, if the run is warm."""
        if not self.is_warm:
            return None
        if body := self.model.encoder.get_body():
            set_frozen(body, plan)
        if isinstance(self.model.encoder, Views):
            old, new = (
                torch.arange(1, len(x)) if self.model.columns.sets else x.labels
                for x in (self.model.tree, store.corpus.tree)
            )
            columns = torch.full((len(self.model.tree) + 1,), -1).index_copy_(0, old, torch.arange(len(old)))
            self.model.encoder.fit_names(store.labelled(), columns[self.revision.sources[new]])
        return self.model.encoder

    def callbacks(self) -> list[L.Callback]:
        return [_WarmStart(self.model.method, self.revision.sources)] if self.is_warm else []

    def archive(self, corpus: Corpus) -> Archive | None:
        """The earlier model's, with the root in place of the labels that are gone; or just its rulings."""
        if not (archive := self.model.decider.archive):
            return None
        archive = archive.where((archive.agreement == RULED) | self.is_warm)
        nodes = self.revision.carry(archive.nodes)
        stayed = torch.isin(nodes, corpus.tree.labels) & (self.revision.sources[nodes] == archive.nodes)
        return archive._replace(nodes=nodes.where(stayed, corpus.tree.root))

    def compare_shares(self, model: Classifier) -> str | None:
        """Whether the run's model codes more than the earlier one, by the evidence that each has."""
        if model.columns.sets:
            return None
        before, now = map(_share_coded, (self.model.decider, model.decider))
        verdict = (
            "more than" if now > before + 0.005 else "less than" if now < before - 0.005 else "as much as"
        )
        return (
            f"At 95% precision it should give {now:.0%} of new rows a full code, rulings aside: {verdict} "
            f"the earlier model's {before:.0%}."
        )

    def scores(self, corpus: Corpus, plan: Plan) -> dict[str, float]:
        """The earlier model's figures on this run's test rows. Ask before training changes it."""
        inputs, target, keys, _ = corpus.splits["test"]
        if not len(target):
            return {}
        if seen := int(were_trained_on(inputs, keys, self.model.trained_on).sum()):
            corpus.notes.append(
                f"The earlier model was trained on {seen:,} of the test rows, which flatters it."
            )
        on_gpu = plan.trainer["accelerator"] in ("cuda", "gpu") and plan.trainer["devices"] == 1
        self.model.encoder.to("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
        answers = self.model.answer(inputs, AnswerOptions(top_k=RANKED), recall=corpus.was_given("test"))
        self.model.encoder.cpu()
        return plan.task.score_carried(answers, self.revision, corpus.truth(target))


def _share_coded(decider: Any) -> float:
    try:
        return decider.expected_share(AnswerOptions(precision=0.95, leaves_only=True))
    except Refusal:
        return 0.0


def _keys_that_build(model: Classifier) -> list[str]:
    """The keys of the methods that its method's weights fit."""
    options = model.method.options
    if not model.columns.sets:
        return [method_key(model.method)]
    if options["hinge"]:
        return ["ova_cascade"]
    return ["cascade"] if options["hidden"] else ["cascade", "plug_in"]


def _require(settings: list[str]) -> None:
    if settings:
        raise ValueError(f"start_from holds a model with {' and '.join(settings)}; set the same")


class _WarmStart(L.Callback):
    def __init__(self, old: Any, sources: Tensor) -> None:
        self._old, self._sources = old, sources

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if trainer.global_step == 0:
            copy_weights(self._old, module.method, self._sources)


def copy_weights(old: Any, new: Any, sources: Tensor) -> None:
    """Give the nodes that stayed or moved their weights. `sources` has each new node's old id, or -1."""
    if old.tree == new.tree:
        new.load_state_dict(old.state_dict())
        return
    for part, earlier in zip(new.children(), old.children(), strict=True):
        if hasattr(part, "copy_nodes"):
            part.copy_nodes(earlier, sources)
        elif isinstance(part, HiddenLayer):
            part.load_state_dict(earlier.state_dict())
