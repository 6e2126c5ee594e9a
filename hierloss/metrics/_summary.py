"""The figures that a run and `hierloss evaluate` report."""

import torch
from torch import Tensor

from hierloss._core.hierarchy import Hierarchy
from hierloss.metrics._accuracy import Accuracy, Correctness, LevelAccuracy, MeanDepth
from hierloss.metrics._distance import TreeDistance
from hierloss.metrics._overlap import HierarchicalFScore, HierarchicalPrecision, HierarchicalRecall

_BINS = 15
_ROWS_AT_ONCE = 2**16


def summarize(tree: Hierarchy, preds: Tensor, target: Tensor) -> dict[str, float]:
    """Every single-number metric on node ids, of these rows alone: it never talks to other ranks."""
    metrics = {
        "tree_distance": TreeDistance(tree),
        "accuracy": Accuracy(tree),
        "macro_accuracy": Accuracy(tree, average="macro"),
        "correctness": Correctness(tree),
        "mean_depth": MeanDepth(tree),
        "precision": HierarchicalPrecision(tree),
        "recall": HierarchicalRecall(tree),
        "f1": HierarchicalFScore(tree),
        "f1_samples": HierarchicalFScore(tree, average="samples"),
        "f1_nodes": HierarchicalFScore(tree, average="nodes"),
    } | {f"accuracy_level_{j}": LevelAccuracy(tree, level=j) for j in range(1, tree.height + 1)}
    batches = [rows.cpu().flatten().split(_ROWS_AT_ONCE) for rows in (preds, target)]
    for metric in metrics.values():
        metric.distributed_available_fn = lambda: False
        for batch in zip(*batches, strict=True):
            metric.update(*batch)
    return {name: float(metric.compute()) for name, metric in metrics.items()}


def calibration_error(confidence: Tensor, correct: Tensor) -> float:
    """The expected calibration error in 15 bins of equal width. Rows of NaN confidence do not count."""
    rows, stated, right = confidence_bins(confidence, correct, _BINS)
    return float((stated - right).abs().sum() / rows.sum().clamp_min(1))


def confidence_bins(confidence: Tensor, correct: Tensor, bins: int) -> Tensor:
    """`[3, bins]`: the rows, summed confidence and correct rows of each equal stretch of 0 to 1."""
    answered = ~confidence.isnan().cpu()
    stated, right = confidence.cpu()[answered].double(), correct.cpu()[answered].double()
    index = (stated * bins).long().clamp(0, bins - 1)
    return stated.new_zeros(3, bins).index_add_(
        1, index, torch.stack([torch.ones_like(right), stated, right])
    )
