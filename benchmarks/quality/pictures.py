"""Draw the README's pictures: one from the demo's model, and one from the table in docs/fine-tuning.md."""

import argparse
import re
from pathlib import Path
from statistics import geometric_mean
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter, PercentFormatter, ScalarFormatter

import hierloss
from hierloss._report.pages import BLUE, INK, MUTED, ORANGE, PALE_BLUE, canvas

DOCS = Path(__file__).parents[2] / "docs"
TEXT = "ulcer"
_CHILDREN = 3  # the likeliest, of each node on the way


def backing_off(ax: Axes, model: hierloss.Classifier, text: str) -> None:
    """The likeliest branches level by level, with the way to the answer in colour."""
    tree, p = model.tree, model.probabilities([text])[0]
    answer = int(tree.encode(model.predict([text]).prediction)[0])
    way, parent = tree.ancestors[answer].tolist(), tree.root
    box = {"boxstyle": "round,pad=0.45", "linewidth": 1.2}
    ax.text(0.08, 1, fill(f"“{text}”", 14), ha="center", va="center", fontsize=11, style="italic")
    start = (0.33, 1)
    for level in range(1, tree.height + 1):
        children = sorted(tree.children(parent).tolist(), key=lambda node: -p[node])[:_CHILDREN]
        for node, height in zip(children, (1, 2, 0), strict=False):
            colour = BLUE if node in way else MUTED
            ax.plot(
                [start[0], level - 0.38, level],
                [start[1], height, height],
                color=colour,
                lw=0.5 + 4 * p[node],
                zorder=0,
            )
            look = {"facecolor": BLUE if node == answer else PALE_BLUE if node in way else "white"}
            words = f"{fill(tree.names[node], 27, max_lines=2, placeholder='…')}\n{p[node]:.0%}"
            ax.text(
                level,
                height,
                words + " · the answer" * (node == answer),
                ha="center",
                va="center",
                color="white" if node == answer else INK,
                bbox=box | look | {"edgecolor": colour},
            )
        parent, start = children[0], (level + 0.38, 1)
    ax.set(xlim=(-0.2, tree.height + 0.5), ylim=(-0.5, 2.5))
    ax.set_axis_off()


def quality_and_time(ax: Axes, page: str) -> None:
    """Geometric means over the sets, for the systems that have run on all of them."""
    lines = (line.strip("| ").split(" | ") for line in page.splitlines() if line.startswith("| "))
    rows = {name: re.findall(r"(\d\.\d+), \S+, (\d+) s", " ".join(cells)) for name, *cells in lines}
    whole = {name: cells for name, cells in rows.items() if len(cells) == len(rows["hierloss"])}
    points = {
        name: [geometric_mean(map(float, x)) for x in zip(*cells, strict=True)]
        for name, cells in whole.items()
    }
    for name, (distance, seconds) in points.items():
        place, colour = (seconds, distance / points["hierloss"][0]), BLUE if "hierloss" in name else ORANGE
        ax.plot(*place, "o", color=colour, markersize=9)
        offset = (0, -15 if name == "hierloss" else 9)
        ax.annotate(name, place, xytext=offset, textcoords="offset points", ha="center", color=colour)
    ax.set(xscale="log", xlabel="CPU seconds to train", ylabel="Tree distance, to that of hierloss")
    ax.set_title(f"On {len(rows['hierloss'])} training sets; lower is better", loc="left")
    ax.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.margins(0.2)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.quality.pictures", description=__doc__)
    parser.add_argument("--model", default="runs/1/model", help="the one that `make demo` trains")
    parser.add_argument("--text", default=TEXT)
    args = parser.parse_args()
    with canvas(9, 2.8) as (figure, ax):
        backing_off(ax, hierloss.Classifier.load(args.model), args.text)
        figure.savefig(DOCS / "pictures/backing-off.png", dpi=150)
    with canvas(6, 3.2) as (figure, ax):
        quality_and_time(ax, (DOCS / "fine-tuning.md").read_text(encoding="utf-8"))
        figure.savefig(DOCS / "pictures/quality-and-time.png", dpi=150)


if __name__ == "__main__":
    main()
