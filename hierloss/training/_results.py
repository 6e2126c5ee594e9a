"""A trained model on the test rows: its figures, a summary for the terminal, and its report."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import CUTS, Evidence, Refusal, acceptable_nodes
from hierloss._classifier.archive import RULED, Archive
from hierloss._classifier.cases import Answers, Cases, Reason
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.decider import APPROXIMATE, Decider
from hierloss._classifier.tasks import RANKED, score_table
from hierloss._core.decoder import CascadeDecoder
from hierloss._report.outcomes import Coded, Findings, OperatingPoint
from hierloss._report.pages import write_report, write_set_report
from hierloss._settings import AnswerOptions
from hierloss._tables.output import Output
from hierloss.encoders import Encoder
from hierloss.training._callbacks import BestEpoch
from hierloss.training._features import FeatureStore
from hierloss.training._module import HierarchicalModule, calibrated
from hierloss.training._plan import Plan
from hierloss.training._stages import Folds
from hierloss.training._start import Start

_FULL_CODE_PRECISIONS = (0.9, 0.95, 0.98)


class Results(ABC):
    """On the test rows or, where there are none, on the rows that the promise rests on.

    Attributes:
        earlier: The figures on the same rows of the model that the run started from, if any.
    """

    def __init__(
        self, model: Classifier, store: FeatureStore, best: BestEpoch, folds: Folds | None, test: Cases | None
    ) -> None:
        self.model, self.task, self.tree, self.corpus = model, model.task, model.tree, store.corpus
        self.best, self.folds, self.earlier = best, folds, dict[str, float]()
        self.split = "test" if self.corpus.rows["test"] else "held_out"
        self.decider: Any = model.decider
        if folds and not (self.corpus.rows["test"] or self.corpus.rows["validation"]):
            self.decider = replace(model.decider, method=folds.unseen.method)
            self.cases, self.rows = folds.unseen.tuning, folds.unseen.rows
        else:
            self.cases, self.rows = (
                test or store.cases(model.encoder, self.split),
                self.corpus.splits[self.split],
            )
        self.unrecalled = self.cases
        if self.corpus.was_given(self.split):  # the archive holds the rows that were split off
            self.cases = self.decider.recall(self.cases, self.rows.inputs, model.columns)
        self.target, inputs = self.cases.target, self.rows.inputs
        self.texts = list(inputs) if isinstance(inputs, Sequence) and isinstance(inputs[0], str) else None
        self.answers = _answers(self.decider, self.cases)
        self.scores = self.task.score(self.answers, self.target, self.decider.tally_ranking(self.cases))
        self.constant = self.task.constant(self.target)

    def metrics(self) -> dict[str, float]:
        """The content of metrics.json."""
        model, name = self.model, self.task.distance
        scores = {"": self.scores, "_earlier": self.earlier, "_constant": {name: self.constant.distance}}
        is_tuned = self.folds or self.corpus.has_tuning_rows
        if is_tuned and isinstance(getattr(model.method, "decoder", None), CascadeDecoder):
            with _papers_thresholds(self.decider.method):
                scores["_theorem6"] = self.task.score(_answers(self.decider, self.cases), self.target)
        if (
            self.decider is model.decider
            and (bare := model.encoder.from_body_alone(self.cases.features)) is not None
        ):
            cases = self.unrecalled._replace(features=bare)
            scores["_without_spelling"] = self.task.score(_answers(self.decider, cases), self.target)
        figures = {f"{self.split}{kind}/{key}": x for kind, each in scores.items() for key, x in each.items()}

        distance = self.best.distance
        if self.folds:
            method, cases, *_ = self.folds.unseen
            answers = _answers(replace(self.decider, method=method), cases)
            distance = float(self.task.distances(answers, cases.target).double().mean())
        if math.isfinite(distance):
            figures[f"val/{name}"] = distance
        return figures | {"best_epoch": self.best.epoch}

    def summary(self) -> str:
        """The epoch that was kept, the headline figures and five of the answers."""
        title = f"{len(self.target):,} {'test' if self.split == 'test' else 'held-out validation'} rows"
        name, (answer, distance) = self.task.distance.replace("_", " "), self.constant
        kept = (
            f"the frozen model, which no epoch beat on {self.best.figure}"
            if self.best.holds_frozen
            else f"epoch {self.best.epoch}"
        )
        lines = [f"Kept {kept}.", "", score_table(title, self.scores)]
        lines += [f"The best constant answer, {answer}, has a {name} of {distance:.3f}.", *self._remarks()]
        if self.earlier:
            lines.append(
                f"On the same rows the earlier model has a {name} of {self.earlier[self.task.distance]:.3f}, "
                f"and is exactly right on {self.earlier['accuracy']:.1%}."
            )
        for row in self._example_rows():
            if self.texts:
                lines += ["", shorten(self.texts[row], 100, placeholder="…"), *self._example(row)]
        return "\n".join(lines)

    def warn_if_useless(self) -> None:
        if self.scores[self.task.distance] >= self.constant.distance:
            warnings.warn(
                f"the model does no better than always answering {self.constant.answer}; "
                "check that the inputs tell the labels apart, or add rows",
                stacklevel=1,
            )

    @abstractmethod
    def write_report(self, output: Output, plan: Plan, start: Start | None) -> None: ...

    def _remarks(self) -> list[str]:
        return []

    def _example_rows(self) -> list[int]:
        return torch.linspace(0, len(self.target) - 1, 5).long().unique().tolist()

    @abstractmethod
    def _example(self, row: int) -> list[str]:
        """The lines that show a row's answer."""

    def _shown(self) -> dict[str, Any]:
        """What either kind of report shows."""
        files = self.corpus.source.files
        return {
            "split": "test" if self.split == "test" else "validation",
            "texts": self.texts,
            "places": [(files[number], line) for number, line in self.rows.places.tolist()],
            "history": (self.folds.first if self.folds else self.best).history,
            "best_epoch": self.best.epoch,
        }


class _TreeResults(Results):
    def write_report(self, output: Output, plan: Plan, start: Start | None) -> None:
        tree, source, chains = self.tree, self.corpus.source, self._evidence.chains
        changes = {"carried over": source.concordance.changes()} if source.concordance else {}
        changes |= start.revision.changes() if start else {}
        levels = [None, *range(1, tree.height)]
        findings = Findings(
            tree=tree,
            method=plan.method_name,
            encoder=plan.encoder_name,
            rows=self.corpus.rows,
            notes=self.corpus.notes + [APPROXIMATE] * self.decider.approximate,
            reading=source.taxonomy.description if source.taxonomy else "",
            target=self.target,
            prediction=self.answers.nodes,
            confidence=self.answers.confidence,
            folds=self.folds is not None,
            tradeoff=[self._point(chains.answer(cut, tree.root)) for cut in CUTS[::4].tolist()],
            promises={precision: self._promised(precision) for precision in (0.8, 0.9, 0.95, 0.98, 0.99)},
            coded={level: {p: self._coded(p, level) for p in _FULL_CODE_PRECISIONS} for level in levels},
            constant=self.constant,
            earlier=self.earlier,
            changes={kind: lines for kind, lines in changes.items() if lines},
            **self._shown(),
        )
        write_report(output, findings)

    @cached_property
    def _arriving(self) -> Cases:
        return self.decider.arrivals.cases(self.unrecalled, self.rows, self.decider)

    @cached_property
    def _evidence(self) -> Evidence:
        return self.decider.observe(self._arriving)

    def _point(self, nodes: Tensor) -> OperatingPoint:
        answered = nodes != self.tree.root
        correct = is_correct(self.tree, nodes, self.target)[answered]
        return OperatingPoint(
            *(float(x.double().mean()) for x in (answered, correct, self.tree.levels[nodes]))
        )

    def _promised(self, precision: float) -> OperatingPoint | None:
        with suppress(Refusal):
            self.decider.rule(options := AnswerOptions(precision=precision), explains=False)
            answers = self.decider.answer(self._arriving, options)
            return self._point(answers.nodes.masked_fill(answers.flagged, self.tree.root))
        return None

    def _coded(self, precision: float, level: int | None = None) -> Coded:
        """What `predict` gives with this `min_level` or, without one, with `leaves_only`."""
        depth: dict[str, Any] = {"min_level": level or 1, "leaves_only": level is None}
        answered, wrong, _ = self._evidence.tally(acceptable_nodes(self.tree, **depth)).sum(0)
        hindsight = answered[wrong <= (1 - precision) * answered].max(initial=0) / len(self.target)
        with suppress(Refusal):
            rule = self.decider.rule(AnswerOptions(precision=precision, **depth), explains=False)
            rows, wrong, _ = self._evidence.counts(rule).sum(0).tolist()
            ruled = self._evidence.correct[self._arriving.agreement == RULED, -1]
            rows, wrong = rows + len(ruled), wrong + int((~ruled).sum())
            return Coded(rows / len(self.target), 1 - wrong / rows if rows else None, hindsight)
        return Coded(None, None, hindsight)

    def _remarks(self) -> list[str]:
        shares = {precision: self._coded(precision).share for precision in _FULL_CODE_PRECISIONS}
        coded = (f"{'refused' if x is None else format(x, '.1%')} at {p:.0%}" for p, x in shares.items())
        lines = [f"Rows that get a full code, by precision: {', '.join(coded)}."]
        for precision in (0.95, 0.9, 0.8):
            if (point := self._promised(precision)) and point.coverage:
                return [
                    f"A precision of {precision:.0%} is granted: {point.coverage:.1%} of these rows get "
                    f"an answer, and {point.correctness:.1%} of those are correct.",
                    *lines,
                ]
        return lines

    def _example_rows(self) -> list[int]:
        """The first two that are exactly right, and the first that is broader, wrong and flagged."""
        nodes, flagged = self.answers.nodes, self.answers.flagged
        exact, correct = nodes == self.target, is_correct(self.tree, nodes, self.target)
        kinds = [
            (exact & ~flagged, 2),
            (correct & ~exact & ~flagged, 1),
            (~correct & ~flagged, 1),
            (flagged, 1),
        ]
        return [row for kind, count in kinds for row in kind.nonzero()[:count, 0].tolist()]

    def _example(self, row: int) -> list[str]:
        node, truth = self.answers.nodes[row], self.target[row]
        is_answer = node != self.tree.root
        lines = [
            f"  answer: {self._brief(node)}"
            + (f" ({self.answers.confidence[row]:.0%} sure)" if is_answer else "")
        ]
        if self.answers.flagged[row]:
            lines[0] += f"; flagged for review ({Reason(int(self.answers.reason[row]))})"
        if node != truth:
            is_broader = is_answer and is_correct(self.tree, node, truth)
            lines.append(f"  {'within it' if is_broader else 'truth'}: {self._brief(truth)}")
        return lines

    def _brief(self, node: Tensor) -> str:
        if not (path := self.tree.paths[node]):
            return "none"
        if self.tree.codes:
            return f"{self.tree.codes[node]} {path[-1]}"
        return " > ".join(path if len(path) < 3 else ["…", *path[-2:]])


class _SetResults(Results):
    task: Any

    def write_report(self, output: Output, plan: Plan, start: Start | None) -> None:
        promises: dict[float, dict[str, float] | None] = dict.fromkeys((0.7, 0.8, 0.9, 0.95))
        for precision in promises:
            with suppress(Refusal):
                answers = self.decider.answer(self.cases, AnswerOptions(precision=precision))
                promises[precision] = self.task.score_listed(answers, self.target)
        notes = "\n".join([self.corpus.describe(), start.describe() if start else ""]).splitlines()
        write_set_report(
            output,
            self.tree,
            answers=self.answers.nodes,
            truth=self.target,
            errors=self.task.compare(self.answers.nodes, self.target),
            scores=self.scores,
            constant=self.constant.distance,
            promises=promises,
            notes=notes + [APPROXIMATE] * self.decider.approximate,
            **self._shown(),
        )

    def _example(self, row: int) -> list[str]:
        labels = {"answer": self.answers.nodes[row], "truth": self.target[row]}
        sets = {name: self.tree.decode(nodes[nodes > 0]) for name, nodes in labels.items()}
        return [
            f"  {name}: {shorten('; '.join(x), 100, placeholder='…') or 'none'}" for name, x in sets.items()
        ]


def model_and_results(
    encoder: Encoder,
    module: HierarchicalModule,
    store: FeatureStore,
    folds: Folds | None,
    earlier: Archive | None = None,
) -> tuple[Classifier, Results | None]:
    """The trained module as a model, and its results if there are rows to score it on."""
    test = store.cases(encoder, "test") if store.corpus.rows["test"] else None
    model = calibrated(encoder, module.method, store, folds.unseen if folds else None, earlier, test)
    if not (folds or store.corpus.rows["validation"] or test):
        return model, None
    return model, (_SetResults if model.columns.sets else _TreeResults)(
        model, store, module.best, folds, test
    )


@contextmanager
def _papers_thresholds(method: Any) -> Iterator[None]:
    """Give a method Theorem 6's thresholds for a while. A copy of it could take gigabytes."""
    tuned = {part: part.thresholds.clone() for part in method.modules() if isinstance(part, CascadeDecoder)}
    for decoder in tuned:
        decoder.thresholds.copy_(CascadeDecoder(method.tree).thresholds)
    try:
        yield
    finally:
        for decoder, thresholds in tuned.items():
            decoder.thresholds.copy_(thresholds)


def _answers(decider: Decider, cases: Cases) -> Answers:
    return decider.answer(cases, AnswerOptions(top_k=RANKED))
