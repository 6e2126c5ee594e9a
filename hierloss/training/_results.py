"""A trained model on the test rows: figures, a summary for the terminal, and the report's findings."""

import copy
import math
import re
import warnings
from contextlib import suppress
from textwrap import shorten
from typing import NamedTuple

import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import CUTS, Chains
from hierloss._classifier.answers import answer, in_batches, score, score_table
from hierloss._classifier.classifier import Classifier
from hierloss._core.decoder import CascadeDecoder
from hierloss._core.hierarchy import Hierarchy
from hierloss._report import Findings, OperatingPoint
from hierloss._settings import Settings
from hierloss._tables.spelling import quote
from hierloss.encoders._views import Views
from hierloss.training._callbacks import BestEpoch
from hierloss.training._datamodule import CorpusDataModule

_PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


class Constant(NamedTuple):
    """One answer for all rows, and its mean tree distance."""

    answer: str
    distance: float

    def __str__(self) -> str:
        return f"The best constant answer, {self.answer}, has a tree distance of {self.distance:.3f}."


def best_constant(tree: Hierarchy, target: Tensor) -> Constant:
    """By Theorem 1 it is the deepest node above more than half of the rows."""
    nodes, uses = tree.ancestors[target].T.mode(1).values, tree.ancestors[target].T
    node = nodes[(uses == nodes[:, None]).float().mean(1) > 0.5][-1]
    distance = tree.distance(node.expand_as(target), target).double().mean()
    return Constant(quote(tree.names[int(node)]) if node else "the root", float(distance))


class Results:
    """On the test rows or, where there are none, on the validation rows that fitted nothing."""

    def __init__(self, model: Classifier, data: CorpusDataModule, best: BestEpoch) -> None:
        self.model, self.corpus, self.best, self.rule = model, data.corpus, best, model.calibrator.rule()
        self.split = "test" if self.corpus.rows["test"] else "held_out"
        inputs, self.target, _ = self.corpus.splits[self.split]
        self.texts: list[str] | None = (
            inputs if isinstance(inputs, list) and isinstance(inputs[0], str) else None
        )
        self.features = data.features(model.encoder, self.split)
        self.answers = answer(model.method, model.calibrator, self.features, self.rule)
        self.scores = score(model.tree, self.answers, self.target, self.rule)
        self.constant = best_constant(model.tree, self.target)

    def warn_if_useless(self) -> None:
        if self.scores["tree_distance"] >= self.constant.distance:
            warnings.warn(
                f"the model does no better than always answering {self.constant.answer}; "
                "check that the inputs tell the labels apart, or add rows",
                stacklevel=1,
            )

    def metrics(self) -> dict[str, float]:
        """The content of metrics.json."""
        figures = {f"{self.split}/{name}": value for name, value in self.scores.items()}
        if self.model.calibrator.evidence and isinstance(
            getattr(self.model.method, "decoder", None), CascadeDecoder
        ):
            untuned = copy.deepcopy(self.model.method)
            untuned.decoder = CascadeDecoder(untuned.tree)
            answers = answer(untuned, self.model.calibrator, self.features, self.rule)
            scores = score(untuned.tree, answers, self.target, self.rule)
            figures |= {f"{self.split}_theorem6/{name}": value for name, value in scores.items()}
        if isinstance(views := self.model.encoder, Views) and views.text and views.spelling:
            features = views.without_spelling(self.features)
            answers = answer(self.model.method, self.model.calibrator, features, self.rule)
            scores = score(self.model.tree, answers, self.target, self.rule)
            figures |= {f"{self.split}_without_spelling/{name}": value for name, value in scores.items()}
        figures[f"{self.split}_constant/tree_distance"] = self.constant.distance
        if math.isfinite(self.best.distance):
            figures["val/tree_distance"] = self.best.distance
        return figures | {"best_epoch": self.best.epoch}

    def summary(self) -> str:
        """The epoch that was kept, the headline figures and five of the answers."""
        title = f"{len(self.target):,} {'test' if self.split == 'test' else 'held-out validation'} rows"
        lines = [f"Kept epoch {self.best.epoch}.", "", score_table(title, self.scores), str(self.constant)]
        if self.texts:
            for row in torch.linspace(0, len(self.target) - 1, 5).long().unique().tolist():
                node, truth = int(self.answers.nodes[row]), int(self.target[row])
                sure = f" ({self.answers.confidence[row]:.0%} sure)" if node else ""
                lines += [
                    "",
                    shorten(self.texts[row], 100, placeholder="…"),
                    f"  answer: {self._brief(node)}{sure}",
                ]
                if node != truth:
                    within = node and is_correct(self.model.tree, *torch.tensor([node, truth]))
                    lines.append(f"  {'within it' if within else 'truth'}: {self._brief(truth)}")
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n".join(lines))  # no text steers the terminal

    def findings(self, settings: Settings) -> Findings:
        method, calibrator = self.model.method, self.model.calibrator
        chains = Chains(
            *calibrator.observe(method.label_logits, in_batches(method, self.features, self.target))[:2]
        )
        promises: dict[float, OperatingPoint | None] = dict.fromkeys(_PRECISIONS)
        for precision in _PRECISIONS:
            with suppress(ValueError):  # which is a refusal
                promises[precision] = self._point(chains.answer(calibrator.rule(precision).cut or 0.0))
        encoder = (
            type(settings.given_encoder).__name__ if settings.encoder.kind == "own" else settings.encoder.kind
        )
        return Findings(
            tree=self.model.tree,
            method=settings.method.name,
            encoder=settings.start_from or getattr(settings.encoder, "name", encoder),
            split="test" if self.split == "test" else "validation",
            rows=self.corpus.rows,
            notes=self.corpus.notes,
            reading=self.corpus.taxonomy.description if self.corpus.taxonomy else "",
            target=self.target,
            prediction=self.answers.nodes,
            confidence=self.answers.confidence,
            texts=self.texts,
            history=self.best.history,
            best_epoch=self.best.epoch,
            tradeoff=[self._point(chains.answer(cut)) for cut in CUTS[::4].tolist()],
            promises=promises,
        )

    def _brief(self, node: int) -> str:
        tree = self.model.tree
        if not (path := tree.paths[node]):
            return "none"
        return (
            f"{tree.codes[node]} {path[-1]}"
            if tree.codes
            else " > ".join(path if len(path) < 3 else ["…", *path[-2:]])
        )

    def _point(self, nodes: Tensor) -> OperatingPoint:
        tree, answered = self.model.tree, nodes > 0
        correct = is_correct(tree, nodes, self.target)[answered]
        return OperatingPoint(*(float(x.double().mean()) for x in (answered, correct, tree.levels[nodes])))
