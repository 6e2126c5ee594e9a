"""What a run hands to the report, and its answers sorted into the counts and examples that the page shows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from scipy.stats import binomtest
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._core.tables import common_level
from hierloss.metrics._trees import calibration_error, confidence_bins

_EXAMPLES, _BRANCHES = 10, 50
_RELIABILITY_BINS = 10


class OperatingPoint(NamedTuple):
    """What one rule for backing off gives on a set of rows."""

    coverage: float  # the share of the rows that are answered
    correctness: float  # among the answered rows; not read where there are none
    mean_level: float  # over all rows, an unanswered one being 0


class Coded(NamedTuple):
    """What asking for one precision and one depth gives on a set of rows."""

    share: float | None  # of the rows that are not flagged; None where the model refuses
    correctness: float | None  # among those, if there are any
    hindsight: float  # the largest share that any cut would have given at that precision


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A trained model's results on one split."""

    tree: Hierarchy
    method: str
    encoder: str
    split: str  # "test" or "validation"
    rows: dict[str, int]  # of every split
    notes: Sequence[str] = ()  # what the user should know about them
    reading: str = ""  # how the taxonomy file was read
    target: Tensor
    prediction: Tensor
    confidence: Tensor  # NaN where the prediction is the root
    texts: Sequence[str] | None  # None for numeric data
    history: list[dict[str, float]]  # "epoch" from 1, "train/loss" and "val/tree_distance"
    best_epoch: int
    folds: bool = False  # whether the history is that of a fold
    tradeoff: list[OperatingPoint]  # from strict to loose
    promises: dict[float, OperatingPoint | None]  # by `--precision`; None where the model refuses it
    coded: dict[int | None, dict[float, Coded]] = field(default_factory=dict)  # by level, None for full codes
    places: Sequence[tuple[str, int]] | None = None  # each row's file and line
    constant: tuple[str, float] | None = None  # the best constant answer, and its distance
    earlier: dict[str, float] = field(default_factory=dict)  # the metrics of the model that it started from
    changes: dict[str, list[str]] = field(default_factory=dict)  # in the taxonomy, by their kind


class Level(NamedTuple):
    """The rows whose label is at least this deep, by what the answer had done down to here."""

    level: int
    nodes: int
    rows: int
    right: int
    stopped: int
    wrong: int


class Branch(NamedTuple):
    """The rows whose label is under one node of level 1."""

    node: int
    rows: int
    exact: int
    short: int  # broader or unanswered
    wrong: int
    distance: float


class Confusion(NamedTuple):
    """Rows that belong under one child of `parent` and were put under another."""

    parent: int
    truth: int
    answer: int
    mistakes: int
    rows: int


class Mistake(NamedTuple):
    """A wrong answer, whose path leaves the truth's at `fork`."""

    row: int
    text: str | None
    fork: int
    truth: int
    answer: int
    distance: float
    confidence: float


class Bin(NamedTuple):
    """Answers of similar confidence."""

    rows: int
    confidence: float
    correctness: float
    low: float
    high: float


class Outcomes:
    """Every row is exact, broader, unanswered or wrong; the first two are correct."""

    def __init__(self, findings: Findings) -> None:
        self._tree, self._texts, self._tables = findings.tree, findings.texts, tables_of(findings.tree)
        self._target, self._answer = findings.target.cpu().long(), findings.prediction.cpu().long()
        self._distance = self._tree.distance(self._answer, self._target)
        self._shared = common_level(self._tables.ancestors, self._tables.levels, self._answer, self._target)
        self._true_level, answer_level = self._tables.levels[self._target], self._tables.levels[self._answer]
        self._wrong = answer_level > self._shared
        self._confidence = findings.confidence.detach().cpu().masked_fill(answer_level == 0, torch.nan)

        self.rows, self.answered = len(self._target), int((answer_level > 0).sum())
        self.wrong, self.unanswered = int(self._wrong.sum()), self.rows - self.answered
        self.exact = int(((self._answer == self._target) & (answer_level > 0)).sum())
        self.correct = self.answered - self.wrong
        self.broader = self.correct - self.exact
        self.mean_level, self.mean_true_level, self.distance, self.root_distance = (
            float(values.double().mean())
            for values in (
                answer_level,
                self._true_level,
                self._distance,
                self._tree.distance(torch.tensor(self._tree.root), self._target),
            )
        )
        self.calibration_error = calibration_error(self._confidence, ~self._wrong)

    def levels(self) -> list[Level]:
        """One entry for each level that some row's label reaches."""
        found = []
        for j in range(1, int(self._true_level.max()) + 1):
            rows, right = self._true_level >= j, self._shared >= j
            missed = rows & ~right
            counts = [int(mask.sum()) for mask in (rows, right, missed & ~self._wrong, missed & self._wrong)]
            found.append(Level(j, self._tree.level_starts[j + 1] - self._tree.level_starts[j], *counts))
        return found

    def branches(self) -> list[Branch]:
        """The branches with the most rows."""
        tops, found = self._tables.ancestors[self._target, 1], []
        for node, rows in Counter(tops[tops != self._tree.root].tolist()).most_common(_BRANCHES):
            own = tops == node
            exact, wrong = int((self._answer == self._target)[own].sum()), int(self._wrong[own].sum())
            found.append(
                Branch(node, rows, exact, rows - exact - wrong, wrong, float(self._distance[own].mean()))
            )
        return found

    def confusions(self) -> list[Confusion]:
        """The commonest wrong turns. Where the answer runs on below the truth, `truth` is `parent`."""
        ancestors, fork = self._tables.ancestors, self._shared[self._wrong]
        target, answer = self._target[self._wrong], self._answer[self._wrong]
        turns = torch.stack(
            [ancestors[target, fork], ancestors[target, fork + 1], ancestors[answer, fork + 1]]
        )
        found = []
        for (parent, truth, taken), mistakes in Counter(map(tuple, turns.T.tolist())).most_common(_EXAMPLES):
            rows = ancestors[self._target, self._tables.levels[taken]] == truth
            found.append(Confusion(parent, truth, taken, mistakes, int(rows.sum())))
        return sorted(found, key=lambda confusion: (-confusion.mistakes, confusion.rows))

    def mistakes(self) -> list[Mistake]:
        """The wrong answers farthest from the truth, and among equals the most confident."""
        rows = self._wrong.nonzero()[:, 0]
        for key in (self._confidence.nan_to_num(0), self._distance):
            rows = rows[key[rows].argsort(descending=True, stable=True)]
        return [
            Mistake(
                row=row + 1,
                text=None if self._texts is None else self._texts[row],
                fork=int(self._tables.ancestors[self._target[row], self._shared[row]]),
                truth=int(self._target[row]),
                answer=int(self._answer[row]),
                distance=float(self._distance[row]),
                confidence=float(self._confidence[row]),
            )
            for row in rows[:_EXAMPLES].tolist()
        ]

    def reliability(self) -> list[Bin]:
        """The answers by tenths of confidence."""
        bins = confidence_bins(self._confidence, ~self._wrong, _RELIABILITY_BINS).T.tolist()
        return [
            Bin(int(rows), stated / rows, right / rows, *likely_range(int(right), int(rows)))
            for rows, stated, right in bins
            if rows
        ]


def likely_range(hits: int, rows: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""
    low, high = binomtest(hits, rows).proportion_ci(method="wilson")
    return float(low), float(high)
