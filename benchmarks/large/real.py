"""Runs on real data sets, with the defaults."""

import os
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import hierloss
from benchmarks.large import rivals
from hierloss.metrics._sets import ndcg

Figures = dict[str, float]


def with_memory(measure: Callable[[], Figures]) -> Figures:
    """For a fresh process, whose output goes nowhere: Omikuji's progress bars would bury the tables."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    return measure() | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def _read(folder: Path, split: str) -> pd.DataFrame:
    return pd.read_csv(folder / f"{split}.csv.gz", dtype=str, keep_default_na=False)


def of_sets(folder: Path, system: str | dict[str, Any]) -> Figures:
    """A rival by its name, or hierloss by the options of `fit`. The seconds leave the test rows out."""
    train, val, test = (_read(folder, split) for split in ("train", "val", "test"))
    start = time.process_time()
    if isinstance(system, str):
        rank = rivals.fit(system, list(train.text), list(train.label.str.split("|")))
    else:
        options = {"taxonomy": folder / "taxonomy.csv", "label_sep": "|", "test_fraction": 0, **system}
        model = hierloss.fit(train, val, **options, verbose=False)

        def rank(texts: list[str]) -> list[list[str]]:
            return model.predict(texts, top_k=5).filter(regex=r"top\d_code").to_numpy().tolist()

    trained = time.process_time()
    ranked, truths = rank(list(test.text)), list(test.label.str.split("|"))
    speed = len(test) / (time.process_time() - trained)
    hits = torch.tensor(
        [[x in truth for x in [*top, *[""] * 5][:5]] for top, truth in zip(ranked, truths, strict=True)]
    )
    return {
        "nDCG@5": float(ndcg(hits, torch.tensor(list(map(len, truths)))).mean()),
        "first label right": float(hits[:, 0].float().mean()),
        "CPU seconds": trained - start,
        "rows a second": speed,
    }


def of_tree(folder: Path, options: dict[str, Any], rows: int | None = None) -> Figures:
    """With so many `rows` there are folds, and otherwise the validation file serves."""
    train, val, test = (_read(folder, split) for split in ("train", "val", "test"))
    given = (train.sample(rows, random_state=0), None) if rows else (train, val)
    taxonomy, start = next(folder.glob("taxonomy.*")), time.process_time()
    model = hierloss.fit(*given, test, taxonomy=taxonomy, **options, verbose=False)
    return {
        "tree distance": model.metrics["test/tree_distance"],
        "first label right": model.metrics["test/top1_accuracy"],
        "CPU seconds": time.process_time() - start,
    }
