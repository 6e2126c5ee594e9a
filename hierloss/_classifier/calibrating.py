"""Labelled cases into a model's calibration and its promise: after training, or from an audit."""

import warnings
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from hierloss._calibration.promise import AUDIT_THAT_TUNES
from hierloss._calibration.temperature import fit_logit_scale
from hierloss._classifier.cases import Cases, Reason
from hierloss._classifier.familiarity import Familiarity, with_lead
from hierloss._classifier.judge import Judge, in_batches
from hierloss._classifier.memory import Usual
from hierloss._core.hierarchy import tables_of
from hierloss._core.tensors import taken
from hierloss.methods import Method

_USUAL_ENTRIES = 2**20  # the most probabilities of branches that a model keeps


@torch.no_grad()
def tune(judge: Judge, cases: Cases) -> None:
    """Fit the method's decision rule and the temperature, to the rows whose target is a label."""
    cases = taken(cases, torch.isin(cases.target, judge.method.tree.labels))
    method, batches = judge.method, in_batches(judge.method, cases.features, cases.target)
    method.tune(batches)
    judge.calibrator.logit_scale.fill_(fit_logit_scale(method.tree.labels, method.label_logits, batches))


@torch.no_grad()
def familiarity_of(method: Method, cases: Cases, *, of_texts: bool) -> Familiarity:
    batches = in_batches(method, cases.features, cases.signs)
    signs = [with_lead(signs, method.label_logits(features).float()).cpu() for features, signs in batches]
    return Familiarity.of(torch.cat(signs), of_texts=of_texts)


@torch.no_grad()
def fit_confidence(judge: Judge, cases: Cases) -> None:
    """Fit Platt scaling to the rows that the archive does not answer, once there is evidence."""
    beliefs = judge.beliefs(taken(cases, cases.recalled == judge.root))
    judge.calibrator.fit_confidence((x.p, x.mass, judge.own_answers(x), x.cases.target) for x in beliefs)


def usual_of(judge: Judge, cases: Cases) -> Usual:
    tree = judge.method.tree
    cases = taken(cases, slice(None, None, 1 + len(cases.target) * tree.level_starts[2] // _USUAL_ENTRIES))
    answers = judge.answer(cases, judge.calibrator.rule(), branches=True)
    return Usual(
        answers.branches.half(),
        tables_of(tree).ranks[tree.ancestors[cases.target, 1]],
        answers.nodes.where(answers.reason < Reason.UNFAMILIAR, tree.root),
        answers.sureness,
        answers.reason == Reason.UNFAMILIAR,
    )


def recalibrated(old: Judge, cases: Cases, *, of_texts: bool, uses_within: bool) -> Judge:
    """A copy of `old` whose promise rests on the audited `cases`, which then must not move its cuts.

    So a small audit vouches whole, under the old temperature. Platt scaling changes no answer, and gets all.
    """
    rows, evidence = len(cases.target), old.calibrator.evidence
    if rows < 2:
        raise ValueError(f"calibrating needs at least 2 rows, and hundreds to be of use; got {rows}")
    tuning = rows // 4 if rows >= AUDIT_THAT_TUNES else 0 if evidence else rows // 2
    cases = taken(cases, torch.randperm(rows, generator=torch.Generator().manual_seed(0)))
    first, rest = taken(cases, slice(tuning)), taken(cases, slice(tuning, None))
    memory = replace(old.memory, unchecked=None, approximate=False, uses_within=uses_within)
    new = Judge(deepcopy(old.method), deepcopy(old.calibrator), memory)
    if tuning:
        # The archive answers some rows, and the model has learnt those by heart.
        unknown = first.recalled == old.root
        tune(new, taken(first, unknown) if unknown.any() else first)
        memory.familiarity = memory.familiarity or familiarity_of(new.method, first, of_texts=of_texts)
    new.calibrator.evidence = [new.observe(first) if tuning else evidence[0], new.observe(rest)]
    fit_confidence(new, cases)
    memory.usual = usual_of(new, cases)
    return new


def check_unseen(seen: Tensor, file: object) -> None:
    """`seen` is the mask of the audited rows whose input the model was trained on."""
    if seen.all():
        raise ValueError(
            f"the model was trained on every row of {file}, so they say nothing of new rows; "
            "audit a random sample of rows that it has not seen"
        )
    if seen.any():
        warnings.warn(
            f"{int(seen.sum()):,} of the {len(seen):,} audited rows repeat a training row. Unless new rows "
            "do so as often, the promise will be too hopeful",
            stacklevel=3,
        )
