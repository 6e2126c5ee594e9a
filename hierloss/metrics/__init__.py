"""torchmetrics metrics that know the tree."""

from hierloss.metrics._accuracy import Accuracy, Correctness, LevelAccuracy, MeanDepth
from hierloss.metrics._confusion import ConfusionMatrix
from hierloss.metrics._distance import TreeDistance, TreeDistanceAtK
from hierloss.metrics._overlap import HierarchicalFScore, HierarchicalPrecision, HierarchicalRecall
from hierloss.metrics._ranking import RankingError

__all__ = [
    "Accuracy",
    "ConfusionMatrix",
    "Correctness",
    "HierarchicalFScore",
    "HierarchicalPrecision",
    "HierarchicalRecall",
    "LevelAccuracy",
    "MeanDepth",
    "RankingError",
    "TreeDistance",
    "TreeDistanceAtK",
]
