"""The plot of `hierloss compare`."""

from pathlib import Path

from pandas import DataFrame

from hierloss._report.style import BLUE, INK, PALE_BLUE, canvas
from hierloss.io._atomic import atomic_file


def write_comparison_plot(path: str | Path, results: DataFrame) -> None:
    """Write a PNG of each method's mean tree distance ± standard error, the best on top.

    `results` has a row per method, and the columns method, tree_distance, standard_error and seconds.
    """
    ranked = results.sort_values("tree_distance", kind="stable")
    distances, errors = ranked["tree_distance"], ranked["standard_error"].astype(float).fillna(0)
    places = range(len(ranked))
    captions = [
        f"{distance:.3f}" + (f" ± {error:.3f}" if error else "") + f"  in {seconds:,.1f} s"
        for distance, error, seconds in zip(distances, errors, ranked["seconds"], strict=True)
    ]
    with canvas(8, 0.9 + 0.34 * len(ranked)) as (figure, ax):
        colors = [BLUE if distance == distances.min() else PALE_BLUE for distance in distances]
        ax.barh(places, distances, height=0.62, color=colors)
        ax.hlines(places, distances - errors, distances + errors, color=INK, linewidth=1.5)
        ax.set_yticks(places, list(ranked["method"]), color=INK)
        ax.set(xlabel="Mean tree distance ± standard error (lower is better)", xlim=(0, None))
        ax.invert_yaxis()
        ax.grid(visible=False, axis="y")
        right = ax.secondary_yaxis("right")
        right.set_yticks(places, captions)
        right.spines["right"].set_visible(False)
        for side in (ax, right):
            side.tick_params(axis="y", length=0, pad=6)
        with atomic_file(Path(path)) as temporary:
            figure.savefig(temporary, format="png", dpi=160)
