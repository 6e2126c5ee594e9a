"""How good a model's answers are."""

from torch import Tensor

from hierloss._calibration.calibrator import is_correct
from hierloss._classifier.model import Answers
from hierloss._core.hierarchy import Hierarchy
from hierloss.metrics._summary import calibration_error, summarize

_HEADLINES = {
    "tree_distance": ("tree distance", ".3f"),
    "accuracy": ("exactly right", ".1%"),
    "answered": ("answered", ".1%"),
    "answered_correctness": ("correct, of those answered", ".1%"),
    "mean_depth": ("mean level", ".2f"),
    "f1": ("hierarchical F1", ".3f"),
    "calibration_error": ("calibration error", ".3f"),
}
_OF_ANSWERED = ("answered_correctness", "calibration_error")


def score(tree: Hierarchy, answers: Answers, target: Tensor, acceptable: Tensor) -> dict[str, float]:
    """The metrics over all rows, and three more of the answered rows: those not flagged for review."""
    answered, correct = acceptable[answers.nodes], is_correct(tree, answers.nodes, target)
    return summarize(tree, answers.nodes, target) | {
        "answered": float(answered.double().mean()),
        "answered_correctness": float(correct[answered].double().mean()) if answered.any() else 1.0,
        "calibration_error": calibration_error(answers.confidence[answered], correct[answered]),
    }


def score_table(title: str, columns: dict[str, dict[str, float]]) -> str:
    """The headline figures as text, in a column for each set of scores."""
    lines = [[title, *(columns if len(columns) > 1 else [""])]]
    for key, (name, style) in _HEADLINES.items():
        lines.append(
            [
                name,
                *(
                    format(s[key], style) if s["answered"] or key not in _OF_ANSWERED else "-"
                    for s in columns.values()
                ),
            ]
        )
    width = max(len(line[0]) for line in lines)
    return "\n".join(
        (name.ljust(width) + "".join(f"{cell:>11}" for cell in cells)).rstrip() for name, *cells in lines
    )
