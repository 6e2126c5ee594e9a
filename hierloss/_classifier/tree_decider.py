"""The decider for one label in a tree."""

import math
import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from hierloss._calibration.calibrator import SAMPLES, Calibrator, chains_of, is_correct
from hierloss._calibration.promise import AUDIT_THAT_TUNES, Chains, Evidence, Refusal, Rule
from hierloss._calibration.temperature import fit_method_scale
from hierloss._classifier.archive import RULED, Archive, hash_characters, lower_case
from hierloss._classifier.arrivals import Arrivals, promised
from hierloss._classifier.cases import Answers, Cases, Reason, in_batches
from hierloss._classifier.decider import Decider, Familiarity, LabelFits, Unseen
from hierloss._core.chances import Chances
from hierloss._core.hierarchy import tables_of
from hierloss._core.shortlist import Scored
from hierloss._core.tensors import concatenated, taken, to_device
from hierloss._data.corpus import UNCHECKED, Corpus
from hierloss._data.splits import Split, joined
from hierloss._settings import AnswerOptions
from hierloss.encoders._encoder import device_of

_UNCHECKED_SCALE = 2.0  # on the logits of a model of titles alone; about right on three taxonomies
# Softer logits let more of a row's rival labels count against its answer. On naics that halves the mistakes
# among the surest rows, which are those that a promise rests on.
_SOFTNESS = 0.75
_FOLDS_WORTH = 50  # test rows that the folds count as, in the share of rows that is expected to pass
_USUAL_ENTRIES = 2**20  # the most probabilities of branches that a model keeps


class Usual(NamedTuple):
    """Some validation rows as the model sees them, to compare a month's rows with."""

    branches: Tensor  # [rows, branches]: as `Answers.probabilities`
    truth: Tensor  # the column of each row's true branch
    nodes: Tensor  # the answer without a precision; the root if the row is flagged in any case
    sureness: Tensor  # the probability of the likeliest label
    unfamiliar: Tensor


class Beliefs(NamedTuple):
    """The calibrated probabilities of a batch of cases."""

    cases: Cases  # with the doubts of `Familiarity`, and without what the archive says against `within`
    chances: Chances
    uses_within: bool  # whether any row may be kept within a node


class _Judged(NamedTuple):
    """Labelled rows, with a method that was not trained on them."""

    method: Any
    cases: Cases
    rows: Split


@dataclass(kw_only=True)
class TreeDecider(Decider):
    """Answers with the method's node or, for a precision, with the deepest node that is probable enough."""

    calibrator: Calibrator
    usual: Usual | None = None
    unchecked: Tensor | None = None  # the parts of split codes, if no validation row has any of them
    softness: float = _SOFTNESS  # the factor on the calibrated logits by which a promise ranks the answers
    uses_within: bool = False  # whether the promise rests on rows whose answers were kept within a node
    is_audited: bool = False  # whether it rests on an audit, which backs the model and the archive together
    recalled_share: float = 0.0  # the share of new rows that the archive is expected to know
    usual_known: float = 0.0  # and the share of the `usual` rows that it knew
    arrivals: Arrivals | None = None  # while the run lasts

    _FLAGS = (*Decider._FLAGS, "softness", "uses_within", "is_audited", "recalled_share", "usual_known")
    _PARTS = Decider._PARTS | {"usual": Usual}

    @classmethod
    def untuned(cls, method: Any, corpus: Corpus, earlier: Archive | None = None) -> Self:
        arrivals = Arrivals(corpus, earlier)
        calibrator = Calibrator(corpus.tree, corpus.tree.labels).to(device_of(method))
        calibrator.logit_scale.fill_(_UNCHECKED_SCALE)
        return cls(method=method, calibrator=calibrator, archive=arrivals.archive, arrivals=arrivals)

    @torch.no_grad()
    def fit(self, unseen: Unseen, corpus: Corpus) -> None:
        """All validation rows back the promise, unless the folds tuned and the user gave others for it."""
        assert self.arrivals is not None
        self.trained_on_all = unseen.method is not self.method
        self.approximate = unseen.held_out is None or not self.trained_on_all
        replace(self, method=unseen.method)._tune(unseen.tuning)
        typical, of_texts = taken(unseen.tuning, slice(unseen.typical)), corpus.columns.kind == "text"
        self.familiarity = Familiarity.of(unseen.method, typical, of_texts=of_texts)

        parts = [_Judged(unseen.method, unseen.tuning, unseen.rows)]
        if unseen.held_out is not None:
            parts.append(_Judged(self.method, unseen.held_out, corpus.splits["held_out"]))
        if of_texts:
            p = torch.cat([replace(self, method=x.method).label_fits(x.cases).own for x in parts])
            earlier, self.arrivals, self.archive = self.arrivals.earlier, None, None  # which frees them first
            self.arrivals = Arrivals(corpus, earlier, (joined([x.rows for x in parts]), p))
            self.archive = self.arrivals.archive
        backing = parts if self.approximate else parts[1:]
        self._gather_evidence(parts[0], backing, unseen.test, corpus)

        validated = concatenated([x.cases for x in backing])
        if corpus.was_given("held_out"):
            validated = self.recall(validated, joined([x.rows for x in backing]).inputs, corpus.columns)
        self.unchecked = _unchecked(corpus, validated.target)
        new_texts = self.arrivals.of_new_texts(unseen.tuning, unseen.rows, self)
        replace(self, method=unseen.method)._fit_confidence(new_texts)
        self.usual = replace(self, method=backing[0].method)._usual_of(validated)
        self.usual_known = float((validated.recalled != self.root).float().mean())

    def _gather_evidence(
        self, tuning: _Judged, backing: list[_Judged], test: Cases | None, corpus: Corpus
    ) -> None:
        arrivals = self.arrivals
        assert arrivals is not None

        def of_new_texts(part: _Judged) -> Evidence:
            return replace(self, method=part.method).observe(
                arrivals.of_new_texts(part.cases, part.rows, self)
            )

        def as_they_arrive(part: _Judged, wanted: Tensor | bool = True) -> Evidence:
            cases = arrivals.cases(part.cases, part.rows, self)
            return replace(self, method=part.method).observe(
                taken(cases, (cases.agreement != RULED) & wanted)
            )

        repeats, self.recalled_share = arrivals.of_repeats(self)
        sample = concatenated([as_they_arrive(part, arrivals.is_sample(part.rows)) for part in backing])
        if corpus.was_given("held_out"):
            repeats.append(taken(sample, sample.recalled))
            self.recalled_share = float(sample.rows[1] / max(sample.rows.sum(), 1))
        elif self.archive and corpus.source.outlook is not None:
            self.recalled_share = corpus.source.outlook
        held_out = concatenated([*map(of_new_texts, backing), *repeats])
        guide = held_out if self.approximate else concatenated([of_new_texts(tuning), *repeats])
        tested = taken(sample, slice(0))
        if test is not None:
            tested = as_they_arrive(_Judged(self.method, test, corpus.splits["test"]))
        self.calibrator.evidence = [guide, held_out, tested, sample]

    @torch.no_grad()
    def audited(self, cases: Cases, *, of_texts: bool, uses_within: bool) -> Self:
        """Rows that back the promise must not move its cuts, so a small audit keeps the old temperature.

        Platt scaling changes no answer, and is fitted to all of them.
        """
        rows, evidence = len(cases.target), self.calibrator.evidence
        if not (is_label := torch.isin(cases.target, self.method.tree.labels)).any():
            raise ValueError("no audited label is one that the model gives; all are inner nodes")
        if not is_label.all():
            warnings.warn(f"{int((~is_label).sum()):,} rows have an inner node as their label", stacklevel=4)
        if rows < 2:
            raise ValueError(f"calibrating needs at least 2 rows, and hundreds to be of use; got {rows}")
        tuning = 0 if evidence else rows // 2
        if rows >= AUDIT_THAT_TUNES:
            tuning = rows // 4
        cases = taken(cases, torch.randperm(rows, generator=torch.Generator().manual_seed(0)))
        first, rest = taken(cases, slice(tuning)), taken(cases, slice(tuning, None))
        new = replace(self, method=deepcopy(self.method), calibrator=deepcopy(self.calibrator))
        new.unchecked, new.approximate, new.uses_within = None, False, uses_within
        new.is_audited, new.outdated = True, False
        if tuning:
            unknown = first.recalled == self.root  # the model has learnt the others by heart
            new._tune(taken(first, unknown) if unknown.any() else first)
            new.familiarity = self.familiarity or Familiarity.of(new.method, first, of_texts=of_texts)
        new.calibrator.evidence = [new.observe(first) if tuning else evidence[0], new.observe(rest)]
        new._fit_confidence(cases)
        new.usual = new._usual_of(cases)
        new.usual_known = float((cases.recalled != self.root).float().mean())
        return new

    def rule(self, options: AnswerOptions, *, explains: bool = True) -> Rule:
        self._check_evidence(options)
        asked = options.precision, options.confidence_level, options.min_level, options.leaves_only
        share = None if self.is_audited else self.recalled_share
        return self.calibrator.rule(*asked, self.unchecked, share, explains=explains)

    def check(self, options: AnswerOptions) -> None:
        if self.rule(options).cut == math.inf:
            message = "only the archive's answers can be promised at this precision, so new texts are flagged"
            warnings.warn(message, stacklevel=4)
        if options.precision is not None and options.uses_within != self.uses_within:
            use = "with" if options.uses_within else "without"
            warnings.warn(
                f"the promise of precision is not calibrated for use {use} --within, and may not hold; "
                f"run `hierloss calibrate` {use} it",
                stacklevel=4,
            )
        if not self.calibrator.evidence:
            warnings.warn(f"this model has seen no coded rows, so {UNCHECKED}", stacklevel=4)

    @torch.no_grad()
    def answer(self, cases: Cases, options: AnswerOptions, *, probabilities: bool = False) -> Answers:
        rule, tree, parts = self.rule(options), self.method.tree, []
        top_k = options.top_k and min(options.top_k, int(rule.deep_enough[tables_of(tree).labels].sum()))
        ranks_all = top_k > self.method.scored_labels
        for beliefs in self.beliefs(cases, small_batches=ranks_all):
            batch, chances, p = beliefs.cases, beliefs.chances, beliefs.chances.p
            if rule.cut is None or rule.cut == math.inf:
                nodes = self._own_answers(beliefs)
            else:
                nodes = self._chains(chances).answer(rule.cut, self.root)
            levels, blank = tables_of(tree, p.device).levels, batch.doubt == Reason.NO_TEXT
            nodes = torch.where(blank | (levels[nodes] < levels[batch.within]), batch.within, nodes)
            nodes = torch.where(batch.recalled != self.root, batch.recalled, nodes)

            reason = torch.where(nodes == batch.within, Reason.WITHIN, Reason.MODEL)
            reason = reason.clamp_min(Reason.UNSURE * (rule.cut == math.inf))
            reason = reason.masked_fill(batch.recalled != self.root, Reason.ARCHIVE)
            reason = reason.masked_fill(~to_device(rule.acceptable, p.device)[nodes], Reason.UNSURE)
            is_unsure = (batch.agreement < rule.archive_cut) | (
                batch.mixed & (batch.agreement < rule.mixed_cut)
            )
            reason = reason.masked_fill(is_unsure, Reason.ARCHIVE_UNSURE)
            reason = reason.masked_fill(batch.agreement == RULED, Reason.RULING)

            ranked = self._chances_of_all(batch) if ranks_all else chances
            top, sure = self._likeliest(ranked, batch.recalled, to_device(rule.deep_enough, p.device), top_k)
            impossible = blank[:, None] | (sure < 0) | ~is_correct(tree, batch.within[:, None], top)
            answers = Answers(
                nodes,
                self._confidence(chances, nodes, batch.recalled),
                reason.maximum(batch.doubt),
                top.masked_fill(impossible, self.root),
                sure.masked_fill(impossible, torch.nan),
                p.amax(1),
                _branches(chances) if probabilities else p[:, :0].clone(),
            )
            parts.append(answers)
        return concatenated(parts)

    def probabilities(self, cases: Cases) -> Tensor:
        return torch.cat([beliefs.chances.masses().cpu() for beliefs in self.beliefs(cases)]).clamp_max(1)

    def label_fits(self, cases: Cases) -> LabelFits:
        parts = []
        for batch, chances, _ in self.beliefs(cases):
            own, (best, place) = (
                (chances.p * (chances.nodes == batch.target[:, None])).sum(1),
                chances.p.max(1),
            )
            parts.append(LabelFits(batch.target, own, best, chances.classes_at(place[:, None])[:, 0]))
        return concatenated(parts)

    @torch.no_grad()
    def beliefs(self, cases: Cases, *, small_batches: bool = False) -> Iterator[Beliefs]:
        """A batch at a time, on the method's device. `small_batches` have room for all labels' logits."""
        tree, tables = self.method.tree, tables_of(self.method.tree, device_of(self.method))
        uses_within = bool((cases.within != self.root).any())
        uses_archive = bool((cases.recalled != self.root).any())
        for batch in map(Cases._make, in_batches(self.method, *cases, whole=small_batches or uses_within)):
            listed = self.method.scored(batch.features)
            batch = self._with_familiarity(batch, listed.logits)
            if uses_within:
                listed = self._kept_within(listed, batch)
                kept = is_correct(tree, batch.within, batch.recalled)
                batch = batch._replace(
                    doubt=batch.doubt.maximum((~kept & (batch.agreement == RULED)) * Reason.UNSURE),
                    recalled=batch.recalled.where(kept, self.root),
                    agreement=batch.agreement.where(kept, torch.inf),
                )
            chances = Chances.of(tables, listed, self.calibrator.logit_scale)
            if uses_archive:
                chances = chances.with_known(batch.recalled, batch.agreement)
            yield Beliefs(batch, chances, uses_within)

    def observe(self, cases: Cases) -> Evidence:
        """What any cut would make of labelled cases."""
        parts = []
        for batch, chances, _ in self.beliefs(cases):
            chains, is_recalled = self._chains(chances), batch.recalled[:, None] != self.root
            nodes = torch.where(is_recalled, batch.recalled[:, None], chains.nodes)
            undecided = is_recalled | (batch.doubt > 0)[:, None]
            correct = is_correct(self.method.tree, nodes, batch.target[:, None])
            probabilities = chains.probabilities.masked_fill(undecided, torch.nan)
            parts.append(Evidence(nodes, probabilities, correct, promised(batch), batch.cluster, batch.mixed))
        return concatenated(parts)

    def expected_share(self, options: AnswerOptions, known: float | None = None) -> float | None:
        """The share of new rows that would not be flagged, if this share is `known` to the archive."""
        if (rule := self.rule(options)).cut is None:
            if not self.usual:
                return None
            flagged = 1 - float(rule.acceptable[self.usual.nodes].double().mean())
            if known is not None and self.usual_known < 1:  # it is the new texts that are flagged
                flagged *= (1 - known) / (1 - self.usual_known)
            return max(1 - flagged, 0.0)
        _, held_out, *tested = self.calibrator.evidence[:3]
        if known is None:
            known = float(held_out.recalled.float().mean()) if self.is_audited else self.recalled_share
        of_new, of_known = held_out.counts(rule)[:, 0] / held_out.rows.clip(1)
        if tested and self.trained_on_all and self.approximate:  # the folds' models are weaker than this one
            of_new = (tested[0].counts(rule)[0, 0] + _FOLDS_WORTH * of_new) / (
                tested[0].rows[0] + _FOLDS_WORTH
            )
        return float((1 - known) * of_new + known * of_known)

    def describe_promise(self) -> str:
        lines = [f"Its promise rests on {len(self.calibrator.evidence[1].nodes):,} of the audited rows."]
        try:
            for precision in (0.9, 0.95, 0.98):
                share = self.expected_share(AnswerOptions(precision=precision, leaves_only=True))
                lines.append(f"  --precision {precision} --leaves-only codes about {share:.0%} of the rows.")
        except Refusal as refusal:
            lines.append(f"  With --leaves-only, {refusal}.")
        return "\n".join(lines)

    def onnx_outputs(self, features: Tensor, characters: Tensor | None, top_k: int) -> dict[str, Tensor]:
        tables = tables_of(self.method.tree)
        chances = Chances.of(tables, self.method.scored(features), self.calibrator.logit_scale)
        nodes = self._methods_answers(features, chances)
        recalled = torch.full_like(nodes, self.root)
        if characters is not None and self.archive:
            _, recalled, agreement, *_ = self.archive.recall(
                hash_characters(characters, lower_case()), self.root
            )
            chances = chances.with_known(recalled, agreement)
            nodes = torch.where(recalled != self.root, recalled, nodes)
        outputs = {"node": nodes, "confidence": self._confidence(chances, nodes, recalled)}
        if top_k:
            top_k = min(top_k, self.method.scored_labels - self.method.tree.internal_labels)
            top = self._likeliest(chances, recalled, tables.levels > 0, top_k)
            outputs["top_nodes"], outputs["top_confidence"] = top
        return outputs

    def modules(self) -> nn.ModuleDict:
        return nn.ModuleDict({"method": self.method, "calibrator": self.calibrator})

    def state(self) -> dict[str, Tensor]:
        """The evidence is about the rows, so its keys are not among the calibrator's weights."""
        state = super().state() | ({} if self.unchecked is None else {"unchecked": self.unchecked})
        of_rows = tuple(f"calibrator.{half}." for half in SAMPLES)
        return {
            key.removeprefix("calibrator.") if key.startswith(of_rows) else key: x for key, x in state.items()
        }

    @classmethod
    def from_state(cls, method: Any, state: Mapping[str, Tensor], **others: Any) -> Self:
        evidence = {f"calibrator.{key}": values for key, values in state.items() if key.startswith(SAMPLES)}
        others = {"calibrator": Calibrator(method.tree), "unchecked": state.get("unchecked")}
        return super().from_state(method, {**state, **evidence}, **others)

    def _tune(self, cases: Cases) -> None:
        """Fit the method's decision rule and the temperature, to the rows whose target is a label."""
        method = self.method
        cases = taken(cases, torch.isin(cases.target, method.tree.labels))
        method.tune(batches := in_batches(method, cases.features, cases.target))
        self.calibrator.logit_scale.fill_(fit_method_scale(method, batches))

    def _fit_confidence(self, cases: Cases) -> None:
        """Fit Platt scaling to the rows that the archive does not answer, once there is evidence."""
        beliefs = self.beliefs(taken(cases, cases.recalled == self.root))
        self.calibrator.fit_confidence((x.chances, self._own_answers(x), x.cases.target) for x in beliefs)

    def _usual_of(self, cases: Cases) -> Usual:
        tree = self.method.tree
        step = 1 + len(cases.target) * tree.level_starts[2] // _USUAL_ENTRIES
        cases = taken(cases, slice(None, None, step))
        answers = self.answer(cases, AnswerOptions(), probabilities=True)
        return Usual(
            answers.probabilities.half(),
            tables_of(tree).ranks[tree.ancestors[cases.target, 1]],
            answers.nodes.where(answers.reason < Reason.UNFAMILIAR, tree.root),
            answers.sureness,
            answers.reason == Reason.UNFAMILIAR,
        )

    def _logits_within(self, logits: Tensor, batch: Cases) -> Tensor:
        """Those of all labels, with -inf outside each row's `within`."""
        tables = tables_of(self.method.tree, logits.device)
        inside = Chances(tables, tables.labels[None], logits).under(batch.within)
        return logits.float().masked_fill(~inside, -torch.inf)

    def _kept_within(self, scored: Scored, batch: Cases) -> Scored:
        """A search may have found no label within a row's node, so such a row takes the best of all there."""
        if scored.is_whole:
            return scored._replace(logits=self._logits_within(scored.logits, batch))
        logits, scale = (
            self._logits_within(self.method.label_logits(batch.features), batch),
            self.calibrator.logit_scale,
        )
        best = logits.topk(self.method.scored_labels)
        rest = (logits.scatter(1, best.indices, -torch.inf) * scale).logsumexp(1, keepdim=True) / scale
        is_kept = (batch.within != self.root)[:, None]
        return Scored(*map(torch.where, [is_kept] * 3, (best.indices, best.values, rest), scored))

    def _chances_of_all(self, batch: Cases) -> Chances:
        scored = Scored.whole(self._logits_within(self.method.label_logits(batch.features), batch))
        tables = tables_of(self.method.tree, batch.features.device)
        chances = Chances.of(tables, scored, self.calibrator.logit_scale)
        return chances.with_known(batch.recalled, batch.agreement)

    def _chains(self, chances: Chances) -> Chains:
        return chains_of(chances if self.softness == 1 else chances.softened(self.softness))

    def _methods_answers(self, features: Tensor, chances: Chances) -> Tensor:
        """The method's own; or its likeliest labels, if no validation rows have shown how far to back off."""
        if self.calibrator.evidence:
            return self.method.predict(features)
        return chances.classes_at(chances.p.argmax(1, keepdim=True))[:, 0]

    def _own_answers(self, beliefs: Beliefs) -> Tensor:
        """The answers without a precision: the method's, or Theorem 1's for a row kept within a node."""
        nodes = self._methods_answers(beliefs.cases.features, beliefs.chances)
        if self.calibrator.evidence and beliefs.uses_within:
            return torch.where(beliefs.cases.within != self.root, beliefs.chances.majority(), nodes)
        return nodes

    def _confidence(self, chances: Chances, nodes: Tensor, recalled: Tensor) -> Tensor:
        """The chance that each row's answer is correct; NaN for the root."""
        stated = self._calibrated(chances.mass(nodes[:, None]), recalled)[:, 0]
        return torch.where(nodes != self.root, stated, torch.nan)

    def _likeliest(
        self, chances: Chances, recalled: Tensor, acceptable: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """The `k` likeliest `acceptable` labels, the archive's first; and their confidences, -1 if none."""
        p, labels = chances.p, chances.nodes
        if not k:
            return recalled[:, None][:, :0], p[:, :0].clone()
        top = p.masked_fill(labels == recalled[:, None], 2).masked_fill(~acceptable[labels], -1).topk(k)
        shares = self._calibrated(p.gather(1, top.indices), recalled)
        room = 1 - (shares.cumsum(1) - shares)  # labels exclude each other, so these must not add up past 1
        return chances.classes_at(top.indices), torch.minimum(shares, room).clamp_min(0).where(
            top.values >= 0, -1
        )

    def _calibrated(self, probabilities: Tensor, recalled: Tensor) -> Tensor:
        scaled = self.calibrator.platt_scaled(probabilities)
        return torch.where(recalled[:, None] != self.root, probabilities, scaled)


def _branches(chances: Chances) -> Tensor:
    branches = chances.branches()
    return torch.cat([(1 - branches.sum(1, keepdim=True)).clamp_min(0), branches], 1)


def _unchecked(corpus: Corpus, validated: Tensor) -> Tensor | None:
    """The nodes that tell the parts of a split code apart, unless a validation row is under them."""
    if not corpus.source.choices:
        return None
    ancestors = corpus.tree.ancestors
    paths = (ancestors[list(parts)] for parts in corpus.source.choices)
    nodes = torch.cat([each[:, (each != each[0]).any(0)].flatten() for each in paths]).unique()
    return nodes[~torch.isin(nodes, ancestors[validated])]
