"""The page's plots, as SVG in data URLs. They hold no user text, which the browser sets better."""

import base64
import io
import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hierloss._report.findings import OperatingPoint
from hierloss._report.outcomes import Bin
from hierloss._report.style import BLUE, MUTED, ORANGE, PALE_BLUE, canvas

_SIZE = (4.0, 2.9)  # narrow enough to be read on a phone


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
