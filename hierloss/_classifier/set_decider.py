"""The decider for sets of labels."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.calibrator import fit_platt
from hierloss._calibration.promise import listed, promised_cut, tally_sets
from hierloss._classifier.archive import Archive
from hierloss._classifier.cases import Answers, Cases, Reason, in_batches
from hierloss._classifier.decider import Decider, Familiarity, LabelFits, Unseen
from hierloss._core.tables import highest_children
from hierloss._core.tensors import concatenated, taken, to_cpu
from hierloss._data.corpus import Corpus
from hierloss._settings import AnswerOptions

_ABOVE_HALF = 0.5 + 2**-24
_PLATT_PAIRS = 2**20  # of a row and a node; two numbers need no more


@dataclass(kw_only=True)
class SetDecider(Decider):
    """Answers with every node whose probability is above ½ or, for a precision, above a higher cut.

    The *labels* of a set are its most specific nodes, without the ancestors that they imply.
    """

    label_shares: Tensor  # [n - 1]: of the training rows that have a node, the share in which it is a label
    platt: Tensor = field(default_factory=lambda: torch.tensor([1.0, 0.0]))  # for all nodes' log-odds
    # `tally_sets` of the rows that fitted that, of others, and of any test rows:
    guide: Tensor = field(default_factory=lambda: torch.zeros(0))
    held_out: Tensor = field(default_factory=lambda: torch.zeros(0))
    test: Tensor = field(default_factory=lambda: torch.zeros(0))

    _TENSORS = ("label_shares", "platt", "guide", "held_out", "test")

    @classmethod
    def untuned(cls, method: Any, corpus: Corpus, earlier: Archive | None = None) -> Self:
        train, edges = corpus.splits["train"], corpus.tree.edges
        numbers, rows = train.target[train.places[:, 0] >= 0].unique(return_counts=True)
        as_label, as_member = torch.zeros(2, len(corpus.tree) - 1)
        for some, uses in zip(numbers.split(256), rows.float().split(256), strict=True):
            sets = corpus.truth(some).float()
            as_label += uses @ labels_of(sets, edges).float()
            as_member += uses @ sets
        is_leaf = highest_children(torch.ones(1, len(as_label)), edges)[0] == 0
        return cls(method=method, label_shares=(as_label / as_member.clamp_min(1)).masked_fill(is_leaf, 1))

    def fit(self, unseen: Unseen, corpus: Corpus) -> None:
        tuning, held_out = unseen.tuning, unseen.held_out
        self.trained_on_all, self.approximate = unseen.method is not self.method, held_out is None
        typical, of_texts = taken(tuning, slice(unseen.typical)), corpus.columns.kind == "text"
        self.familiarity = Familiarity.of(unseen.method, typical, of_texts=of_texts)

        def arriving(cases: Cases, split: str) -> Cases:
            rows = corpus.splits[split]
            return cases.clustered(rows.addresses if corpus.was_given(split) else rows.keys)

        if held_out is None:
            tuning, is_even = tuning.clustered(unseen.rows.keys), unseen.rows.keys % 2 == 0
            self._calibrate(unseen.method, taken(tuning, is_even), unseen.method, taken(tuning, ~is_even))
        else:
            self._calibrate(unseen.method, tuning, self.method, arriving(held_out, "held_out"))
        if unseen.test is not None:
            self.test = self._tally(self.method, arriving(unseen.test, "test"))

    def audited(self, cases: Cases, *, of_texts: bool, uses_within: bool) -> Self:
        """A third of the rows calibrates, and the promise rests on the others."""
        cases = taken(cases, cases.doubt != Reason.NO_TEXT)
        if (rows := len(cases.target)) < 3:
            raise ValueError(f"calibrating needs at least 3 rows, and hundreds to be of use; got {rows}")
        if rows < 300:
            message = f"only {rows // 3} audited rows calibrate, so the answers will be rough"
            warnings.warn(message, stacklevel=3)
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(0))
        tuning, held_out = taken(cases, order[: rows // 3]), taken(cases, order[rows // 3 :])
        familiarity = self.familiarity or Familiarity.of(self.method, tuning, of_texts=of_texts)
        new = replace(self, familiarity=familiarity, approximate=False, outdated=False, test=torch.zeros(0))
        new._calibrate(self.method, tuning, self.method, held_out)
        return new

    def check(self, options: AnswerOptions) -> None:
        options.check_for_sets()
        self._cut(options)

    def answer(self, cases: Cases, options: AnswerOptions, *, probabilities: bool = False) -> Answers:
        cut, parts = self._cut(options), []
        for batch, p in self._beliefs(cases):
            shown = listed(p, self._edges, cut)
            width = int(shown.sum(1).max()) if len(p) else 0
            columns = shown.to(torch.uint8).topk(width).indices.sort().values
            confidence = p.masked_fill(~shown, -1).gather(1, columns)
            confidence, order = confidence.sort(descending=True, stable=True)
            scores, blank = self._label_scores(p), (batch.doubt == Reason.NO_TEXT)[:, None]
            top = scores.topk(min(options.top_k, self._label_count))
            answers = Answers(
                (columns.gather(1, order) + 1).masked_fill(confidence < 0, self.root),
                confidence.masked_fill(confidence < 0, torch.nan),
                batch.doubt.maximum(~shown.any(1) * Reason.UNSURE),
                (top.indices + 1).masked_fill(blank, self.root),
                top.values.masked_fill(blank, torch.nan),
                scores.amax(1),
                p if probabilities else p[:, :0].clone(),
            )
            parts.append(answers)
        return Answers.joined(parts)

    def probabilities(self, cases: Cases) -> Tensor:
        return F.pad(torch.cat([p for _, p in self._beliefs(cases)]), (1, 0), value=1)

    def label_fits(self, cases: Cases) -> LabelFits:
        parts = []
        for batch, p in self._beliefs(cases):
            own, least = p.masked_fill(~labels_of(batch.target, self._edges), 1).min(1)
            best, column = self._label_scores(p).max(1)
            is_there = batch.target.gather(1, column[:, None])[:, 0] > 0
            parts.append(LabelFits(least + 1, own, best, (column + 1).masked_fill(is_there, self.root)))
        return concatenated(parts)

    def describe_promise(self) -> str:
        return "Its promise rests on two thirds of the audited rows."

    def onnx_outputs(self, features: Tensor, characters: Tensor | None, top_k: int) -> dict[str, Tensor]:
        p = self._scaled(self.method.label_logits(features))
        shown = F.pad(listed(p, self._edges, _ABOVE_HALF).float(), (1, 0)) > 0
        outputs = {"listed": shown, "probabilities": F.pad(p, (1, 0), value=1)}
        if top_k:
            top = self._label_scores(p).topk(min(top_k, self._label_count))
            outputs |= {"top_nodes": top.indices + 1, "top_confidence": top.values}
        return outputs

    def state(self) -> dict[str, Tensor]:
        return super().state() | {name: getattr(self, name) for name in self._TENSORS}

    @classmethod
    def from_state(cls, method: Any, state: Mapping[str, Tensor], **others: Any) -> Self:
        return super().from_state(method, state, **{name: state[name] for name in cls._TENSORS})

    def __post_init__(self) -> None:
        self._edges, self._label_count = self.method.tree.edges, int(self.label_shares.count_nonzero())

    def _cut(self, options: AnswerOptions) -> float:
        """The probability that a node must reach to be in an answer."""
        if options.precision is None:
            return _ABOVE_HALF
        self._check_evidence(options)
        return promised_cut(self.guide, self.held_out, options.precision, options.confidence_level, self.test)

    @torch.no_grad()
    def _calibrate(self, tuner: Any, tuning: Cases, scorer: Any, held_out: Cases) -> None:
        """Each set of rows comes with a method that was not trained on it."""
        step = 1 + tuning.target.numel() // _PLATT_PAIRS
        logits = [tuner.label_logits(x).float().cpu() for (x,) in in_batches(tuner, tuning.features[::step])]
        self.platt = fit_platt(torch.cat(logits).flatten(), tuning.target[::step].flatten(), pull=0.5).float()
        self.guide, self.held_out = self._tally(tuner, tuning), self._tally(scorer, held_out)

    def _tally(self, method: Any, cases: Cases) -> Tensor:
        """A flagged row lists nothing that the promise is about."""
        beliefs = replace(self, method=method)._beliefs(cases)
        tallies = [
            tally_sets(p * (x.doubt == 0)[:, None], x.target, self._edges, x.cluster) for x, p in beliefs
        ]
        return torch.stack(tallies).sum(0)

    @torch.no_grad()
    def _beliefs(self, cases: Cases) -> Iterator[tuple[Cases, Tensor]]:
        """A batch at a time, on the CPU: its cases, and each node's probability; 0 without an input."""
        for batch in map(Cases._make, in_batches(self.method, *cases)):
            logits = self.method.label_logits(batch.features).float()
            logits, *columns = to_cpu([logits, *self._with_familiarity(batch, logits)])
            batch = Cases(*columns)
            yield batch, self._scaled(logits).masked_fill((batch.doubt == Reason.NO_TEXT)[:, None], 0)

    def _scaled(self, logits: Tensor) -> Tensor:
        return (self.platt[0] * logits + self.platt[1]).sigmoid()

    def _label_scores(self, p: Tensor) -> Tensor:
        """The chance that each node is itself a label of the row; -1 for a node that never is."""
        return torch.where(self.label_shares > 0, p * self.label_shares, -1)


def labels_of(sets: Tensor, edges: Tensor) -> Tensor:
    """The mask of each set's most specific nodes."""
    return listed(sets.float(), edges, 1)
