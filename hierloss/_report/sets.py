"""report.html for a model of sets of labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from hierloss._core.graph import LabelGraph
from hierloss._report.page import write_page
from hierloss._report.plots import learning_plot

_EXAMPLES = 10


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
