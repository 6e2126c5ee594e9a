"""Answers as a table, and as scores."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._classifier.cases import Reason
from hierloss._core.hierarchy import Hierarchy, tables_of

_HEADLINES = {
    "tree_distance": ("tree distance", ".3f"),
    "set_distance": ("set distance", ".3f"),
    "accuracy": ("exactly right", ".1%"),
    "answered": ("answered", ".1%"),
    "answered_correctness": ("correct, of those answered", ".1%"),
    "mean_depth": ("mean level", ".2f"),
    "f1": ("hierarchical F1", ".3f"),
    "calibration_error": ("calibration error", ".3f"),
    "listed": ("labels listed in a row", ".2f"),
    "listed_correctness": ("right, of those listed", ".1%"),
    "micro_f1": ("micro F1", ".3f"),
    "macro_f1": ("macro F1", ".3f"),
    "micro_auprc": ("micro AU(PRC)", ".3f"),
}
_OF_ANSWERED = ("answered_correctness", "calibration_error", "listed_correctness")


class Answers(NamedTuple):
    """What a model says of some rows, as tensors with an entry for each."""

    nodes: Tensor
    confidence: Tensor  # NaN for the root
    reason: Tensor  # a `Reason`
    top_nodes: Tensor  # [rows, k]: the likeliest labels
    top_confidence: Tensor
    sureness: Tensor  # the probability of the likeliest label
    branches: Tensor  # if asked for, the probability of exactly the root, and of each node of level 1

    @property
    def flagged(self) -> Tensor:
        return self.reason >= Reason.UNSURE


def as_frame(tree: Hierarchy, answers: Answers, *, reason: bool) -> pd.DataFrame:
    """The columns that `Classifier.predict` gives."""

    def texts(values: list[str]) -> Any:
        return values or pd.Series([], dtype=str)

    def code_column(name: str, nodes: Tensor) -> dict[str, Any]:
        if not (codes := tree.codes):
            return {}
        return {name: texts(["" if node == tree.root else codes[node] for node in nodes.tolist()])}

    def rounded(confidence: Tensor) -> np.ndarray:
        return confidence.numpy().astype(float).round(4)

    columns = {
        "prediction": texts(tree.decode(answers.nodes)),
        "level": tables_of(tree).levels[answers.nodes].numpy(),
        "confidence": rounded(answers.confidence),
        "review": answers.flagged.numpy(),
        **code_column("code", answers.nodes),
    }
    if reason:
        columns["reason"] = texts([str(Reason(code)) for code in answers.reason.tolist()])
    for k, nodes in enumerate(answers.top_nodes.T):
        columns[f"top{k + 1}"] = texts(tree.decode(nodes))
        columns[f"top{k + 1}_confidence"] = rounded(answers.top_confidence[:, k])
        columns |= code_column(f"top{k + 1}_code", nodes)
    return pd.DataFrame(columns)


def score(tree: Hierarchy, answers: Answers, target: Tensor) -> dict[str, float]:
    """The metrics over all rows, and three more of the answered rows: those not flagged for review."""
    from hierloss.metrics._answers import calibration_error, summarize  # slow to load

    answered, correct = ~answers.flagged, is_correct(tree, answers.nodes, target)
    return summarize(tree, answers.nodes, target) | {
        "answered": float(answered.double().mean()),
        "answered_correctness": float(correct[answered].double().mean()) if answered.any() else 1.0,
        "calibration_error": calibration_error(answers.confidence[answered], correct[answered]),
    }


def score_table(title: str, scores: dict[str, float]) -> str:
    """The headline figures as text."""
    lines = [title]
    for key, (name, style) in _HEADLINES.items():
        if key not in scores:
            continue
        value = format(scores[key], style) if scores["answered"] or key not in _OF_ANSWERED else "-"
        lines.append(f"{name:<26}{value:>11}")
    return "\n".join(lines)
