"""A trained model on the test rows: its figures, and a summary for the terminal."""

import copy
import math
import warnings
from dataclasses import replace
from functools import cached_property
from textwrap import shorten
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import Evidence, Refusal, Rule, acceptable_nodes
from hierloss._classifier.answers import score, score_table
from hierloss._classifier.cases import Cases
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.judge import Judge
from hierloss._core.decoder import CascadeDecoder
from hierloss._core.hierarchy import Hierarchy
from hierloss._report import Coded
from hierloss._tables.spelling import quote
from hierloss.encoders._views import Views
from hierloss.training._calibrate import cases_in
from hierloss.training._callbacks import BestEpoch
from hierloss.training._datamodule import CorpusDataModule
from hierloss.training._folds import Folds

FULL_CODE_PRECISIONS = (0.9, 0.95, 0.98)


class Constant(NamedTuple):
    """One answer for all rows, and its mean tree distance."""

    answer: str
    distance: float

    def __str__(self) -> str:
        return f"The best constant answer, {self.answer}, has a tree distance of {self.distance:.3f}."


def best_constant(tree: Hierarchy, target: Tensor) -> Constant:
    """By Theorem 1 it is the deepest node above more than half of the rows."""
    uses = tree.ancestors[target].T
    nodes = uses.mode(1).values
    node = nodes[(uses == nodes[:, None]).float().mean(1) > 0.5][-1]
    distance = tree.distance(node.expand_as(target), target).double().mean()
    return Constant(quote(tree.names[int(node)]) if node != tree.root else "the root", float(distance))


class Results:
    """On the test rows or, where there are none, on the rows that vouch for the promise.

    Attributes:
        earlier: The metrics on the same rows of the model that the run started from, if any.
    """

    def __init__(
        self, model: Classifier, data: CorpusDataModule, best: BestEpoch, folds: Folds | None
    ) -> None:
        self.model, self.tree, self.corpus, self.best, self._folds = (
            model,
            model.tree,
            data.corpus,
            best,
            folds,
        )
        self.split, self.rule = "test" if self.corpus.rows["test"] else "held_out", model.calibrator.rule()
        if folds and not (self.corpus.rows["test"] or self.corpus.rows["validation"]):
            method, self.cases, self.rows, _ = folds.unseen
        else:
            cases = cases_in(model.encoder, data, self.split, model.memory.archive)
            method, self.cases, self.rows = model.method, cases, self.corpus.splits[self.split]
        self.judge, (inputs, self.target, *_) = Judge(method, model.calibrator, model.memory), self.rows
        self.texts: list[str] | None = (
            inputs if isinstance(inputs, list) and isinstance(inputs[0], str) else None
        )
        self.answers = self.judge.answer(self.cases, self.rule)
        self.scores, self.earlier = score(self.tree, self.answers, self.target), dict[str, float]()
        self.constant = best_constant(self.tree, self.target)

    @property
    def history(self) -> list[dict[str, float]]:
        """With folds, that of the one that found how long to train."""
        return self._folds.history if self._folds else self.best.history

    @cached_property
    def evidence(self) -> Evidence:
        return self.judge.observe(self.cases)

    def rule_for(self, precision: float, level: int | None = 1) -> Rule | None:
        """That of `predict` with `min_level` or, without a `level`, with `leaves_only`; None if refused."""
        depth: Any = {"min_level": level} if level else {"leaves_only": True}
        try:
            return self.model.calibrator.rule(precision, **depth, unchecked=self.model.memory.unchecked)
        except Refusal:
            return None

    def coded(self, precision: float, level: int | None = None) -> Coded:
        rows, rule = len(self.target), self.rule_for(precision, level)
        acceptable = acceptable_nodes(self.tree, min_level=level or 1, leaves_only=level is None)
        answered, wrong = self.evidence.tally(acceptable)(precision)
        hindsight = answered[wrong <= (1 - precision) * answered].max(initial=0) / rows
        if rule is None:
            return Coded(None, None, hindsight)
        answered, wrong = self.evidence.counts(rule)
        return Coded(answered / rows, 1 - wrong / answered if answered else None, hindsight)

    def warn_if_useless(self) -> None:
        if self.scores["tree_distance"] >= self.constant.distance:
            warnings.warn(
                f"the model does no better than always answering {self.constant.answer}; "
                "check that the inputs tell the labels apart, or add rows",
                stacklevel=1,
            )

    def metrics(self) -> dict[str, float]:
        """The content of metrics.json."""
        scores = {
            "": self.scores,
            "_earlier": self.earlier,
            "_constant": {"tree_distance": self.constant.distance},
        }
        if self.model.calibrator.evidence and isinstance(
            getattr(self.model.method, "decoder", None), CascadeDecoder
        ):
            untuned = copy.deepcopy(self.judge.method)
            for decoder in (part for part in untuned.modules() if isinstance(part, CascadeDecoder)):
                decoder.thresholds.copy_(CascadeDecoder(self.tree).thresholds)
            scores["_theorem6"] = self._scores(replace(self.judge, method=untuned), self.cases)
        views = self.model.encoder
        if (
            isinstance(views, Views)
            and views.text
            and views.spelling
            and self.judge.method is self.model.method
        ):
            bare = self.cases._replace(features=views.without_spelling(self.cases.features))
            bare = bare._replace(
                recalled=torch.full_like(bare.recalled, self.tree.root), agreement=bare.agreement + torch.inf
            )
            scores["_without_spelling"] = self._scores(self.judge, bare)
        figures = {
            f"{self.split}{kind}/{name}": x for kind, each in scores.items() for name, x in each.items()
        }
        distance = self.best.distance
        if self._folds:
            method, cases, *_ = self._folds.unseen
            distance = self._scores(replace(self.judge, method=method), cases)["tree_distance"]
        if math.isfinite(distance):
            figures["val/tree_distance"] = distance
        return figures | {"best_epoch": self.best.epoch}

    def summary(self) -> str:
        """The epoch that was kept, the headline figures and five of the answers."""
        title = f"{len(self.target):,} {'test' if self.split == 'test' else 'held-out validation'} rows"
        shares = ((p, self.coded(p).share) for p in FULL_CODE_PRECISIONS)
        coded = ", ".join(f"{'refused' if x is None else format(x, '.1%')} at {p:.0%}" for p, x in shares)
        lines = [f"Kept epoch {self.best.epoch}.", "", score_table(title, self.scores), str(self.constant)]
        lines.append(f"Rows that get a full code, by precision: {coded}.")
        if self.earlier:
            lines.append(
                f"On the same rows the earlier model has a tree distance of "
                f"{self.earlier['tree_distance']:.3f}, and is exactly right "
                f"on {self.earlier['accuracy']:.1%}."
            )
        if self.texts:
            for row in torch.linspace(0, len(self.target) - 1, 5).long().unique().tolist():
                node, truth = int(self.answers.nodes[row]), int(self.target[row])
                sure = f" ({self.answers.confidence[row]:.0%} sure)" if node != self.tree.root else ""
                lines += [
                    "",
                    shorten(self.texts[row], 100, placeholder="…"),
                    f"  answer: {self._brief(node)}{sure}",
                ]
                if node != truth:
                    within = node != self.tree.root and is_correct(
                        self.model.tree, *torch.tensor([node, truth])
                    )
                    lines.append(f"  {'within it' if within else 'truth'}: {self._brief(truth)}")
        return "\n".join(lines)

    def _scores(self, judge: Judge, cases: Cases) -> dict[str, float]:
        return score(self.tree, judge.answer(cases, self.rule), cases.target)

    def _brief(self, node: int) -> str:
        tree = self.model.tree
        if not (path := tree.paths[node]):
            return "none"
        return (
            f"{tree.codes[node]} {path[-1]}"
            if tree.codes
            else " > ".join(path if len(path) < 3 else ["…", *path[-2:]])
        )
