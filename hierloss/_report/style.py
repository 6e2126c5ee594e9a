"""The look of every plot, whatever the user's own matplotlib settings."""

from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

INK, MUTED, RULE = "#1c2733", "#566372", "#e2e6eb"
BLUE, PALE_BLUE, ORANGE = "#1f5f99", "#93bfe3", "#c8501e"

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
def canvas(width: float, height: float) -> Iterator[tuple[Figure, Axes]]:
    """A figure of this size in inches, to be drawn and saved within the block."""
    with matplotlib.style.context(_SETTINGS, after_reset=True):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure, figure.subplots()
