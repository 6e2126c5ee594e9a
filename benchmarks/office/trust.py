"""Whether the promise, the flags, the suspects and the month's page do what they say."""

import random
import string
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

import hierloss
from hierloss._core.tensors import taken
from hierloss._office.month import month_of
from hierloss._settings import AnswerOptions

Row = dict[str, Any]
FROZEN: Any = {"encoder_options": {"freeze": True}}


def rows_of(folder: Path, *splits: str) -> pd.DataFrame:
    return pd.concat([pd.read_csv(folder / f"{split}.csv.gz") for split in splits], ignore_index=True)


def trained(folder: Path, rows: pd.DataFrame, **options: Any) -> hierloss.Classifier:
    return hierloss.fit(rows, taxonomy=folder / "taxonomy.txt", verbose=False, **FROZEN | options)


def cost(data: Path) -> Iterator[Row]:
    """The CPU seconds of `fit` with and without folds, once the vectors are cached."""
    rows = rows_of(data / "naics", "train").sample(4000, random_state=0)
    trained(data / "naics", rows, max_epochs=1, folds=0, test_fraction=0)
    for name, options in (("data.folds=0", {"folds": 0}), ("the default", {})):
        start, model = time.process_time(), trained(data / "naics", rows, **options)
        seconds = time.process_time() - start
        yield {
            "run": name,
            "CPU seconds": round(seconds),
            "tree distance": model.metrics["test/tree_distance"],
        }


def unfamiliar(data: Path) -> Iterator[Row]:
    folder, chance = data / "clinc150_small", random.Random(1)
    model = trained(folder, rows_of(folder, "train"))

    def word() -> str:
        return "".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 10)))

    for name, texts in {
        "gibberish": [" ".join(word() for _ in range(chance.randint(1, 5))) for _ in range(1000)],
        "job titles (onet_titles)": rows_of(data / "onet_titles", "val").text[:1000],
        "job titles (isco_job_titles)": rows_of(data / "isco_job_titles", "val").text[:1000],
        "real rows": rows_of(folder, "test").text,
    }.items():
        answers = model.predict(texts, reason=True)
        yield {
            "texts": name,
            "unfamiliar": (answers.reason == "unfamiliar").mean(),
            "flagged": answers.review.mean(),
        }


def suspects(data: Path) -> Iterator[Row]:
    rows, chance = rows_of(data / "naics", "train"), np.random.default_rng(0)
    swapped, labels = chance.permutation(len(rows))[: len(rows) // 50], rows.label.copy()
    rows.loc[swapped, "label"] = labels[np.roll(swapped, 1)].to_numpy()
    found = hierloss.check(rows, taxonomy=data / "naics" / "taxonomy.txt", suspects=True)
    top = found.line[: len(swapped)] - 1
    yield {
        "rows": len(rows),
        "swapped": len(swapped),
        "of as many suspects": (rows.label != labels)[top].mean(),
    }


def months(data: Path, name: str, count: int = 200, size: int = 1000) -> Iterator[Row]:
    """Months drawn from a pool of new rows. A shifted one weighs each branch by e^(shift · a normal draw)."""
    rows = rows_of(data / name, "train").sample(frac=1, random_state=0)
    model, pool = trained(data / name, rows[:4000]), rows[4000:12000]
    options, chance = AnswerOptions(), np.random.default_rng(0)
    answers = model.answer(list(pool.text), options, probabilities=True)
    truth = model.tree.ancestors[model.tree.encode(pool.label), 1].numpy()
    for shift in (0, 0.2, 0.5, 1):
        warned, held, widths = [], [], []
        for _ in range(count):
            weights = np.exp(shift * chance.normal(size=truth.max() + 1))[truth]
            drawn = chance.choice(len(pool), size, replace=False, p=weights / weights.sum())
            month, true = (
                month_of(model.decider, options, taken(answers, drawn), ""),
                np.bincount(truth[drawn], minlength=1000),
            )
            warned.append(bool(month.warnings))
            held.append(fmean(x.low <= true[x.node] <= x.high for x in month.counts))
            binomial = sum(2 * 1.96 * np.sqrt(true * (1 - true / size)))
            widths.append(sum(x.high - x.low for x in month.counts) / binomial)
        quiet = [share for share, warning in zip(held, warned, strict=True) if not warning]
        yield {
            "data set": name,
            "shift": shift,
            "warned": fmean(warned),
            "held": fmean(held),
            "held, if not warned": fmean(quiet) if quiet else np.nan,
            "width, to binomial": fmean(widths),
        }
