"""Findings to report on."""

import torch

from hierloss._report.outcomes import Findings, OperatingPoint


def findings(tree, prediction, target, *, confidence=0.75, **changes):
    """A run with these answers, given as node ids or as labels."""
    prediction, target = (v if isinstance(v, torch.Tensor) else tree.encode(v) for v in (prediction, target))
    usual = {
        "method": "cascade",
        "encoder": "some/encoder",
        "split": "test",
        "rows": {"train": 1200, "validation": 100, "test": len(target)},
        "texts": [f"text {i}" for i in range(len(target))],
        "history": [
            {"epoch": e, "train/loss": 3 / e, "val/tree_distance": 1 + abs(e - 2)} for e in (1, 2, 3)
        ],
        "best_epoch": 2,
        "tradeoff": [
            OperatingPoint(0, torch.nan, 0),
            OperatingPoint(0.5, 1, 0.6),
            OperatingPoint(1, 0.6, 1.5),
        ],
        "promises": {0.9: OperatingPoint(0.625, 0.912, 0.8), 0.995: None},
    }
    confidence = torch.where(prediction != tree.root, confidence, torch.nan)
    return Findings(tree=tree, prediction=prediction, target=target, confidence=confidence, **usual | changes)
