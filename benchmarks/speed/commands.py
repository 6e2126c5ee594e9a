"""Whole commands, each in a process of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.speed.measure import Cost, Row, Setting


def rows(setting: Setting) -> Iterator[Row]:
    yield Row("`hierloss --help`", "one second", _command("--help")._replace(memory=None), Cost(1), 1)
    with TemporaryDirectory() as scratch:
        yield from _growth(Path(scratch))


def _growth(folder: Path) -> Iterator[Row]:
    """Whole commands on numeric rows, where reading, batching and writing are not hidden by an encoder."""
    labels, rng = [f"{a} > {b}" for a in range(10) for b in range(10)], np.random.default_rng(0)
    means, costs = rng.normal(size=(len(labels), 16)), {}
    for size in (100_000, 1_000_000):
        values = np.resize(means, (size, 16)) + rng.normal(size=(size, 16))
        file, run = folder / f"{size}.csv", folder / str(size)
        pd.DataFrame(values.round(3)).add_prefix("f").assign(label=list(islice(cycle(labels), size))).to_csv(
            file, index=False
        )
        costs["train", size] = _command(
            "train", "data=features", f"data.train={file}", "trainer.max_epochs=2", f"output_dir={run}"
        )
        costs["predict", size] = _command("predict", run / "model", file, "-o", run / "coded.csv")
    for name in ("train", "predict"):
        yield Row(
            f"`hierloss {name}`, a million rows",
            "100,000 rows",
            costs[name, 1_000_000],
            costs[name, 100_000],
            10,
        )


def _command(*arguments: str | Path) -> Cost:
    """The time of a whole process, start-up included, and the most memory that it was seen to hold."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "hierloss", *arguments], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            if (statm := Path(f"/proc/{process.pid}/statm")).exists():
                peak = max(peak, int(statm.read_text().split()[1]) * os.sysconf("SC_PAGESIZE"))
            time.sleep(0.01)
    if process.returncode:
        raise RuntimeError(f"hierloss {arguments[0]} failed")
    return Cost(time.perf_counter() - start, peak or None)
