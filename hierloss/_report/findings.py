"""What a run hands to the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hierloss._core.hierarchy import Hierarchy


class OperatingPoint(NamedTuple):
    """What one rule for backing off gives on a set of rows."""

    coverage: float  # the share of the rows that are answered
    correctness: float  # among the answered rows; not read where there are none
    mean_level: float  # over all rows, an unanswered one being 0


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A trained model's results on one split."""

    tree: Hierarchy
    method: str
    encoder: str
    split: str  # "test" or "validation"
    rows: dict[str, int]  # of every split
    target: Tensor
    prediction: Tensor
    confidence: Tensor  # NaN where the prediction is the root
    texts: Sequence[str] | None  # None for numeric data
    history: list[dict[str, float]]  # "epoch" from 1, "train/loss" and "val/tree_distance"
    best_epoch: int
    tradeoff: list[OperatingPoint]  # from strict to loose
    promises: dict[float, OperatingPoint | None]  # by `--precision`; None where the model refuses it
