"""A model at work under one set of options."""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor

from hierloss._calibration.promise import Rule
from hierloss._classifier.answers import Answers, as_frame
from hierloss._classifier.cases import Cases, cases_of, encode_within
from hierloss._classifier.familiarity import embed_with_signs
from hierloss._classifier.judge import Judge
from hierloss._core.hierarchy import tables_of
from hierloss._core.tensors import concatenated, to_cpu
from hierloss._data.corpus import UNCHECKED
from hierloss._data.labels import read_labels
from hierloss._data.records import Record
from hierloss._data.rows import count, given_labels
from hierloss._settings import check_answer_options
from hierloss._tables.table import Table
from hierloss.encoders._encoder import device_of, progress
from hierloss.encoders._views import Views

if TYPE_CHECKING:
    from hierloss._classifier.classifier import Classifier

CHUNK_ROWS = 4096  # rows that are embedded and answered at a time
APPROXIMATE = (
    "The promise of precision is approximate: it rests on models that were trained on a part of the rows. "
    "`hierloss calibrate` makes it exact, from audited rows."
)


class Job:
    """A model and the options of `Classifier.predict`, checked once, with which it answers any rows.

    `uses_within` says whether the rows will come with nodes to stay within.
    """

    def __init__(
        self,
        model: "Classifier",
        *,
        precision: float | None = None,
        confidence_level: float = 0.9,
        min_level: int = 1,
        leaves_only: bool = False,
        top_k: int = 0,
        non_answers: str | Sequence[str] = (),
        uses_within: bool = False,
    ) -> None:
        if model.columns.sets:
            raise ValueError(
                "this is a model of sets of labels, which only predicts, evaluates and calibrates"
            )
        check_answer_options(precision, confidence_level, top_k)
        self.model, self.judge = model, Judge(model.method, model.calibrator, model.memory)
        self.rule = model.calibrator.rule(
            precision, confidence_level, min_level, leaves_only, model.memory.unchecked
        )
        self._top_k = top_k and min(top_k, int(self.rule.deep_enough[tables_of(model.tree).labels].sum()))
        listed = [non_answers] if isinstance(non_answers, str) else non_answers
        self._columns = model.columns._replace(non_answers=[*model.columns.non_answers, *listed])
        if precision is not None and uses_within != model.memory.uses_within:
            use = "with" if uses_within else "without"
            warnings.warn(
                f"the promise of precision is not calibrated for use {use} --within, and may not hold; "
                f"run `hierloss calibrate` {use} it",
                stacklevel=3,
            )

    @property
    def notes(self) -> list[str]:
        """What whoever relies on the promise should know."""
        return [APPROXIMATE] if self.rule.precision and self.model.memory.approximate else []

    def within_nodes(self, source: Any, within: Any) -> Tensor | None:
        """The nodes that `within` names: a column of the table `source`, or a label for each row."""
        if within is None:
            return None
        sep = self.model.columns.sep
        if not isinstance(within, str):
            return encode_within(given_labels(within, "within", sep), self.model.tree)
        if isinstance(source, Table):
            return encode_within(read_labels(source, [within], sep), self.model.tree)
        if not (isinstance(source, pd.DataFrame) and within in source):
            raise ValueError(
                f"within is {within!r}; name a column of a DataFrame, or give a label for each row"
            )
        return self.within_nodes(source, source[within])

    def answer(self, inputs: Any, within: Tensor | None = None, *, branches: bool = False) -> Answers:
        if not self.model.calibrator.evidence:
            warnings.warn(f"this model has seen no coded rows, so {UNCHECKED}", stacklevel=3)
        chunks = self.cases(inputs, within)
        return concatenated([self.judge.answer(x, self.rule, self._top_k, branches=branches) for x in chunks])

    def frame(self, answers: Answers, *, reason: bool = False) -> pd.DataFrame:
        return as_frame(self.model.tree, answers, reason=reason)

    def cases(self, inputs: Any, within: Tensor | None = None, *, recall: bool = True) -> Iterator[Cases]:
        """Consecutive chunks, at least one, with their features on the device.

        Without `recall` the archive is left out.
        """
        model, rows = self.model, count(inputs)
        if within is not None and len(within) != rows:
            raise ValueError(f"within has {len(within):,} labels for {rows:,} rows")
        self._warn_of_unused_columns(inputs)
        with progress("Coding", rows, shown=rows > CHUNK_ROWS) as advance:
            for start in range(0, max(rows, 1), CHUNK_ROWS):
                chunk = inputs[start : start + CHUNK_ROWS]
                if rows:
                    features, signs = embed_with_signs(model.encoder, chunk, device_of(model.method))
                else:
                    features, signs = torch.zeros(0, model.method.in_features), torch.zeros(0, 3)
                archive = model.memory.archive if recall else None
                cases = cases_of(chunk, features, signs, self._columns, model.tree.root, archive)
                yield cases if within is None else cases._replace(within=within[start : start + CHUNK_ROWS])
                advance(len(features))

    def all_cases(self, inputs: Any, within: Tensor | None = None, *, recall: bool = True) -> Cases:
        """`cases` in one piece, on the CPU."""
        return concatenated([Cases(*to_cpu(chunk)) for chunk in self.cases(inputs, within, recall=recall)])

    def _warn_of_unused_columns(self, inputs: Any) -> None:
        """A few rows may well lack a value. If many all do, the column is probably written another way."""
        encoder = self.model.encoder
        if not (isinstance(encoder, Views) and encoder.columns):
            return
        if len(records := [row for row in inputs if isinstance(row, Record)]) >= 20:
            for name, known in zip(self._columns.others, encoder.columns.ever_known(records), strict=True):
                if not known:
                    message = f"every value of {name!r} is missing or was not trained on, so it adds nothing"
                    warnings.warn(message, stacklevel=1)


def expected_share(model: "Classifier", rule: Rule) -> float | None:
    """The share of the validation rows that `rule` does not flag, if the model knows it."""
    if rule.cut is None:
        usual = model.memory.usual
        return float(rule.acceptable[usual.nodes].double().mean()) if usual else None
    evidence = model.calibrator.evidence[1]
    return evidence.counts(rule)[0] / len(evidence.nodes)
