"""Pages that need no script and no other file: a run's report, and a month's summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy, outline, size_of, tables_of
from hierloss._report.outcomes import Findings, OperatingPoint, Outcomes, likely_range
from hierloss._report.plots import counts_plot, learning_plot, reliability_plot, tradeoff_plot
from hierloss._tables.writers import write_text

_EXAMPLES = 10


def write_report(path: str | Path, findings: Findings) -> None:
    """Write the page for `findings`, whole or not at all."""
    if not len(findings.target):
        raise ValueError(f"there are no {findings.split} rows to report on")
    outcomes = Outcomes(findings)
    write_page(
        path,
        "report.html",
        findings.tree,
        run=findings,
        size=size_of(findings.tree),
        outline=outline(findings.tree),
        outcomes=outcomes,
        plots=_plots(findings, outcomes),
        likely_range=likely_range,
    )


def write_page(path: str | Path, template: str, tree: Any, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("hierloss._report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, number="{:,}".format, file_name=lambda file: Path(file).name)
    write_text(
        path, environment.get_template(template).render(tree=tree, steps=partial(_steps, tree), **values)
    )


def percent(share: float) -> str:
    """A share to a tenth of a per cent, never rounded to all or to none."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def _steps(tree: Hierarchy, node: int, below: int | None = None) -> list[tuple[str | None, str]]:
    """The code and the name of each node on the way down from `below`, or the root, to `node`."""
    levels, names = tables_of(tree).levels, tree.names
    first = 1 if below is None else levels[below] + 1
    path = tables_of(tree).ancestors[node, first : levels[node] + 1].tolist()
    return [(tree.codes[v] if tree.codes and tree.codes[v] != names[v] else None, names[v]) for v in path]


def _plots(findings: Findings, outcomes: Outcomes) -> dict[str, str | None]:
    """The plots that have something to show."""
    learning = partial(learning_plot, findings.history, findings.best_epoch)
    plots = {
        "distance": learning("val/tree_distance", "Distance on validation rows"),
        "loss": learning("train/loss", "Loss on training rows"),
    }
    if any(point.coverage > 0 for point in findings.tradeoff):
        default = OperatingPoint(
            outcomes.answered / outcomes.rows,
            outcomes.correct / max(outcomes.answered, 1),
            outcomes.mean_level,
        )
        plots["coverage"] = tradeoff_plot(findings.tradeoff, default, "coverage", "Rows answered")
        if findings.tree.height > 1:
            plots["depth"] = tradeoff_plot(findings.tradeoff, default, "mean_level", "Average level reached")
    if bins := outcomes.reliability():
        plots |= {"reliability": reliability_plot(bins), "counts": counts_plot(bins)}
    return plots


def write_set_report(
    path: str | Path,
    graph: LabelGraph,
    *,
    answers: Tensor,
    truth: Tensor,
    texts: Sequence[str] | None,
    places: Sequence[tuple[str, int]],
    history: list[dict[str, float]],
    best_epoch: int,
    **shown: Any,
) -> None:
    """`answers` and `truth` are masks `[rows, n - 1]`. The template names what else is `shown`."""
    counts = {"true": truth.sum(0), "missed": (truth & ~answers).sum(0), "added": (answers & ~truth).sum(0)}
    levels, wrong = graph.levels[1:], counts["missed"] + counts["added"]
    by_level = {
        j: {key: int(x[levels == j].sum()) for key, x in counts.items()} for j in range(1, graph.height + 1)
    }
    by_node = {
        graph.decode([column + 1])[0]: {key: int(x[column]) for key, x in counts.items()}
        for column in wrong.argsort(descending=True, stable=True)[:_EXAMPLES].tolist()
        if wrong[column]
    }
    distances = (answers ^ truth).float() @ graph.lengths[1:]
    mistakes = [
        {
            "distance": float(distances[row]),
            "text": texts[row] if texts else None,
            "place": places[row],
            "truth": graph.decode_sets(truth[row : row + 1])[0],
            "answer": graph.decode_sets(answers[row : row + 1])[0],
        }
        for row in distances.argsort(descending=True, stable=True)[:_EXAMPLES].tolist()
        if distances[row]
    ]
    plots = [
        learning_plot(history, best_epoch, key, label)
        for key, label in (
            ("val/tree_distance", "Distance on validation rows"),
            ("train/loss", "Loss on training rows"),
        )
    ]
    tables = {"Level": {j: x for j, x in by_level.items() if any(x.values())}, "Node": by_node}
    write_page(
        path, "sets.html", graph, rows=len(truth), tables=tables, mistakes=mistakes, plots=plots, **shown
    )


class Count(NamedTuple):
    """The rows under one node of level 1. What is None needs validation rows that the model lacks."""

    node: int
    coded: int  # that are not flagged
    estimate: float  # of all that truly belong there
    low: float | None
    high: float | None
    usual: float | None  # its share of the validation rows


@dataclass(frozen=True, kw_only=True)
class Month:
    """What became of one file."""

    tree: Hierarchy
    file: str
    rows: int
    with_text: int
    coded: int
    recalled: int  # of the coded rows, those that the archive decided
    precision: float  # 0 if none was asked for
    expected: float | None  # the share of the validation rows that would not be flagged
    approximate: bool  # whether those were answered by the folds' models
    reasons: dict[str, int]  # the flagged rows
    counts: list[Count]  # the largest first
    warnings: list[str]  # how the rows are unlike the validation rows


def write_summary(path: str | Path, month: Month) -> None:
    """Write the page, whole or not at all."""
    write_page(path, "summary.html", month.tree, month=month)
