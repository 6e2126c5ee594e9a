"""A new calibration and promise from audited rows."""

import warnings
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor

from hierloss._classifier.cases import Cases
from hierloss._classifier.judge import Judge
from hierloss._core.records import taken

_ENOUGH_TO_SHARE = 800  # audited rows, of which a quarter can then be spared to tune


def recalibrated(old: Judge, cases: Cases, *, of_texts: bool, within: bool) -> Judge:
    """A copy of `old` whose promise rests on `cases`. Rows that vouch fit nothing on which it depends.

    So a small audit vouches whole, under the old temperature. Platt scaling changes no answer, and gets all.
    """
    rows, evidence = len(cases.target), old.calibrator.evidence
    if rows < 2:
        raise ValueError(f"calibrating needs at least 2 rows, and hundreds to be of use; got {rows}")
    tuning = rows // 4 if rows >= _ENOUGH_TO_SHARE else 0 if evidence else rows // 2
    cases = taken(cases, torch.randperm(rows, generator=torch.Generator().manual_seed(0)))
    first, rest = taken(cases, slice(tuning)), taken(cases, slice(tuning, None))
    new = Judge(
        deepcopy(old.method),
        deepcopy(old.calibrator),
        replace(old.memory, unchecked=None, approximate=False, within=within),
    )
    if tuning:
        # The archive answers some rows, and the model has learnt those by heart.
        new.tune(taken(first, first.recalled == 0) if (first.recalled == 0).any() else first)
        if not new.memory.familiarity:
            new.fit_familiarity(first, of_texts=of_texts)
    new.calibrator.evidence = [new.observe(first) if tuning else evidence[0], new.observe(rest)]
    new.fit_confidence(cases)
    new.fit_usual(cases)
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
