"""Cases into answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from hierloss._calibration.calibrator import Calibrator, is_correct
from hierloss._calibration.promise import Chains, Evidence, Rule
from hierloss._classifier.answers import Answers
from hierloss._classifier.cases import Cases, Reason
from hierloss._classifier.familiarity import with_lead
from hierloss._classifier.memory import Memory
from hierloss._core.decoder import majority_node
from hierloss._core.hierarchy import tables_of
from hierloss._core.tables import take_columns
from hierloss._core.tensors import concatenated, to_device
from hierloss.encoders._encoder import device_of
from hierloss.methods import Method


class Beliefs(NamedTuple):
    """The calibrated probabilities of a batch of cases."""

    cases: Cases  # with the doubts of `Familiarity`, and without what the archive says against `within`
    p: Tensor  # of each label
    mass: Tensor  # of each node's subtree
    uses_within: bool  # whether any row may be kept within a node


def in_batches(method: Method, *columns: Tensor) -> Sequence[tuple[Tensor, ...]]:
    """Rows on the method's device, in batches whose scores take little memory."""
    rows, device = min(1024, max(16, 2**24 // method.tree.num_scores)), device_of(method)
    return list(zip(*(to_device(column, device).split(rows) for column in columns), strict=True))


@dataclass
class Judge:
    """Weighs a method's logits against what else is known of a row."""

    method: Method
    calibrator: Calibrator
    memory: Memory

    @property
    def root(self) -> int:
        return self.method.tree.root

    @torch.no_grad()
    def answer(self, cases: Cases, rule: Rule, top_k: int = 0, *, branches: bool = False) -> Answers:
        """The answers by `rule`, with the `top_k` likeliest labels that are deep enough."""
        parts = []
        for beliefs in self.beliefs(cases):
            batch, p, mass, _ = beliefs
            acceptable, blank = to_device(rule.acceptable, p.device), batch.doubt == Reason.NO_TEXT
            nodes = (
                self.own_answers(beliefs) if rule.cut is None else self._chains(p).answer(rule.cut, self.root)
            )
            levels = tables_of(self.method.tree, p.device).levels
            nodes = torch.where(blank | (levels[nodes] < levels[batch.within]), batch.within, nodes)
            nodes = torch.where(batch.recalled != self.root, batch.recalled, nodes)
            top_nodes, top_confidence = self.likeliest(
                p, batch.recalled, to_device(rule.deep_enough, p.device), top_k
            )
            impossible = blank[:, None] | ~is_correct(self.method.tree, batch.within[:, None], top_nodes)
            reason = torch.where(
                batch.recalled != self.root,
                Reason.ARCHIVE,
                torch.where(nodes == batch.within, Reason.WITHIN, Reason.MODEL),
            )
            reason = reason.masked_fill(~acceptable[nodes], Reason.UNSURE)
            reason = reason.masked_fill(batch.agreement < rule.precision, Reason.ARCHIVE_UNSURE)
            parts.append(
                Answers(
                    nodes,
                    self.confidence(mass, nodes, batch.recalled),
                    reason.maximum(batch.doubt),
                    top_nodes.masked_fill(impossible, self.root),
                    top_confidence.masked_fill(impossible, torch.nan),
                    p.amax(1),
                    self._branches(mass) if branches else mass[:, :0].clone(),
                )
            )
        return concatenated(parts)

    @torch.no_grad()
    def beliefs(self, cases: Cases) -> Iterator[Beliefs]:
        """A batch at a time, on the method's device."""
        tree, tables = self.method.tree, tables_of(self.method.tree, device_of(self.method))
        uses_within, uses_archive = (
            bool((nodes != self.root).any()) for nodes in (cases.within, cases.recalled)
        )
        for batch in map(Cases._make, in_batches(self.method, *cases)):
            logits = self.method.label_logits(batch.features).float()
            if familiarity := self.memory.familiarity:
                odd = familiarity.is_exceeded(with_lead(batch.signs, logits)) & (batch.recalled == self.root)
                batch = batch._replace(doubt=batch.doubt.maximum(odd * Reason.UNFAMILIAR))
            if uses_within:
                inside = (
                    tables.ancestors[tables.labels].T[tables.levels[batch.within]] == batch.within[:, None]
                )
                logits, kept = (
                    logits.masked_fill(~inside, -torch.inf),
                    is_correct(tree, batch.within, batch.recalled),
                )
                batch = batch._replace(
                    recalled=batch.recalled.where(kept, self.root),
                    agreement=batch.agreement.where(kept, torch.inf),
                )
            p = (logits * self.calibrator.logit_scale).softmax(1)
            if uses_archive:
                p = self.with_archive(p, batch.recalled, batch.agreement)
            yield Beliefs(batch, p, self.calibrator.summed(p), uses_within)

    def with_archive(self, p: Tensor, recalled: Tensor, agreement: Tensor) -> Tensor:
        """A recalled label gets its agreement as its probability, and the others share the rest as before."""
        is_recalled = tables_of(self.method.tree, p.device).labels == recalled[:, None]
        others = p.masked_fill(is_recalled, 0)
        others = others / others.sum(1, keepdim=True).clamp_min(1e-30) * (1 - agreement[:, None])
        return torch.where(
            recalled[:, None] != self.root,
            torch.where(is_recalled, 1 - others.sum(1, keepdim=True), others),
            p,
        )

    def confidence(self, mass: Tensor, nodes: Tensor, recalled: Tensor) -> Tensor:
        """The chance that each row's answer is correct; NaN for the root."""
        stated = self._calibrated(mass.gather(1, nodes[:, None]), recalled)[:, 0]
        return torch.where(nodes != self.root, stated, torch.nan)

    def likeliest(self, p: Tensor, recalled: Tensor, acceptable: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `k` likeliest of the labels that are `acceptable`, and their confidences."""
        if not k:
            return recalled[:, None][:, :0], p[:, :0].clone()
        labels = tables_of(self.method.tree, p.device).labels
        top = p.masked_fill(~acceptable[labels], -1).topk(k)
        shares = self._calibrated(top.values, recalled)
        room = 1 - (shares.cumsum(1) - shares)  # labels exclude each other, so these must not add up past 1
        return labels[top.indices], torch.minimum(shares, room).clamp_min(0)

    def methods_answers(self, features: Tensor, p: Tensor) -> Tensor:
        """The method's own; or its likeliest labels, if no validation rows have shown how far to back off."""
        if self.calibrator.evidence:
            return self.method.predict(features)
        return tables_of(self.method.tree, p.device).labels[p.argmax(1)]

    def observe(self, cases: Cases) -> Evidence:
        """What any cut would make of labelled cases."""
        parts, tree = [], self.method.tree
        for batch, p, *_ in self.beliefs(cases):
            chains, recalled = self._chains(p), batch.recalled[:, None]
            nodes = torch.where(recalled != self.root, recalled, chains.nodes)
            probabilities = chains.probabilities.masked_fill(
                (recalled != self.root) | (batch.doubt > 0)[:, None], torch.nan
            )
            agreement = batch.agreement.masked_fill(batch.doubt > 0, torch.inf)
            parts.append(
                Evidence(nodes, probabilities, is_correct(tree, nodes, batch.target[:, None]), agreement)
            )
        return concatenated(parts)

    def _chains(self, p: Tensor) -> Chains:
        if self.memory.softness != 1:
            p = F.normalize(p**self.memory.softness, 1)
        return self.calibrator.chains(p, self.calibrator.summed(p))

    def own_answers(self, beliefs: Beliefs) -> Tensor:
        """The answers without a precision: the method's, or Theorem 1's for a row kept within a node."""
        nodes, within = self.methods_answers(beliefs.cases.features, beliefs.p), beliefs.cases.within
        if self.calibrator.evidence and beliefs.uses_within:
            majority = majority_node(beliefs.mass, tables_of(self.method.tree, nodes.device))
            return torch.where(within != self.root, majority, nodes)
        return nodes

    def _calibrated(self, probabilities: Tensor, recalled: Tensor) -> Tensor:
        return torch.where(
            recalled[:, None] != self.root, probabilities, self.calibrator.platt_scaled(probabilities)
        )

    def _branches(self, mass: Tensor) -> Tensor:
        branches = take_columns(mass, tables_of(self.method.tree, mass.device).at(1))
        return torch.cat([(1 - branches.sum(1, keepdim=True)).clamp_min(0), branches], 1)
