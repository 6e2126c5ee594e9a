"""Pages that need no script and no other file, and their plots: a run's report, and a month's summary.

A page's plots are SVG in data URLs, and hold no user text, which a browser sets better.
"""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame
from torch import Tensor

from hierloss._classifier.tasks import SetErrors
from hierloss._core.graph import LabelGraph
from hierloss._core.hierarchy import Hierarchy, outline, size_of, tables_of
from hierloss._report.outcomes import Bin, Findings, OperatingPoint, Outcomes, likely_range
from hierloss._tables.output import Output

INK, MUTED, RULE = "#1c2733", "#566372", "#e2e6eb"
BLUE, PALE_BLUE, ORANGE = "#1f5f99", "#93bfe3", "#c8501e"

_SIZE = (4.0, 2.9)  # narrow enough to be read on a phone
_SETTINGS = {
    "axes.axisbelow": True,
    "axes.edgecolor": MUTED,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": RULE,
    "legend.edgecolor": "#b8c0c9",
    "lines.linewidth": 2,
    "svg.hashsalt": "hierloss",
    "text.color": INK,
    "text.parse_math": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}
_EXAMPLES = 10


@contextmanager
def canvas(width: float, height: float) -> Iterator[tuple[Figure, Axes]]:
    """A figure of this size in inches, to be drawn and saved within the block."""
    with matplotlib.style.context(_SETTINGS, after_reset=True):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure, figure.subplots()


def tradeoff_plot(curve: list[OperatingPoint], default: OperatingPoint, field: str, label: str) -> str:
    """Correctness against another `field` of the points."""
    points = [point for point in curve if point.coverage > 0]
    with canvas(*_SIZE) as (figure, ax):
        x, y = [getattr(point, field) for point in points], [point.correctness for point in points]
        ax.plot(x, y, color=BLUE, marker="o" if len(set(points)) < 10 else "", markersize=4)
        if default.coverage > 0:
            ax.plot(getattr(default, field), default.correctness, "D", color=ORANGE, label="Default answers")
            ax.legend(loc="lower left", handletextpad=0.2)
        ax.set(xlabel=label, ylabel="Answers that are correct")
        low, high = ax.get_ylim()
        ax.set_ylim(max(min(low, 0.9), -0.02), min(high, 1 + (1 - min(low, 0.9)) / 25))
        ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        ax.yaxis.set_major_formatter(_percent)
        if field == "coverage":
            left = max(min(ax.get_xlim()[0], 0.9), 0)
            ax.set_xlim(left, 1 + (1 - left) / 25)
            ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
            ax.xaxis.set_major_formatter(_percent)
        return _data_url(figure)


def reliability_plot(bins: list[Bin]) -> str:
    """Correctness against stated confidence, with the range that chance allows."""
    _, stated, right, low, high = zip(*bins, strict=True)
    with canvas(*_SIZE) as (figure, ax):
        ax.plot([0, 1], [0, 1], "--", color=MUTED, linewidth=1, label="Ideal")
        ax.vlines(stated, low, high, color=PALE_BLUE, linewidth=3)
        ax.plot(stated, right, "o", color=BLUE, markersize=5, label="This model")
        start = max(min(*stated, *right, 0.6) - 0.1, -0.02)
        ax.set(xlim=(start, 1.02), ylim=(start, 1.02))
        ax.set(xlabel="Confidence stated", ylabel="Answers that are correct")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_formatter(_percent)
        ax.legend(loc="best")
        return _data_url(figure)


def counts_plot(bins: list[Bin]) -> str:
    """The number of answers in each tenth of confidence."""
    with canvas(*_SIZE) as (figure, ax):
        middles = [(min(int(group.confidence * 10), 9) + 0.5) / 10 for group in bins]
        bars = ax.bar(middles, [group.rows for group in bins], width=0.09, color=BLUE)
        ax.bar_label(bars, fmt="{:,.0f}", fontsize=7, padding=2)
        ax.set(xlim=(0, 1.02), xlabel="Confidence stated", ylabel="Answers")
        ax.margins(y=0.1)
        ax.grid(visible=False, axis="x")
        ax.xaxis.set_major_formatter(_percent)
        ax.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        return _data_url(figure)


def learning_plot(history: list[dict[str, float]], best_epoch: int, key: str, label: str) -> str | None:
    """One figure of the history by epoch, or None if it was never a number."""
    values = {entry["epoch"]: entry[key] for entry in history if math.isfinite(entry.get(key, math.nan))}
    if not values:
        return None
    with canvas(*_SIZE) as (figure, ax):
        marker = "o" if len(values) <= 30 else ""
        ax.plot(list(values), list(values.values()), color=BLUE, marker=marker, markersize=4)
        if best_epoch in values:
            ax.plot(best_epoch, values[best_epoch], "D", color=ORANGE, label="The model that was kept")
            ax.legend(loc="best", handletextpad=0.2)
        ax.set(xlabel="Passes over the training rows", ylabel=label)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return _data_url(figure)


def _percent(share: float, _position: float) -> str:
    return f"{round(share * 100, 6):g}%"


def _data_url(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def write_comparison_plot(output: Output, results: DataFrame, distance: str = "tree_distance") -> None:
    """Write a PNG of each method's mean `distance` ± standard error, the best on top.

    `results` has a row per method, and the columns method, that distance, standard_error and seconds.
    """
    ranked = results.sort_values(distance, kind="stable")
    distances, errors = ranked[distance], ranked["standard_error"].astype(float).fillna(0)
    places = range(len(ranked))
    captions = [
        f"{mean:.3f}" + (f" ± {error:.3f}" if error else "") + f"  in {seconds:,.1f} s"
        for mean, error, seconds in zip(distances, errors, ranked["seconds"], strict=True)
    ]
    with canvas(8, 0.9 + 0.34 * len(ranked)) as (figure, ax):
        colors = [BLUE if mean == distances.min() else PALE_BLUE for mean in distances]
        ax.barh(places, distances, height=0.62, color=colors)
        ax.hlines(places, distances - errors, distances + errors, color=INK, linewidth=1.5)
        ax.set_yticks(places, list(ranked["method"]), color=INK)
        ax.set(xlabel=f"Mean {distance.replace('_', ' ')} ± standard error (lower is better)", xlim=(0, None))
        ax.invert_yaxis()
        ax.grid(visible=False, axis="y")
        right = ax.secondary_yaxis("right")
        right.set_yticks(places, captions)
        right.spines["right"].set_visible(False)
        for side in (ax, right):
            side.tick_params(axis="y", length=0, pad=6)
        with output.draft() as temporary:
            figure.savefig(temporary, format="png", dpi=160)


def write_report(output: Output, findings: Findings) -> None:
    """Write the page for `findings`, whole or not at all."""
    if not len(findings.target):
        raise ValueError(f"there are no {findings.split} rows to report on")
    outcomes = Outcomes(findings)
    write_page(
        output,
        "report.html",
        findings.tree,
        run=findings,
        size=size_of(findings.tree),
        outline=outline(findings.tree),
        outcomes=outcomes,
        plots=_plots(findings, outcomes),
        likely_range=likely_range,
    )


def write_page(output: Output, template: str, tree: Any, **values: object) -> None:
    environment = Environment(
        loader=PackageLoader("hierloss._report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=percent, number="{:,}".format, file_name=lambda file: Path(file).name)
    output.write_text(
        environment.get_template(template).render(tree=tree, steps=partial(_steps, tree), **values)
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
    output: Output,
    graph: LabelGraph,
    *,
    answers: Tensor,
    truth: Tensor,
    errors: SetErrors,
    texts: Sequence[str] | None,
    places: Sequence[tuple[str, int]],
    history: list[dict[str, float]],
    best_epoch: int,
    **shown: Any,
) -> None:
    """`answers` and `truth` are each row's labels. The template names what else is `shown`."""
    counts = errors._asdict()
    distances = counts.pop("distances")
    levels, wrong = graph.levels[1:], counts["missed"] + counts["added"]
    by_level = {
        j: {key: int(x[levels == j].sum()) for key, x in counts.items()} for j in range(1, graph.height + 1)
    }
    by_node = {
        graph.decode([column + 1])[0]: {key: int(x[column]) for key, x in counts.items()}
        for column in wrong.argsort(descending=True, stable=True)[:_EXAMPLES].tolist()
        if wrong[column]
    }
    mistakes = [
        {
            "distance": float(distances[row]),
            "text": texts[row] if texts else None,
            "place": places[row],
            "truth": graph.decode(truth[row][truth[row] > 0]),
            "answer": graph.decode(answers[row][answers[row] > 0]),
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
        output, "sets.html", graph, rows=len(truth), tables=tables, mistakes=mistakes, plots=plots, **shown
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
    expected: (
        float | None
    )  # the share of the rows that would not be flagged, were they like the validation rows
    measured: dict[str, dict[str, float]]  # an audit's `precisions`
    reasons: dict[str, int]  # the flagged rows
    counts: list[Count]  # the largest first
    warnings: list[str]  # how the rows are unlike the validation rows


def write_summary(output: Output, month: Month) -> None:
    """Write the page, whole or not at all."""
    write_page(output, "summary.html", month.tree, month=month)


def is_summary(file: Path) -> bool:
    """Whether a file is a page that `write_summary` wrote."""
    with file.open("rb") as page:
        return b'<p class="kicker">Summary of ' in page.read(100_000)
