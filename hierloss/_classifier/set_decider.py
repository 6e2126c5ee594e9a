"""The decider for sets of labels."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.promise import promised_cut, tally_sets
from hierloss._classifier.archive import Archive
from hierloss._classifier.cases import Answers, Cases, Reason, in_batches
from hierloss._classifier.decider import Decider, Familiarity, LabelFits, Unseen
from hierloss._classifier.set_chances import SetChances, any_of, fit_set_platt
from hierloss._core.lineage import lineage_of
from hierloss._core.shortlist import Scored
from hierloss._core.tables import highest_children
from hierloss._core.tensors import concatenated, taken, to_cpu
from hierloss._data.corpus import Corpus
from hierloss._settings import AnswerOptions

_ABOVE_HALF = 0.5 + 2**-24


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
        train, lineage = corpus.splits["train"], lineage_of(corpus.tree)
        as_label, as_member = torch.zeros(2, lineage.nodes)
        for numbers in train.target[train.places[:, 0] >= 0].split(4096):
            labels = corpus.truth(numbers)
            as_label += labels.flatten().bincount(minlength=lineage.nodes)
            as_member += lineage.closed(labels).flatten().bincount(minlength=lineage.nodes)
        shares = (as_label / as_member.clamp_min(1)).where(
            lineage.edges[:, 0].bincount(minlength=lineage.nodes) > 0, 1
        )
        return cls(method=method, label_shares=shares[1:])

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
        cut, parts, top_k = self._cut(options), [], min(options.top_k, self._label_count)
        for batch, chances in self._beliefs(cases, top_k):
            shown, blank = chances.shown(cut), (batch.doubt == Reason.NO_TEXT)[:, None]
            width = int(shown.sum(1).max()) if len(shown) else 0
            places = shown.to(torch.uint8).topk(width).indices.sort().values
            confidence = chances.p.masked_fill(~shown, -1).gather(1, places)
            confidence, order = confidence.sort(descending=True, stable=True)
            top = chances.label_p.topk(top_k)
            answers = Answers(
                chances.nodes.gather(1, places.gather(1, order)).masked_fill(confidence < 0, self.root),
                confidence.masked_fill(confidence < 0, torch.nan),
                batch.doubt.maximum(~shown.any(1) * Reason.UNSURE),
                chances.labels.gather(1, top.indices).masked_fill(blank, self.root),
                top.values.masked_fill(blank, torch.nan),
                chances.label_p.amax(1),
                chances.p[:, :0].clone(),
            )
            parts.append(answers)
        return Answers.joined(parts)

    def probabilities(self, cases: Cases) -> Tensor:
        width = len(self.method.tree)
        return torch.cat(
            [torch.zeros(len(x.p), width).scatter_(1, x.nodes, x.p) for _, x in self._beliefs(cases)]
        )

    def tally_ranking(self, cases: Cases) -> Tensor:
        tallies = (x.tally_ranking(self.method.tree, batch.target) for batch, x in self._beliefs(cases))
        return reduce(torch.add, tallies)

    def label_fits(self, cases: Cases) -> LabelFits:
        parts = []
        for batch, chances in self._beliefs(cases):
            labels, nodes = batch.target.long(), chances.nodes.contiguous()
            places = torch.searchsorted(nodes, labels).clamp_max(nodes.shape[1] - 1)
            p = chances.p.gather(1, places) * (nodes.gather(1, places) == labels)
            (own, least), (best, first) = p.masked_fill(labels == 0, 1).min(1), chances.label_p.max(1)
            likeliest = chances.labels.gather(1, first[:, None])
            is_there = (lineage_of(self.method.tree).closed(labels) == likeliest).any(1)
            least = labels.gather(1, least[:, None])[:, 0]
            parts.append(LabelFits(least, own, best, likeliest[:, 0].masked_fill(is_there, self.root)))
        return concatenated(parts)

    def describe_promise(self) -> str:
        return "Its promise rests on two thirds of the audited rows."

    def onnx_outputs(self, features: Tensor, characters: Tensor | None, top_k: int) -> dict[str, Tensor]:
        listed, lineage = self.method.scored(features), lineage_of(self.method.tree)
        labels, p = listed.columns + 1, self._scaled(listed.logits)
        label_p = torch.where(self.label_shares > 0, p * self.label_shares, -1) if listed.is_whole else p
        if not listed.is_whole:
            p = any_of(p, lineage.ancestors(labels).flatten(1), lineage.nodes)[:, 1:]
        shown = (p >= _ABOVE_HALF) & (highest_children(p, lineage.edges) < _ABOVE_HALF)
        outputs = {"listed": F.pad(shown.float(), (1, 0)) > 0, "probabilities": F.pad(p, (1, 0), value=1)}
        if top_k:
            top = label_p.topk(min(top_k, self._label_count, self.method.scored_labels))
            outputs |= {
                "top_nodes": labels.expand_as(label_p).gather(1, top.indices),
                "top_confidence": top.values,
            }
        return outputs

    def state(self) -> dict[str, Tensor]:
        return super().state() | {name: getattr(self, name) for name in self._TENSORS}

    @classmethod
    def from_state(cls, method: Any, state: Mapping[str, Tensor], **others: Any) -> Self:
        return super().from_state(method, state, **{name: state[name] for name in cls._TENSORS})

    def __post_init__(self) -> None:
        self._label_count = int(self.label_shares.count_nonzero())

    def _cut(self, options: AnswerOptions) -> float:
        """The probability that a node must reach to be in an answer."""
        if options.precision is None:
            return _ABOVE_HALF
        self._check_evidence(options)
        return promised_cut(self.guide, self.held_out, options.precision, options.confidence_level, self.test)

    @torch.no_grad()
    def _calibrate(self, tuner: Any, tuning: Cases, scorer: Any, held_out: Cases) -> None:
        """Each set of rows comes with a method that was not trained on it."""
        self.platt = fit_set_platt(tuner, in_batches(tuner, tuning.features, tuning.target))
        self.guide, self.held_out = self._tally(tuner, tuning), self._tally(scorer, held_out)

    def _tally(self, method: Any, cases: Cases) -> Tensor:
        """A flagged row lists nothing that the promise is about."""
        tallies = []
        for batch, chances in replace(self, method=method)._beliefs(cases):
            counts, truth = (batch.doubt == 0)[:, None], chances.are_true(method.tree, batch.target)
            tallies.append(tally_sets(chances.p * counts, chances.below * counts, truth, batch.cluster))
        return torch.stack(tallies).sum(0)

    @torch.no_grad()
    def _beliefs(self, cases: Cases, least: int = 0) -> Iterator[tuple[Cases, SetChances]]:
        """A batch at a time, on the CPU, with at `least` so many labels. A row without an input has none."""
        needs_more = least > self.method.scored_labels
        for batch in map(Cases._make, in_batches(self.method, *cases, whole=needs_more)):
            listed = self.method.scored(batch.features)
            batch = self._with_familiarity(batch, listed.logits)
            more = self.method.label_logits(batch.features).float().topk(least) if needs_more else None
            moved = to_cpu([*listed, *batch])
            listed, batch = Scored(*moved[:3]), Cases(*moved[3:])
            p = self._scaled(listed.logits).masked_fill((batch.doubt == Reason.NO_TEXT)[:, None], 0)
            chances = SetChances.of(self.method.tree, listed, p, self.label_shares)
            if more:  # these are only ranked, so that the answers stay the same
                label_p = self._scaled(more.values.cpu()) * p.any(1, keepdim=True)
                chances = chances._replace(labels=more.indices.cpu() + 1, label_p=label_p)
            yield batch, chances

    def _scaled(self, logits: Tensor) -> Tensor:
        return (self.platt[0] * logits + self.platt[1]).sigmoid()
