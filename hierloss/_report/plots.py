"""Every plot. Those of the page are SVG in data URLs, and hold no user text, which a browser sets better."""

import base64
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pandas import DataFrame

from hierloss._report.outcomes import Bin, OperatingPoint
from hierloss._tables.writers import atomic_file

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


@contextmanager
def _canvas(width: float, height: float) -> Iterator[tuple[Figure, Axes]]:
    """A figure of this size in inches, to be drawn and saved within the block."""
    with matplotlib.style.context(_SETTINGS, after_reset=True):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure, figure.subplots()


def tradeoff_plot(curve: list[OperatingPoint], default: OperatingPoint, field: str, label: str) -> str:
    """Correctness against another `field` of the points."""
    points = [point for point in curve if point.coverage > 0]
    with _canvas(*_SIZE) as (figure, ax):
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
    with _canvas(*_SIZE) as (figure, ax):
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
    with _canvas(*_SIZE) as (figure, ax):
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
    with _canvas(*_SIZE) as (figure, ax):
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


def write_comparison_plot(path: str | Path, results: DataFrame, distance: str = "tree_distance") -> None:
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
    with _canvas(8, 0.9 + 0.34 * len(ranked)) as (figure, ax):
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
        with atomic_file(Path(path)) as temporary:
            figure.savefig(temporary, format="png", dpi=160)
