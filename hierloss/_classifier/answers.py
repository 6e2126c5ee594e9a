"""Features into answers, and answers into a table or into scores."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from hierloss._calibration.calibrator import Calibrator, is_correct
from hierloss._calibration.promise import Rule
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss.encoders._encoder import device_of
from hierloss.methods import Method

_HEADLINES = {
    "tree_distance": ("tree distance", ".3f"),
    "accuracy": ("exactly right", ".1%"),
    "answered": ("answered", ".1%"),
    "answered_correctness": ("correct, of those answered", ".1%"),
    "mean_depth": ("mean level", ".2f"),
    "f1": ("hierarchical F1", ".3f"),
    "calibration_error": ("calibration error", ".3f"),
}
_OF_ANSWERED = ("answered_correctness", "calibration_error")


class Answers(NamedTuple):
    """A node for each row and its confidence, NaN for the root; the same for the k likeliest labels."""

    nodes: Tensor
    confidence: Tensor
    top_nodes: Tensor
    top_confidence: Tensor


def in_batches(method: Method, *columns: Tensor) -> Sequence[tuple[Tensor, ...]]:
    """Rows on the method's device, in batches whose scores take little memory."""
    rows = min(1024, max(16, 2**24 // method.tree.num_scores))
    return list(zip(*(column.to(device_of(method)).split(rows) for column in columns), strict=True))


def own_answers(method: Method, calibrator: Calibrator, features: Tensor) -> Tensor:
    """The method's answers; or its likeliest labels, if no validation rows have shown how far to back off."""
    if calibrator.evidence:
        return method.predict(features)
    return tables_of(method.tree, features.device).labels[method.label_logits(features).argmax(1)]


@torch.no_grad()
def answer(method: Method, calibrator: Calibrator, features: Tensor, rule: Rule, top_k: int = 0) -> Answers:
    """The answers by `rule`, and the `top_k` likeliest of the labels that it would not flag."""
    labels = tables_of(method.tree, device_of(method)).labels
    candidates = rule.acceptable.to(labels.device)[labels].nonzero()[:, 0]
    parts = []
    for (batch,) in in_batches(method, features):
        p, mass = calibrator.masses(method.label_logits(batch))
        if rule.cut is None:
            nodes = own_answers(method, calibrator, batch)
        else:
            nodes = calibrator.chains(p, mass).answer(rule.cut)
        confidence = calibrator.platt_scaled(mass.gather(1, nodes[:, None])[:, 0]).masked_fill(
            nodes == 0, torch.nan
        )
        top = p[:, candidates].topk(min(top_k, len(candidates)))
        shares = calibrator.platt_scaled(top.values)
        room = 1 - (shares.cumsum(1) - shares)  # labels exclude each other, so these must not add up past 1
        part = nodes, confidence, labels[candidates[top.indices]], torch.minimum(shares, room).clamp_min(0)
        parts.append([column.cpu() for column in part])
    return Answers(*map(torch.cat, zip(*parts, strict=True)))


def as_frame(tree: Hierarchy, answers: Answers, rule: Rule) -> pd.DataFrame:
    """The columns that `Classifier.predict` gives."""

    def code_column(name: str, nodes: Tensor) -> dict[str, pd.Series]:
        if not (codes := tree.codes):
            return {}
        return {name: pd.Series([codes[node] if node else "" for node in nodes.tolist()], dtype=str)}

    columns = {
        "prediction": pd.Series(tree.decode(answers.nodes), dtype=str),
        "level": tree.levels[answers.nodes].numpy(),
        "confidence": answers.confidence.double().numpy().round(4),
        "review": ~rule.acceptable[answers.nodes].numpy(),
        **code_column("code", answers.nodes),
    }
    for k, nodes in enumerate(answers.top_nodes.T):
        columns[f"top{k + 1}"] = pd.Series(tree.decode(nodes), dtype=str)
        columns[f"top{k + 1}_confidence"] = answers.top_confidence[:, k].double().numpy().round(4)
        columns |= code_column(f"top{k + 1}_code", nodes)
    return pd.DataFrame(columns)


def score(tree: Hierarchy, answers: Answers, target: Tensor, rule: Rule) -> dict[str, float]:
    """The metrics over all rows, and three more of the answered rows: those not flagged for review."""
    from hierloss.metrics._summary import (
        calibration_error,
        summarize,
    )  # slow to load, and `predict` needs none

    answered, correct = rule.acceptable[answers.nodes], is_correct(tree, answers.nodes, target)
    return summarize(tree, answers.nodes, target) | {
        "answered": float(answered.double().mean()),
        "answered_correctness": float(correct[answered].double().mean()) if answered.any() else 1.0,
        "calibration_error": calibration_error(answers.confidence[answered], correct[answered]),
    }


def score_table(title: str, scores: dict[str, float]) -> str:
    """The headline figures as text."""
    lines = [title]
    for key, (name, style) in _HEADLINES.items():
        value = format(scores[key], style) if scores["answered"] or key not in _OF_ANSWERED else "-"
        lines.append(f"{name:<26}{value:>11}")
    return "\n".join(lines)
