"""A trained model of sets on the test rows: its figures, a summary for the terminal, and its report."""

import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import cast

from hierloss._calibration.promise import Refusal
from hierloss._classifier.answers import score_table
from hierloss._classifier.job import APPROXIMATE
from hierloss._classifier.sets import SetClassifier, logits_of, score_listed, score_sets
from hierloss._data.sets import SetCorpus
from hierloss._report.sets import write_set_report
from hierloss.training._callbacks import BestEpoch
from hierloss.training._datamodule import CorpusDataModule

_PRECISIONS = (0.7, 0.8, 0.9, 0.95)


class SetResults:
    """On the test rows or, where there are none, on the validation rows that fitted nothing."""

    def __init__(self, model: SetClassifier, data: CorpusDataModule, best: BestEpoch) -> None:
        self._model, self._best = model, best
        self._corpus = cast(SetCorpus, data.corpus)
        self._split = "test" if data.corpus.rows["test"] else "held_out"
        self._rows = data.corpus.splits[self._split]
        self._p = model.calibration.probabilities(
            logits_of(model.method, data.features(model.encoder, self._split))
        )
        self._truth = self._corpus.filled(self._rows.target)
        self._scores, shares = (
            score_sets(model.tree, self._p, self._truth, model.calibration.cut()),
            self._truth.mean(0),
        )
        self._constant = float(shares.minimum(1 - shares) @ model.tree.lengths[1:])

    def metrics(self) -> dict[str, float]:
        """The content of metrics.json."""
        figures = {f"{self._split}/{name}": value for name, value in self._scores.items()}
        figures[f"{self._split}_constant/set_distance"] = self._constant
        if math.isfinite(self._best.distance):
            figures["val/set_distance"] = self._best.distance
        return figures | {"best_epoch": self._best.epoch}

    def summary(self) -> str:
        title = f"{len(self._truth):,} {'test' if self._split == 'test' else 'held-out validation'} rows"
        constant = f"The best constant answer has a set distance of {self._constant:.3f}."
        return "\n".join([f"Kept epoch {self._best.epoch}.", "", score_table(title, self._scores), constant])

    def warn_if_useless(self) -> None:
        if self._scores["set_distance"] >= self._constant:
            message = "the model does no better than one answer for all rows; check the inputs, or add rows"
            warnings.warn(message, stacklevel=1)

    def write_report(self, file: Path) -> None:
        promises: dict[float, dict[str, float] | None] = dict.fromkeys(_PRECISIONS)
        for precision in _PRECISIONS:
            with suppress(Refusal):
                promises[precision] = score_listed(
                    self._model.tree, self._p, self._truth, self._model.calibration.cut(precision)
                )
        inputs, source = self._rows.inputs, self._corpus.source
        write_set_report(
            file,
            self._model.tree,
            answers=self._p >= self._model.calibration.cut(),
            truth=self._truth > 0,
            texts=inputs if source.columns.kind == "text" else None,
            places=[(source.files[number], line) for number, line in self._rows.places.tolist()],
            history=self._best.history,
            best_epoch=self._best.epoch,
            split="test" if self._split == "test" else "validation",
            scores=self._scores,
            constant=self._constant,
            promises=promises,
            notes=self._corpus.describe().splitlines() + [APPROXIMATE] * self._model.memory.approximate,
        )
