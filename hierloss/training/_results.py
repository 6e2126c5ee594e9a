"""A trained model on the test rows: figures, a table for the terminal, and the report's findings."""

import copy
import re
from dataclasses import replace
from functools import cached_property
from textwrap import shorten

import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import CUTS, Chains, acceptable_nodes, promised_cut
from hierloss._classifier.model import Model, observe
from hierloss._classifier.scoring import score, score_table
from hierloss._core.decoder import CascadeDecoder
from hierloss._core.hierarchy import tables_of
from hierloss._core.thresholds import theorem6_thresholds
from hierloss._report import Findings, OperatingPoint
from hierloss.training._callbacks import BestEpoch
from hierloss.training._datamodule import CorpusDataModule

_PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


class Results:
    """On the test rows or, where there are none, on the validation rows that fitted nothing."""

    def __init__(self, model: Model, data: CorpusDataModule) -> None:
        self.model, self.corpus, self.acceptable = model, data._corpus, acceptable_nodes(model.tree)
        self.split = "test" if self.corpus.rows["test"] else "held_out"
        self.features, self.target = data._rows(model.encoder, self.split)
        self.answers = model.answer(self.features)
        inputs = self.corpus.splits[self.split].inputs
        self.texts: list[str] | None = inputs if isinstance(inputs, list) else None

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """The figures with tuned thresholds and, for the methods that have them, with Theorem 6's."""
        answers = {"tuned": self.answers}
        if isinstance(getattr(self.model.method, "decoder", None), CascadeDecoder):
            method = copy.deepcopy(self.model.method)
            method.get_buffer("decoder.thresholds").copy_(theorem6_thresholds(method.tree))
            answers["Theorem 6"] = replace(self.model, method=method).answer(self.features)
        return {
            name: score(self.model.tree, found, self.target, self.acceptable)
            for name, found in answers.items()
        }

    def metrics(self) -> dict[str, float]:
        prefixes = {"tuned": self.split, "Theorem 6": f"{self.split}_theorem6"}
        return {f"{prefixes[name]}/{k}": v for name, scores in self.scores.items() for k, v in scores.items()}

    def summary(self) -> str:
        rows = "test rows" if self.split == "test" else "held-out validation rows"
        lines = [score_table(f"{len(self.target):,} {rows}", self.scores)]
        if self.texts:
            tree = self.model.tree
            for row in torch.linspace(0, len(self.target) - 1, 5).long().unique().tolist():
                node, truth = int(self.answers.nodes[row]), int(self.target[row])
                sure = f" ({self.answers.confidence[row]:.0%} sure)" if node else ""
                lines += [
                    "",
                    shorten(self.texts[row], 100, placeholder="…"),
                    f"  answer: {self._brief(node)}{sure}",
                ]
                if node != truth:
                    verdict = (
                        "within it" if node and is_correct(tree, *torch.tensor([node, truth])) else "truth"
                    )
                    lines.append(f"  {verdict}: {self._brief(truth)}")
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n".join(lines))  # no text steers the terminal

    def _brief(self, node: int) -> str:
        path, codes = self.model.tree._lookup.path(node), self.model.tree.codes
        if not path:
            return "none"
        return (
            f"{codes[node]} {path[-1]}" if codes else " > ".join(path if len(path) < 3 else ["…", *path[-2:]])
        )

    def findings(self, best: BestEpoch, method: str, encoder: str) -> Findings:
        model = self.model
        chains = Chains(*observe(model.method, model.calibrator, (self.features, self.target))[:2])
        tallies = model.guide.tally(self.acceptable), model.held_out.tally(self.acceptable)
        promises: dict[float, OperatingPoint | None] = {}
        for precision in _PRECISIONS:
            try:
                promises[precision] = self._point(chains.answer(promised_cut(*tallies, precision, 0.9)))
            except ValueError:
                promises[precision] = None
        return Findings(
            tree=model.tree,
            method=method,
            encoder=encoder,
            split="test" if self.split == "test" else "validation",
            rows=self.corpus.rows,
            target=self.target,
            prediction=self.answers.nodes,
            confidence=self.answers.confidence,
            texts=self.texts,
            history=best.history,
            best_epoch=best.epoch,
            tradeoff=[self._point(chains.answer(cut)) for cut in CUTS[::4].tolist()],
            promises=promises,
        )

    def _point(self, nodes: Tensor) -> OperatingPoint:
        tree, answered = self.model.tree, nodes > 0
        correct = is_correct(tree, nodes, self.target)[answered]
        return OperatingPoint(
            *(float(x.double().mean()) for x in (answered, correct, tables_of(tree).levels[nodes]))
        )
