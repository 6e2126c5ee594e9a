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
from torch.nn import functional as F

from hierloss._calibration.calibrator import Batches, is_correct
from hierloss._calibration.temperature import fit_logit_scale, fit_logit_weights
from hierloss._classifier.cases import Answers, Reason
from hierloss._classifier.decider import Decider
from hierloss._classifier.set_decider import SetDecider, labels_of
from hierloss._classifier.tree_decider import TreeDecider
from hierloss._core.decoder import subtree_probabilities
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import filled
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
    def weigh_views(self, logits: Tensor, target: Tensor) -> Tensor:
        """A weight for each view, so that the sum of their logits `[views, rows, …]` fits the target best."""

    @abstractmethod
    def logit_scale(self, method: Any, batches: Batches) -> float:
        """The factor that makes one fold's logits comparable with another's."""

    @abstractmethod
    def distances(self, answers: Answers, target: Tensor) -> Tensor:
        """Each row's. These answers, and those of the next two methods, must have their probabilities."""

    @abstractmethod
    def score(self, answers: Answers, target: Tensor) -> dict[str, float]:
        """The figures of `evaluate`, for answers that have the `RANKED` likeliest labels."""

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
            tables, logits = tables_of(self.tree, target.device), method.label_logits(features).float()
            mass = subtree_probabilities((scale * logits).softmax(1), tables.labels, tables)
            errors = mass - torch.zeros_like(mass).scatter_(1, tables.ancestors[target], 1.0)
            brier += float(errors.square().sum(0).cpu() @ self.tree.lengths)
            hits += int((tables.labels[logits.argmax(1)] == target).sum())
        nodes = torch.cat([method.predict(features) for features, _ in batches])
        figures = summarize(self.tree, nodes, torch.cat([target for _, target in batches]))
        return figures | {"top1_accuracy": hits / len(nodes), "brier": brier / len(nodes)}

    def weigh_views(self, logits: Tensor, target: Tensor) -> Tensor:
        return fit_logit_weights(self.tree.labels, logits, target)

    def logit_scale(self, method: Any, batches: Batches) -> float:
        return fit_logit_scale(self.tree.labels, method.label_logits, batches)

    def distances(self, answers: Answers, target: Tensor) -> Tensor:
        return self.tree.distance(answers.nodes, target)

    def score(self, answers: Answers, target: Tensor) -> dict[str, float]:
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
        errors = torch.zeros(2, len(self.tree) - 1)
        for features, target in batches:
            logits = method.label_logits(features).float()
            both = [(logits.sigmoid() - target).square(), ((logits > 0) != target).float()]
            errors += torch.stack(both).sum(1).cpu()
        brier, distance = (errors @ self._weights / sum(len(target) for _, target in batches)).tolist()
        return {"set_distance": distance, "brier": brier}

    def weigh_views(self, logits: Tensor, target: Tensor) -> Tensor:
        """They add up to 1, since each view's log-odds hold a node's frequency. Tenths are fine enough."""
        if len(logits) == 1:
            return torch.ones(1)
        shares = torch.arange(1, 10) / 10
        mixes = (logits[1].lerp(logits[0], share) for share in shares)
        losses = torch.stack([F.binary_cross_entropy_with_logits(mix, target.float()) for mix in mixes])
        return torch.stack([shares[losses.argmin()], 1 - shares[losses.argmin()]])

    def logit_scale(self, method: Any, batches: Batches) -> float:
        return 1.0

    def members(self, answers: Answers) -> Tensor:
        """The mask `[rows, n - 1]` of the nodes that are listed, and of their ancestors."""
        least = F.pad(answers.confidence, (0, 1), value=torch.nan).nan_to_num(torch.inf).amin(1, keepdim=True)
        return answers.probabilities >= least

    def distances(self, answers: Answers, target: Tensor) -> Tensor:
        return (self.members(answers) != target).float() @ self._weights

    def score(self, answers: Answers, target: Tensor) -> dict[str, float]:
        from hierloss import metrics
        from hierloss.metrics._sets import ndcg

        graph, p, truth = self.tree, answers.probabilities, target > 0
        ranked: dict[str, Any] = {"micro_auprc": metrics.MicroAveragePrecision(graph)}
        ranked |= {f"precision_at_{k}": metrics.PrecisionAtK(graph, k=k) for k in (1, 5) if k < len(graph)}
        labels = F.pad(labels_of(truth, graph.edges), (1, 0))
        hits, sizes = labels.gather(1, answers.top_nodes), labels.sum(1)
        return {
            **self._summarize(self.members(answers), truth),
            **{name: float(metric(p, truth)) for name, metric in ranked.items()},
            "top1_accuracy": _mean(hits[:, 0]),
            "ndcg_at_5": _mean(ndcg(hits, sizes)),
            "recall_at_5": _mean(hits.sum(1) / sizes.clamp_min(1)),
            **self.score_listed(answers, target),
        }

    def score_listed(self, answers: Answers, target: Tensor) -> dict[str, float]:
        """The figures of the nodes that `predict` lists. Their correctness is that in the unflagged rows."""
        shown, right = answers.nodes != self.tree.root, F.pad(target, (1, 0)).gather(1, answers.nodes)
        return {
            "answered": _mean(~answers.flagged),
            "listed": _mean(shown.sum(1)),
            "listed_correctness": _mean(right[shown & ~answers.flagged[:, None]]),
        }

    def score_carried(self, answers: Answers, revision: Revision, target: Tensor) -> dict[str, float]:
        sets = [self.tree.with_ancestors(nodes) for nodes in revision.carry(answers.nodes).tolist()]
        return self._summarize(filled(sets, len(self.tree)) > 0, target > 0)

    def constant(self, target: Tensor) -> Constant:
        shares = target.float().mean(0)
        labels = self.tree.decode_sets(shares[None] > 0.5)[0]
        return Constant(quote_all(labels) or "no label", float(shares.minimum(1 - shares) @ self._weights))

    def _summarize(self, sets: Tensor, truth: Tensor) -> dict[str, float]:
        from hierloss import metrics

        return {
            "set_distance": float(metrics.SetDistance(self.tree)(sets, truth)),
            "accuracy": _mean((sets == truth).all(1)),
            "micro_f1": float(metrics.SetF1(self.tree)(sets, truth)),
            "macro_f1": float(metrics.SetF1(self.tree, average="macro")(sets, truth)),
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
    def _weights(self) -> Tensor:
        return self.tree.lengths[1:]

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
