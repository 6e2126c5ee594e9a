"""The precision that an audit measures, apart for the model's answers and the archive's."""

import torch
from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._calibration.promise import Counts
from hierloss._core.hierarchy import Hierarchy
from hierloss._data.columns import PASSED
from hierloss._data.labels import Matcher
from hierloss._data.rows import Rows

KINDS = ("model", "archive")


def measure(kinds: Tensor, correct: Tensor, rows: Tensor) -> Tensor:
    """`[2, 3]`: the `Counts` of decisions that stand for so many `rows` each. A kind of -1 was flagged."""
    counts = torch.stack([rows, rows * ~correct, rows * rows], 1)
    return torch.stack([counts[kinds == kind].sum(0) for kind in range(len(KINDS))])


def measure_workbook(rows: Rows, target: Tensor, tree: Hierarchy) -> Tensor | None:
    """For the answers that a review workbook let pass; None unless it has those, and a whole audit."""
    if rows.audits is None or rows.gap or not rows.table.find(PASSED):
        return None
    matcher, kinds, nodes = Matcher(tree), [], []
    for kind, _, path in (cell.partition(": ") for cell in rows.table.texts([PASSED])):
        found = matcher.find(path) if kind in KINDS else [tree.root]
        if len(found) != 1:  # the workbook is of another edition of the labels
            return None
        kinds.append(KINDS.index(kind) if kind in KINDS else -1)
        nodes += found
    return measure(
        torch.tensor(kinds), is_correct(tree, torch.tensor(nodes), target), torch.tensor(rows.audits)
    )


def precisions(measured: Tensor | None) -> dict[str, dict[str, float]]:
    """By kind, and for `all`: the audited `rows`, their `precision`, and a 95% interval, `low` to `high`."""
    if measured is None:
        return {}
    figures = {}
    for kind, numbers in zip((*KINDS, "all"), [*measured.tolist(), measured.sum(0).tolist()], strict=True):
        if (counts := Counts(*numbers)).answered:
            (low, high), precision = counts.interval(), 1 - counts.wrong / counts.answered
            figures[kind] = {"rows": counts.answered, "precision": precision, "low": low, "high": high}
    return figures


def describe_precisions(figures: dict[str, dict[str, float]]) -> list[str]:
    lines = [
        f"  {kind}: {x['precision']:.1%} of {x['rows']:,} rows "
        f"(95% interval {x['low']:.1%} to {x['high']:.1%})"
        for kind, x in figures.items()
    ]
    return ["Precision that the audit measured, on the rows that were not flagged:", *lines] if lines else []
