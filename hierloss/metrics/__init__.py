"""torchmetrics metrics that know the tree, or the graph."""

from hierloss.metrics._answers import (
    Accuracy,
    Correctness,
    HierarchicalFScore,
    HierarchicalPrecision,
    HierarchicalRecall,
    LevelAccuracy,
    MeanDepth,
    TreeDistance,
    TreeDistanceAtK,
)
from hierloss.metrics._confusion import ConfusionMatrix
from hierloss.metrics._ranking import RankingError
from hierloss.metrics._sets import MicroAveragePrecision, NdcgAtK, PrecisionAtK, RecallAtK, SetDistance, SetF1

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
