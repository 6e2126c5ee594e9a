"""A trained model whose answers are sets of labels."""

import warnings
from collections.abc import Iterator
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.calibrator import fit_platt
from hierloss._calibration.promise import listed, promised_cut, tally_sets
from hierloss._classifier.calibrating import check_unseen
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.job import CHUNK_ROWS
from hierloss._classifier.memory import Memory
from hierloss._core.graph import LabelGraph
from hierloss._core.tables import filled
from hierloss._data.columns import Columns, refuse_for_sets
from hierloss._data.rows import Rows, count, given_inputs, take_inputs
from hierloss._data.sets import SetReader
from hierloss._data.splits import row_keys, were_trained_on
from hierloss._settings import check_answer_options
from hierloss.encoders import Encoder
from hierloss.encoders._encoder import device_of
from hierloss.methods._sets import SetMethod

_AT_ONCE = 2**22  # pairs of a row and a node
_ABOVE_HALF = 0.5 + 2**-24


class SetCalibration(NamedTuple):
    """Platt scaling of all nodes' log-odds, and `tally_sets` of the rows that fitted it and of others."""

    platt: Tensor
    guide: Tensor
    held_out: Tensor

    @staticmethod
    def of(edges: Tensor, tuning: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor]) -> "SetCalibration":
        """Each pair is some rows' log-odds and their true sets."""
        step = 1 + 4 * tuning[0].numel() // _AT_ONCE
        platt = fit_platt(tuning[0][::step].flatten(), tuning[1][::step].flatten(), pull=0.5).float()
        tallies = (tally_sets(_scaled(logits, platt), truth, edges) for logits, truth in (tuning, held_out))
        return SetCalibration(platt, *tallies)

    def probabilities(self, logits: Tensor) -> Tensor:
        return _scaled(logits, self.platt)

    def cut(self, precision: float | None = None, confidence_level: float = 0.9) -> float:
        """The probability that a node must reach to be in an answer."""
        check_answer_options(precision, confidence_level)
        if precision is None:
            return _ABOVE_HALF
        return promised_cut(self.guide, self.held_out, precision, confidence_level)


class SetClassifier(Classifier):
    """The `Classifier` of a run with `data.label_sep` or `data.graph`. Its `tree` is a `LabelGraph`."""

    method: Any

    def __init__(
        self,
        encoder: Encoder,
        method: SetMethod,
        calibration: SetCalibration,
        columns: Columns,
        trained_on: Tensor,
        memory: Memory,
    ) -> None:
        self.encoder, self.method, self.calibration = encoder.eval(), method.eval(), calibration
        self.columns, self.trained_on, self.memory, self.metrics = columns, trained_on, memory, {}

    @property
    def tree(self) -> Any:
        return self.method.tree

    def predict(
        self, texts: Any, *, precision: float | None = None, confidence_level: float = 0.9, **others: Any
    ) -> pd.DataFrame:
        """A row for each text: `prediction`, `confidence` and, if there are codes, `code`; and `review`.

        The first three list the most specific nodes, the likeliest first, joined by a separator.
        """
        refuse_for_sets(others)
        cut, graph, sep = self.calibration.cut(precision, confidence_level), self.tree, self._separator
        rows: list[list[tuple[float, int]]] = []
        for p in self._probabilities(given_inputs(texts, self.columns)):
            for row, mask in zip(p, listed(p, graph.edges, cut), strict=True):
                nodes = mask.nonzero()[:, 0]
                rows.append(sorted(zip((-row[nodes]).tolist(), (nodes + 1).tolist(), strict=True)))
        columns = {
            "prediction": [graph.decode([node for _, node in row]) for row in rows],
            "confidence": [[f"{-p:.4f}" for p, _ in row] for row in rows],
            **({"code": [[graph.codes[node] for _, node in row] for row in rows]} if graph.codes else {}),
        }
        result = pd.DataFrame(
            {name: pd.Series(list(map(sep.join, x)), dtype=str) for name, x in columns.items()}
        )
        result.insert(2, "review", np.array([not row for row in rows], bool))
        return result.set_axis(texts.index) if isinstance(texts, pd.Series | pd.DataFrame) else result

    def probabilities(self, texts: Any) -> np.ndarray:
        """`[rows, len(tree)]`: the probability that each node is in the set. The root has 1."""
        return F.pad(
            torch.cat(list(self._probabilities(given_inputs(texts, self.columns)))), (1, 0), value=1
        ).numpy()

    def evaluate(
        self,
        table: Any,
        *,
        text: Any = None,
        label: Any = None,
        labels_file: Any = None,
        precision: float | None = None,
        confidence_level: float = 0.9,
        **others: Any,
    ) -> dict[str, float]:
        refuse_for_sets(others)
        cut, (rows, truth) = (
            self.calibration.cut(precision, confidence_level),
            self._sets_of(table, text, label, labels_file),
        )
        return score_sets(self.tree, torch.cat(list(self._probabilities(rows.inputs))), truth, cut)

    def calibrate(
        self, table: Any, *, text: Any = None, label: Any = None, labels_file: Any = None, **others: Any
    ) -> "SetClassifier":
        """A copy that is calibrated on a third of the audited rows, and whose promise rests on the others."""
        refuse_for_sets(others)
        rows, truth = self._sets_of(table, text, label, labels_file)
        keys = row_keys(rows.inputs, as_text=self.columns.kind == "text")
        check_unseen(were_trained_on(rows.inputs, keys, self.trained_on), rows.table.file)
        order = np.random.default_rng(0).permutation(np.flatnonzero(~self._empty(rows.inputs)))
        if len(order) < 3:
            raise ValueError(
                f"calibrating needs at least 3 rows, and hundreds to be of use; got {len(order)}"
            )
        if len(order) < 300:
            warnings.warn(
                f"only {len(order) // 3} audited rows calibrate, so the answers will be rough", stacklevel=2
            )
        parts = np.split(order, [len(order) // 3])
        tuning, held_out = (
            (logits_of(self.method, self.encoder.embed(take_inputs(rows.inputs, x))), truth[x]) for x in parts
        )
        model = copy(self)
        model.memory = Memory()
        model.calibration = SetCalibration.of(self.tree.edges, tuning, held_out)
        return model

    def export(self, file: Any, *, top_k: int = 0) -> NoReturn:
        raise ValueError("a model of sets of labels cannot be exported")

    @cached_property
    def _separator(self) -> str:
        """That of the training labels, unless a name, a code or a confidence holds it."""
        written = "0.5 " + "\n".join(
            [*self.tree.decode(torch.arange(len(self.tree))), *(self.tree.codes or ())]
        )
        return next(mark for mark in (self.columns.label_sep, "|", ";", "\t") if mark and mark not in written)

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return self.method.state_dict(), self.calibration._asdict() | self.memory.state()

    def _sets_of(self, table: Any, text: Any, label: Any, labels_file: Any) -> tuple[Rows, Tensor]:
        rows = self._read(table, text, label, labels_file)
        assert rows.labels is not None
        reader = SetReader(self.tree, self.columns)
        reader.check(rows.labels)[0].refuse(can_list=False)
        return rows, filled(reader.read(rows.labels), len(self.tree))

    def _empty(self, inputs: Any) -> np.ndarray:
        """The mask of the rows without a text, or without any feature."""
        if self.columns.kind == "text":
            return np.array([not text for text in inputs], bool)
        is_table = self.columns.allows_gaps and isinstance(inputs, np.ndarray) and inputs.ndim == 2
        return np.isnan(inputs).all(1) if is_table else np.zeros(count(inputs), bool)

    def _probabilities(self, inputs: Any) -> Iterator[Tensor]:
        """Of consecutive chunks, at least one; NaN for a row without any input."""
        yield torch.zeros(0, len(self.tree) - 1)
        size = min(CHUNK_ROWS, max(1, 4 * _AT_ONCE // len(self.tree)))
        for start in range(0, count(inputs), size):
            chunk = inputs[start : start + size]
            empty = torch.from_numpy(self._empty(chunk))
            yield self.calibration.probabilities(
                logits_of(self.method, self.encoder.embed(chunk, device_of(self.method)))
            ).masked_fill(empty[:, None], torch.nan)


def score_sets(graph: LabelGraph, p: Tensor, truth: Tensor, cut: float) -> dict[str, float]:
    """The figures of `evaluate`. A row of NaN answers with the empty set."""
    from hierloss import metrics  # slow to load, and `predict` needs none

    p = p.nan_to_num(0)
    answers = p >= cut
    figures = {
        "set_distance": metrics.SetDistance(graph)(answers, truth),
        "accuracy": (answers == truth).all(1).double().mean(),
        "micro_f1": metrics.SetF1(graph)(answers, truth),
        "macro_f1": metrics.SetF1(graph, average="macro")(answers, truth),
        "micro_auprc": metrics.MicroAveragePrecision(graph)(p, truth),
        **{f"precision_at_{k}": metrics.PrecisionAtK(graph, k=k)(p, truth) for k in (1, 5) if k < len(graph)},
    }
    return {name: float(value) for name, value in figures.items()} | score_listed(graph, p, truth, cut)


def score_listed(graph: LabelGraph, p: Tensor, truth: Tensor, cut: float) -> dict[str, float]:
    """Those of them that are about the nodes that `predict` lists."""
    shown = listed(p, graph.edges, cut)
    return {
        "answered": float(shown.any(1).double().mean()),
        "listed": float(shown.sum(1).double().mean()),
        "listed_correctness": float(truth[shown].double().mean()) if shown.any() else 1.0,
    }


@torch.no_grad()
def logits_of(method: SetMethod, features: Tensor) -> Tensor:
    """The log-odds of each node but the root, on the CPU."""
    batches = features.split(max(1, _AT_ONCE // len(method.tree)))
    return torch.cat([method.label_logits(x.to(device_of(method))).float().cpu() for x in batches])


def _scaled(logits: Tensor, platt: Tensor) -> Tensor:
    return (platt[0] * logits + platt[1]).sigmoid()
