"""Whether the promise holds, on archives whose texts repeat in different ways."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

import hierloss
from benchmarks.office.trust import Row, rows_of
from hierloss._calibration.promise import Refusal

ARCHIVES = ("hisco_repeats", "naics", "disputed", "copies")
OPTIONS: Any = {"precision": 0.95, "leaves_only": True}


def split(data: Path, name: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame, Path]:
    """An archive, new rows from the same source, and their taxonomy.

    `disputed` is hwu64 with ten texts that make 29% of the rows and are coded 80/20. In `copies`, half of an
    archive of hwu64 is there three times, and no new row repeats it.
    """
    chance = np.random.default_rng(seed)
    if name == "hisco_repeats":
        rows = pd.read_csv(data / name / "rows.csv.gz", dtype=str).sample(frac=1, random_state=seed)
        return rows[:2000], rows[2000:], data / name / "taxonomy.csv"
    folder = data / ("naics" if name == "naics" else "hwu64")
    rows = rows_of(folder, "train").sample(frac=1, random_state=seed)[:8000]
    if name == "disputed":
        frequent = rows[:10].sample(round(len(rows) * 0.29 / 0.71), replace=True, random_state=seed)
        other = frequent.text.map(dict(zip(rows.text[:10], rows.label[10:20], strict=True)))
        frequent["label"] = np.where(chance.random(len(frequent)) < 0.2, other, frequent.label)
        rows = pd.concat([rows[10:], frequent]).sample(frac=1, random_state=seed)
    size = 4000 if name == "naics" else 2000
    archive = pd.concat([rows[:size], *[rows[: size // 2]] * 2]) if name == "copies" else rows[:size]
    return archive, rows[size:], folder / "taxonomy.txt"


def one_split(data: Path, name: str, seed: int) -> Row:
    archive, new, taxonomy = split(data, name, seed)
    model = hierloss.fit(archive, taxonomy=taxonomy, encoder="spelling", seed=seed, verbose=False)
    try:
        scores = model.evaluate(new, **OPTIONS)
    except Refusal:
        return {"coded": 0.0, "expected": np.nan, "precision": np.nan, "below": False}
    answered, precision = round(scores["answered"] * len(new)), scores["answered_correctness"]
    below = answered and binomtest(round(precision * answered), answered, 0.95, "less").pvalue < 0.025
    expected = hierloss.summarize_month(model, new, **OPTIONS)["expected"]
    return {"coded": scores["answered"], "expected": expected, "precision": precision, "below": bool(below)}


def promise(data: Path, seeds: range, archives: tuple[str, ...] = ARCHIVES) -> Iterator[Row]:
    for name in archives:
        found = pd.DataFrame([one_split(data, name, seed) for seed in seeds])
        yield {
            "archive": name,
            "refused": int(found.precision.isna().sum()),
            "coded": found.coded.mean(),
            "least coded": found.coded.min(),
            "precision": found.precision.mean(),
            "least precision": found.precision.min(),
            "below, beyond sampling error": int(found.below.sum()),
            "expected share's worst error": (found.expected / found.coded - 1).abs().max(),
        }
