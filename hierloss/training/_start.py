"""The model that a run starts from."""

from dataclasses import replace

import torch
from torch import Tensor

from hierloss._classifier.archive import Archive
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.job import Job
from hierloss._data.corpus import Corpus
from hierloss._data.gather import Gathered
from hierloss._data.revision import Revision
from hierloss._data.splits import were_trained_on
from hierloss._settings import Settings, TrainerSettings
from hierloss.encoders._views import body_of
from hierloss.metrics._answers import summarize
from hierloss.training._recipe import check_start


class Start:
    """`start_from`, opened.

    A model that was trained with folds has seen all its rows, so none of them could validate one that
    starts from its weights. If those rows are here, they can teach it all again, and only its body is kept.

    Attributes:
        warm: The model, if the run starts from its weights.
    """

    def __init__(self, settings: Settings, source: Gathered) -> None:
        assert settings.start_from is not None
        own = settings.given_encoder if settings.encoder.kind == "own" else None
        self.model = model = Classifier.load(settings.start_from, device="cpu", encoder=own)
        if model.columns.sets:
            raise ValueError("start_from holds a model of sets of labels, which no run can start from")
        check_start(settings, model, source.columns)
        keys = [rows.keys for name, rows in source.splits.items() if name in ("train", "picked")]
        is_here = bool(keys) and torch.isin(model.trained_on, torch.cat(keys)).float().mean() >= 0.9
        self.warm = None if model.memory.trained_on_all and is_here and "val" not in source.splits else model
        self.revision = Revision(model.tree, source.tree, source.concordance)

    def adapt(self, settings: Settings) -> Settings:
        return settings if self.warm else replace(settings, given_encoder=body_of(self.model.encoder))

    def describe(self) -> str:
        afresh = "\nIts rows are all here, so only its encoder is kept: then they can validate the new model."
        return self.revision.describe() + afresh * (not self.warm)

    def archive(self, corpus: Corpus) -> Archive | None:
        """The earlier model's, with the root in place of the labels that are gone."""
        if not (self.warm and (archive := self.model.memory.archive)):
            return None
        nodes = self.revision.carry(archive.nodes)
        stayed = torch.isin(nodes, corpus.tree.labels) & (
            torch.tensor(self.revision.sources)[nodes] == archive.nodes
        )
        return archive._replace(nodes=nodes.where(stayed, corpus.tree.root))

    def scores(self, corpus: Corpus, trainer: TrainerSettings) -> dict[str, float]:
        """The earlier model's metrics on this run's test rows. Ask before training changes it."""
        inputs, target, keys, _ = corpus.splits["test"]
        if not len(target):
            return {}
        if seen := int(were_trained_on(inputs, keys, self.model.trained_on).sum()):
            corpus.notes.append(
                f"The earlier model was trained on {seen:,} of the test rows, which flatters it."
            )
        job, on_gpu = Job(self.model), trainer.accelerator in ("auto", "cuda", "gpu") and trainer.devices == 1
        self.model.encoder.to("cuda" if on_gpu and torch.cuda.is_available() else "cpu")
        chunks = job.cases(inputs, recall=corpus.was_given("test"))
        nodes: Tensor = torch.cat([job.judge.answer(cases, job.rule).nodes for cases in chunks])
        self.model.encoder.cpu()
        return summarize(corpus.tree, self.revision.carry(nodes), target)
