"""The two tasks: one label in a tree, and a set of labels in a graph.

A task holds all that differs between them once the labels are read: which methods fit, the figures that
judge answers, the decider, and how an answer is written.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.temperature import Batches, fit_method_scale
from hierloss._classifier.cases import Answers, Reason
from hierloss._classifier.decider import Decider
from hierloss._classifier.set_chances import SetChances, fit_set_platt, ranking_figures, true_among
from hierloss._classifier.set_decider import SetDecider
from hierloss._classifier.tree_decider import TreeDecider
from hierloss._core.chances import Chances
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.lineage import holds, lineage_of
from hierloss._core.shortlist import Scored
from hierloss._core.tensors import to_cpu
from hierloss._data.concordance import Revision
from hierloss._tables.spelling import quote, quote_all
from hierloss.methods import Cascade, Softmax
from hierloss.methods._keys import METHODS
from hierloss.methods._sets import SetMethod

RANKED = 5  # the likeliest labels of each row that `Task.score` needs
_HEADLINES = {
    "tree_distance": ("tree distance", ".3f"),
    "set_distance": ("set distance", ".3f"),
    "accuracy": ("exactly right", ".1%"),
    "top1_accuracy": ("likeliest label right", ".1%"),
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
    "ndcg_at_5": ("nDCG at 5", ".3f"),
}
_OF_ANSWERED = ("answered_correctness", "calibration_error", "listed_correctness")


class Constant(NamedTuple):
    """The best answer that is the same for all rows, and its mean distance."""

    answer: str
    distance: float


class SetErrors(NamedTuple):
    """Each row's distance; and for each node but the root, the rows that have it, miss it or add it."""

    distances: Tensor
    true: Tensor
    missed: Tensor
    added: Tensor


class Task(ABC):
    """What a row's label is. `tree` is the `Hierarchy` or the `LabelGraph`."""

    distance: ClassVar[str]  # the name of the figure that says how far the answers are from the truth
    decider: ClassVar[type[Decider]]
    methods: ClassVar[dict[str, Callable[..., Any]]]  # by their key in the settings
    compared: ClassVar[tuple[str, ...]]  # those that `hierloss compare` trains by default
    figures: ClassVar[tuple[str, ...]]  # the others that a table of several runs shows

    def __init__(self, tree: Any) -> None:
        self.tree = tree

    @abstractmethod
    def follows_probabilities(self, method: Any) -> bool:
        """Whether the method's answers do, so that the steadier Brier score can judge its epochs."""

    @abstractmethod
    def validate(self, method: Any, batches: Batches) -> dict[str, float]:
        """The figures of a method as it stands, with `brier`: the squared error of the nodes' probabilities.

        For probabilities of 0 and 1 that is the distance. It varies less from one sample of rows to the next.
        """

    @abstractmethod
    def truth_among(self, listed: Scored, target: Tensor) -> tuple[Tensor, Tensor]:
        """The `truth` for `fit_logit_weights`, and the mask of the rows that can be fitted to."""

    @abstractmethod
    def logit_scale(self, method: Any, batches: Batches) -> float:
        """The factor that makes one fold's logits comparable with another's."""

    @abstractmethod
    def distances(self, answers: Answers, target: Tensor) -> Tensor:
        """Each row's."""

    @abstractmethod
    def score(self, answers: Answers, target: Tensor, ranking: Tensor | None = None) -> dict[str, float]:
        """The figures of `evaluate`, from answers with the `RANKED` likeliest labels and `tally_ranking`."""

    @abstractmethod
    def score_carried(self, answers: Answers, revision: Revision, target: Tensor) -> dict[str, float]:
        """The figures of the answers of a model of an earlier edition of the labels."""

    @abstractmethod
    def constant(self, target: Tensor) -> Constant: ...

    def frame(self, answers: Answers, *, reason: bool, label_sep: str | None = None) -> pd.DataFrame:
        """The columns that `Classifier.predict` gives."""
        columns = self._columns(answers, label_sep)
        if reason:
            columns["reason"] = _texts([str(Reason(code)) for code in answers.reason.tolist()])
        for k, nodes in enumerate(answers.top_nodes.T, 1):
            columns[f"top{k}"] = _texts(self.tree.decode(nodes))
            columns[f"top{k}_confidence"] = _rounded(answers.top_confidence[:, k - 1])
            if self.tree.codes:
                columns[f"top{k}_code"] = _texts(self._codes(nodes))
        return pd.DataFrame(columns)

    @abstractmethod
    def _columns(self, answers: Answers, label_sep: str | None) -> dict[str, Any]: ...

    def _codes(self, nodes: Tensor) -> list[str]:
        codes, root = self.tree.codes, self.tree.root
        return ["" if node == root else codes[node] for node in nodes.tolist()]


class TreeTask(Task):
    """A row has one label in a tree, and its answer is one node."""

    distance, decider, methods = "tree_distance", TreeDecider, dict(METHODS)
    compared = ("cascade", "ova_cascade", "softmax", "flat_ova", "plug_in", "top_down")
    figures = ("accuracy", "top1_accuracy", "correctness", "mean_depth")

    def follows_probabilities(self, method: Any) -> bool:
        return isinstance(method, Cascade | Softmax)

    @torch.no_grad()
    def validate(self, method: Any, batches: Batches) -> dict[str, float]:
        from hierloss.metrics._trees import summarize  # slow to load, and `predict` needs none

        scale, brier, hits = self.logit_scale(method, batches), 0.0, 0
        for features, target in batches:
            chances = Chances.of(tables_of(self.tree, target.device), method.scored(features), scale)
            brier += float(chances.squared_errors(target).sum())
            hits += int((chances.classes_at(chances.p.argmax(1, keepdim=True))[:, 0] == target).sum())
        nodes = torch.cat([method.predict(features) for features, _ in batches])
        figures = summarize(self.tree, nodes, torch.cat([target for _, target in batches]))
        return figures | {"top1_accuracy": hits / len(nodes), "brier": brier / len(nodes)}

    def truth_among(self, listed: Scored, target: Tensor) -> tuple[Tensor, Tensor]:
        labels = tables_of(self.tree, target.device).labels
        places = listed.places(torch.searchsorted(labels, target.long()))
        return places, torch.isin(target, labels) & (places < listed.logits.shape[1])

    def logit_scale(self, method: Any, batches: Batches) -> float:
        return fit_method_scale(method, batches)

    def distances(self, answers: Answers, target: Tensor) -> Tensor:
        return self.tree.distance(answers.nodes, target)

    def score(self, answers: Answers, target: Tensor, ranking: Tensor | None = None) -> dict[str, float]:
        """The last three are of the answered rows: those that are not flagged for review."""
        from hierloss.metrics._trees import calibration_error, summarize

        answered, correct = ~answers.flagged, is_correct(self.tree, answers.nodes, target)
        return summarize(self.tree, answers.nodes, target) | {
            "top1_accuracy": _mean(answers.top_nodes[:, 0] == target),
            "answered": _mean(answered),
            "answered_correctness": _mean(correct[answered]),
            "calibration_error": calibration_error(answers.confidence[answered], correct[answered]),
        }

    def score_carried(self, answers: Answers, revision: Revision, target: Tensor) -> dict[str, float]:
        from hierloss.metrics._trees import summarize

        likeliest = {"top1_accuracy": _mean(revision.carry(answers.top_nodes[:, 0]) == target)}
        return summarize(self.tree, revision.carry(answers.nodes), target) | likeliest

    def constant(self, target: Tensor) -> Constant:
        """By Theorem 1 it is the deepest node above more than half of the rows."""
        uses = self.tree.ancestors[target].T
        nodes = uses.mode(1).values
        node = nodes[(uses == nodes[:, None]).float().mean(1) > 0.5][-1]
        name = quote(self.tree.names[int(node)]) if node != self.tree.root else "the root"
        return Constant(name, _mean(self.tree.distance(node.expand_as(target), target)))

    def _columns(self, answers: Answers, label_sep: str | None) -> dict[str, Any]:
        columns = {
            "prediction": _texts(self.tree.decode(answers.nodes)),
            "level": tables_of(self.tree).levels[answers.nodes].numpy(),
            "confidence": _rounded(answers.confidence),
            "review": answers.flagged.numpy(),
        }
        return columns | ({"code": _texts(self._codes(answers.nodes))} if self.tree.codes else {})


class SetTask(Task):
    """A row has a set of nodes that holds their ancestors, and so has its answer."""

    distance, decider = "set_distance", SetDecider
    methods: ClassVar = {
        "cascade": SetMethod,
        "ova_cascade": partial(SetMethod, hinge=True),
        "plug_in": SetMethod,
    }
    compared = tuple(methods)
    figures = ("micro_f1", "micro_auprc", "top1_accuracy", "ndcg_at_5")

    def follows_probabilities(self, method: Any) -> bool:
        return not method.options["hinge"]

    @torch.no_grad()
    def validate(self, method: Any, batches: Batches) -> dict[str, float]:
        """A shortlist's logits are calibrated first, since its `Matches` raise them all."""
        from hierloss.metrics._sets import ndcg

        slope, intercept = fit_set_platt(method, batches) if method.has_shortlist else (1, 0)
        errors, gains = torch.zeros(2), []
        for features, target in batches:
            target, *parts = to_cpu([target, *method.scored(features)])
            listed = Scored(*parts)
            chances = SetChances.of(self.tree, listed, (slope * listed.logits + intercept).sigmoid())
            p, truth = torch.stack([chances.p, chances.p > 0.5]), chances.are_true(self.tree, target)
            errors += (p * (p - 2 * truth) * self._lengths[chances.nodes]).sum((1, 2))
            errors += self._lengths[lineage_of(self.tree).closed(target)].sum()
            if not listed.is_whole:  # the likeliest labels come first
                gains.append(ndcg(true_among(self.tree, listed, target)[:, :RANKED], target.count_nonzero(1)))
        brier, distance = (errors / sum(len(target) for _, target in batches)).tolist()
        return {"set_distance": distance, "brier": brier} | (
            {"ndcg_at_5": _mean(torch.cat(gains))} if gains else {}
        )

    def truth_among(self, listed: Scored, target: Tensor) -> tuple[Tensor, Tensor]:
        return true_among(self.tree, listed, target), target[:, 0] >= 0

    def logit_scale(self, method: Any, batches: Batches) -> float:
        return 1.0

    def compare(self, labels: Tensor, target: Tensor) -> SetErrors:
        """How the sets of some answers' `labels` differ from those of the `target`."""
        lineage, counts, distances = (
            lineage_of(self.tree),
            torch.zeros(3, len(self.tree), dtype=torch.long),
            [],
        )
        for answer, truth in zip(*(map(lineage.closed, x.split(256)) for x in (labels, target)), strict=True):
            missed, added = truth * ~holds(answer, truth), answer * ~holds(truth, answer)
            for total, nodes in zip(counts, (truth, missed, added), strict=True):
                total.index_put_((nodes.flatten(),), torch.tensor(1), accumulate=True)
            distances.append(self._lengths[missed].sum(1) + self._lengths[added].sum(1))
        return SetErrors(torch.cat(distances), *counts[:, 1:])

    def distances(self, answers: Answers, target: Tensor) -> Tensor:
        return self.compare(answers.nodes, target).distances

    def score(self, answers: Answers, target: Tensor, ranking: Tensor | None = None) -> dict[str, float]:
        from hierloss.metrics._sets import ndcg

        hits, sizes = holds(target.long().sort().values, answers.top_nodes), target.count_nonzero(1)
        return {
            **self._summarize(answers.nodes, target),
            **({} if ranking is None else ranking_figures(ranking, self.tree)),
            "top1_accuracy": _mean(hits[:, 0]),
            "ndcg_at_5": _mean(ndcg(hits, sizes)),
            "recall_at_5": _mean(hits.sum(1) / sizes.clamp_min(1)),
            **self.score_listed(answers, target),
        }

    def score_listed(self, answers: Answers, target: Tensor) -> dict[str, float]:
        """The figures of the nodes that `predict` lists. Their correctness is that in the unflagged rows."""
        sets = map(lineage_of(self.tree).closed, target.split(256))
        shown, right = (
            answers.nodes != self.tree.root,
            torch.cat(list(map(holds, sets, answers.nodes.split(256)))),
        )
        return {
            "answered": _mean(~answers.flagged),
            "listed": _mean(shown.sum(1)),
            "listed_correctness": _mean(right[shown & ~answers.flagged[:, None]]),
        }

    def score_carried(self, answers: Answers, revision: Revision, target: Tensor) -> dict[str, float]:
        return self._summarize(revision.carry(answers.nodes), target)

    def constant(self, target: Tensor) -> Constant:
        shares = self.compare(target[:, :0], target).true / len(target)
        labels = self.tree.decode_sets(shares[None] > 0.5)[0]
        return Constant(
            quote_all(labels) or "no label", float(shares.minimum(1 - shares) @ self._lengths[1:])
        )

    def _summarize(self, labels: Tensor, target: Tensor) -> dict[str, float]:
        distances, true, missed, added = self.compare(labels, target)
        both, apart = 2.0 * (true - missed), missed + added
        return {
            "set_distance": _mean(distances),
            "accuracy": _mean(distances == 0),
            "micro_f1": float(both.sum() / (both + apart).sum().clamp_min(1)),
            "macro_f1": _mean(both / (both + apart).clamp_min(1)),
        }

    def _columns(self, answers: Answers, label_sep: str | None) -> dict[str, Any]:
        """Lists are joined by `label_sep`, unless a name, a code or a confidence holds it."""
        mark = next(mark for mark in (label_sep, "|", ";", "\t") if mark and mark not in self._written)
        shown = answers.nodes != self.tree.root
        ends = shown.sum(1).cumsum(0).tolist()

        def cells(items: list[str]) -> Any:
            return _texts([mark.join(items[start:end]) for start, end in pairwise([0, *ends])])

        columns = {
            "prediction": cells(self.tree.decode(answers.nodes[shown])),
            "confidence": cells([f"{p:.4f}" for p in answers.confidence[shown].tolist()]),
            "review": answers.flagged.numpy(),
        }
        return columns | ({"code": cells(self._codes(answers.nodes[shown]))} if self.tree.codes else {})

    @cached_property
    def _lengths(self) -> Tensor:
        return self.tree.lengths

    @cached_property
    def _written(self) -> str:
        return "\n".join(["0.5 ", *self.tree.decode(torch.arange(len(self.tree))), *(self.tree.codes or ())])


def task_of(tree: Any) -> Task:
    return TreeTask(tree) if isinstance(tree, Hierarchy) else SetTask(tree)


def score_table(title: str, scores: dict[str, float]) -> str:
    """The headline figures as text."""
    lines = [title]
    for key, (name, style) in _HEADLINES.items():
        if key in scores:
            value = format(scores[key], style) if scores["answered"] or key not in _OF_ANSWERED else "-"
            lines.append(f"{name:<26}{value:>11}")
    return "\n".join(lines)


def _mean(values: Tensor) -> float:
    """1 for none, as no answer is wrong where none is given."""
    return float(values.double().mean()) if values.numel() else 1.0


def _texts(values: list[str]) -> Any:
    return values or pd.Series([], dtype=str)


def _rounded(confidence: Tensor) -> np.ndarray:
    return confidence.numpy().astype(float).round(4)
