"""A month's rows in figures: how many are in each branch, and whether they are like the validation rows."""

from collections import Counter
from collections.abc import Sequence
from os import PathLike
from typing import Any

import torch
from scipy.special import ndtri
from torch import Tensor
from torch.nn import functional as F

from hierloss._classifier.audit import measure_workbook, precisions
from hierloss._classifier.cases import Answers, Reason
from hierloss._classifier.classifier import Classifier
from hierloss._classifier.tree_decider import Usual
from hierloss._core.graph import coded_name
from hierloss._core.hierarchy import Hierarchy, tables_of
from hierloss._data.columns import PASSED
from hierloss._data.rows import read_rows, read_unlabelled
from hierloss._data.targets import encode_labels
from hierloss._report.pages import Count, Month, is_summary, write_summary
from hierloss._settings import AnswerOptions, not_for_sets
from hierloss._tables.output import Origin, Output, output_file

_FALSE_ALARM = 0.015  # the chance of each of the three warnings in an ordinary month, at most
_NOTABLE = 0.02  # a smaller change in a share or a probability is no cause for a warning
_ROUNDS = 50
_ROW_VARIANCE = 0.2  # of a probability within its own branch, where validation rows are too few to show it
_LEAST_SEPARATION = 0.4  # for a branch that is hardly told from the rest, EM does not go the whole way


def summarize_month(
    model: Classifier,
    table: Any,
    file: str | PathLike[str] | None = None,
    *,
    precision: float | None = None,
    confidence_level: float = 0.9,
    min_level: int = 1,
    leaves_only: bool = False,
    within: Any = None,
    non_answers: Sequence[str] = (),
    audit: Any = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """The figures of the page that `hierloss predict --summary` writes; with `file`, the page too.

    `table` is a file or a DataFrame, and the options are those of `Classifier.predict`. The keys are `rows`,
    `coded` and `expected` (the share that is not flagged), `warnings`, and `branches`: for each top-level
    node's name its `estimate` of rows, and the `low` and `high` ends of a 95% interval.

    `audit` is the month's review workbook, filled in. The key `precision` has what it measured, or else what
    the audit of `calibrate` did: for `model`, `archive` and `all`, their `rows`, `precision`, `low` and
    `high`.

    The page replaces an earlier one, and another file only with `overwrite`.
    """
    output = (
        None if file is None else summary_output(file, Origin().including(table, audit), overwrite=overwrite)
    )
    options = AnswerOptions(
        precision=precision,
        confidence_level=confidence_level,
        min_level=min_level,
        leaves_only=leaves_only,
        non_answers=non_answers,
        uses_within=within is not None,
    )
    if model.columns.sets:
        raise not_for_sets("summary")
    model.decider.check(options)
    rows = read_unlabelled(table, model.columns)
    answers = model.answer(rows.inputs, options, model.within_nodes(rows.table, within), probabilities=True)
    month = month_of(model.decider, options, answers, rows.table.file, measured_by(audit, model))
    if output:
        write_summary(output, month)
    branches = {
        "" if x.node == model.tree.root else model.tree.names[x.node]: {
            "estimate": x.estimate,
            "low": x.low,
            "high": x.high,
        }
        for x in month.counts
    }
    shares = {"coded": month.coded / max(month.rows, 1), "expected": month.expected}
    return {
        "rows": month.rows,
        **shares,
        "warnings": month.warnings,
        "branches": branches,
        "precision": month.measured,
    }


def summary_output(file: str | PathLike[str], origin: Origin, *, overwrite: bool) -> Output:
    return output_file(file, origin, (".html", ".htm"), overwrite=overwrite, is_own=is_summary)


def measured_by(audit: Any, model: Classifier) -> Tensor | None:
    """What a review workbook's audit measured; without one, what the model's last did."""
    if audit is None:
        return model.decider.measured
    (rows := read_rows(audit, model.columns)).sample(whole=True)
    assert rows.labels is not None
    if (measured := measure_workbook(rows, encode_labels(rows.labels, model.tree), model.tree)) is None:
        raise ValueError(
            f"{rows.table.file} is no review workbook with the column {PASSED!r} for these labels"
        )
    return measured


def month_of(
    decider: Any, options: AnswerOptions, answers: Answers, file: object, measured: Tensor | None = None
) -> Month:
    """Of a `TreeDecider`'s answers with their probabilities. Rows without a text are only counted."""
    tree, usual, has_text = decider.method.tree, decider.usual, answers.reason != Reason.NO_TEXT
    q = answers.probabilities[has_text].double()
    coded = tree.ancestors[answers.nodes[~answers.flagged], 1].bincount(minlength=len(tree)).tolist()
    nodes = tables_of(tree).by_level[: q.shape[1]].tolist()  # of the branches
    estimate, error, shares, warnings = q.sum(0), None, None, []
    if usual and len(q):
        estimate, error = estimate_counts(q, usual)
        shares = usual.truth.bincount(minlength=q.shape[1]) / len(usual.truth)
        warnings = _unlike_texts(
            usual, answers.sureness[has_text], answers.reason[has_text] == Reason.UNFAMILIAR
        )
        warnings += _unlike_mix(tree, len(q), estimate, error, shares, len(usual.truth))
    counts = [
        Count(
            nodes[at],
            coded[nodes[at]],
            float(estimate[at]),
            None if error is None else float((estimate - 1.96 * error)[at].clamp_min(0).floor()),
            None if error is None else float((estimate + 1.96 * error)[at].clamp_max(len(q)).ceil()),
            None if shares is None else float(shares[at]),
        )
        for at in estimate.argsort(descending=True, stable=True).tolist()
        if at or estimate[0] >= 0.5
    ]
    reasons = Counter(str(Reason(code)) for code in answers.reason[answers.flagged].tolist())
    ruled, recalled, unsure = (
        int((answers.reason == x).sum()) for x in (Reason.RULING, Reason.ARCHIVE, Reason.ARCHIVE_UNSURE)
    )
    others = max(len(has_text) - ruled, 1)
    expected = decider.expected_share(options, (recalled + unsure) / others)
    return Month(
        tree=tree,
        file=str(file),
        rows=len(has_text),
        with_text=len(q),
        coded=sum(coded),
        recalled=recalled,
        precision=options.precision or 0.0,
        expected=None if expected is None else (ruled + expected * others) / (ruled + others),
        measured=precisions(measured),
        reasons=dict(reasons.most_common()),
        counts=counts,
        warnings=warnings,
    )


def estimate_counts(q: Tensor, usual: Usual) -> tuple[Tensor, Tensor]:
    """The rows in each branch, given their probabilities `q`, and the standard errors.

    Adding up the probabilities would pull a changed mix toward the usual one. So they are first weighted to
    give the validation rows their true mix, and then to agree with the mix that they give themselves
    (Saerens, Latinne and Decaestecker's EM). The error is that of a count adjusted for misclassification.
    """
    u, branches = usual.branches.double() + 1e-6, q.shape[1]
    sizes = usual.truth.bincount(minlength=branches).double()
    prior, weights = F.normalize(sizes + u.mean(0) * branches / 2, 1, 0), torch.ones(branches).double()
    for _ in range(_ROUNDS):
        weights *= prior / F.normalize(u * weights, 1).mean(0)
    u, q, mix = F.normalize(u * weights, 1), (q + 1e-6) * weights / prior, prior
    for _ in range(_ROUNDS):
        posterior = F.normalize(q * mix, 1)
        mix = (posterior.sum(0) + prior * branches / 2) / (len(q) + branches / 2)

    return posterior.sum(0), _errors(posterior, u, usual.truth)


def _errors(posterior: Tensor, u: Tensor, truth: Tensor) -> Tensor:
    """From how the validation rows' probabilities `u` vary around the mean of each true branch."""
    branches = u.shape[1]
    sizes = truth.bincount(minlength=branches).double()
    means = torch.zeros(branches, branches).double().index_add_(0, truth, u) / sizes.clamp_min(1)[:, None]
    counts, own = posterior.sum(0), sizes.clamp_min(1)[truth]
    rows_like = counts[truth] / own  # the month's rows that each validation row stands for
    variance = (rows_like + rows_like**2) @ (u - means[truth]).square()
    variance += _ROW_VARIANCE * (counts + counts**2 / (sizes + 1)) / (sizes + 1)
    separation = means.diagonal() - (u.sum(0) - means.diagonal() * sizes) / (len(u) - sizes).clamp_min(1)
    return (
        (variance / separation.clamp_min(_LEAST_SEPARATION) ** 2)
        .maximum((posterior * (1 - posterior)).sum(0))
        .sqrt()
    )


def _unlike_texts(usual: Usual, sureness: Tensor, unfamiliar: Tensor) -> list[str]:
    warnings = []
    if _is_above(unfamiliar.double(), usual.unfamiliar.double()):
        warnings.append(
            f"{unfamiliar.double().mean():.0%} of the rows are unlike anything in training, where "
            f"{usual.unfamiliar.double().mean():.0%} is usual."
        )
    if _is_above(usual.sureness.double(), sureness.double()):
        warnings.append(
            f"The model is less sure than usual: its best label has a probability of {sureness.mean():.0%} "
            f"on average, against {usual.sureness.mean():.0%}."
        )
    return warnings


def _is_above(a: Tensor, b: Tensor) -> bool:
    """Whether the mean of `a` is above that of `b`, notably and by more than chance."""
    error = (torch.cat([a, b]).var() * (1 / len(a) + 1 / len(b))).sqrt()
    return bool(a.mean() - b.mean() > max(_NOTABLE, -ndtri(_FALSE_ALARM) * float(error)))


def _unlike_mix(
    tree: Hierarchy, rows: int, estimate: Tensor, error: Tensor, shares: Tensor, usual_rows: int
) -> list[str]:
    now, pooled = estimate / rows, (estimate + shares * usual_rows) / (rows + usual_rows)
    spread = ((error / rows) ** 2 + pooled * (1 - pooled) * (1 / rows + 1 / usual_rows)).sqrt()
    change = ((now - shares).abs() - 1 / rows) / spread
    changed = (change > -ndtri(_FALSE_ALARM / 2 / len(now))) & ((now - shares).abs() > _NOTABLE / 2)
    nodes = tables_of(tree).by_level[: len(now)].tolist()
    named = [
        f"{coded_name(tree, nodes[at]) or 'the root'} has {now[at]:.0%} of the rows, against {shares[at]:.0%}"
        for at in change.argsort(descending=True)[:3].tolist()
        if changed[at]
    ]
    return [f"The mix of branches is not the usual one: {'; '.join(named)}."] if named else []
