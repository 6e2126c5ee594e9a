"""torchmetrics metrics that know the tree, or the graph."""

from hierloss.metrics._sets import MicroAveragePrecision, NdcgAtK, PrecisionAtK, RecallAtK, SetDistance, SetF1
from hierloss.metrics._trees import (
    Accuracy,
    ConfusionMatrix,
    Correctness,
    HierarchicalFScore,
    HierarchicalPrecision,
    HierarchicalRecall,
    LevelAccuracy,
    MeanDepth,
    RankingError,
    TreeDistance,
    TreeDistanceAtK,
)

__all__ = [
    "Accuracy",
    "ConfusionMatrix",
    "Correctness",
    "HierarchicalFScore",
    "HierarchicalPrecision",
    "HierarchicalRecall",
    "LevelAccuracy",
    "MeanDepth",
    "MicroAveragePrecision",
    "NdcgAtK",
    "PrecisionAtK",
    "RankingError",
    "RecallAtK",
    "SetDistance",
    "SetF1",
    "TreeDistance",
    "TreeDistanceAtK",
]
