"""Whether the promise holds, on archives whose texts repeat in different ways."""

import io
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
from scipy.stats import binomtest

import hierloss
from benchmarks.office.trust import Row, rows_of
from hierloss._calibration.promise import Refusal
from hierloss._cli import main
from hierloss._settings import AnswerOptions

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


def audits(data: Path, draws: int = 10) -> Iterator[Row]:
    """How often a refused precision is granted after an audit of the size that the refusal names."""
    for name, size, precision in (
        ("hisco_repeats", 200, 0.95),
        ("hisco_repeats", 500, 0.98),
        ("copies", 300, 0.95),
    ):
        archive, new, taxonomy = split(data, name, 10)
        model = hierloss.fit(archive[:size], taxonomy=taxonomy, encoder="spelling", verbose=False)
        options = AnswerOptions(precision=precision, leaves_only=True)
        found: Row = {"archive": f"{size} rows of {name}", "precision": precision}
        if named := re.search(r"audit of about ([\d,]+)", _refusal(model, options)):
            found["named"] = rows = int(named[1].replace(",", ""))
            for factor in (0.5, 1, 2):
                samples = (new.sample(int(factor * rows), replace=True, random_state=x) for x in range(draws))
                with warnings.catch_warnings(action="ignore"):
                    granted = [not _refusal(model.calibrate(sample), options) for sample in samples]
                found[f"granted at {factor} times that"] = float(np.mean(granted))
        yield found


def _refusal(model: hierloss.Classifier, options: AnswerOptions) -> str:
    try:
        model.decider.check(options)
    except Refusal as refusal:
        return str(refusal)
    return ""


def three_months(data: Path) -> Iterator[Row]:
    """The guide's commands on hisco_repeats: an archive of 2,000 rows, and months of 2,600."""
    archive, new, taxonomy = split(data.resolve(), "hisco_repeats", 10)
    new = new.assign(id=[f"r{row}" for row in range(len(new))]).set_index("id")
    files, flags = ["archive.csv"], ["--precision", "0.95", "--leaves-only"]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        archive.to_csv("archive.csv", index=False)
        for at in range(3):
            rows, model, workbook = new[2600 * at : 2600 * (at + 1)], f"run{at}/model", f"review{at}.xlsx"
            rows[["text"]].to_csv("new.csv")
            start = [f"start_from=run{at - 1}/model"] * bool(at)
            train = [
                f"data.train=[{','.join(files)}]",
                f"data.taxonomy={taxonomy}",
                "encoder=spelling",
                *start,
            ]
            said = re.search(r"it should give (\d+%)", _run("train", *train, f"output_dir=run{at}"))
            _run("predict", model, "new.csv", "-o", "coded.xlsx", *flags)
            _run("review", model, "new.csv", "-o", workbook, *flags)
            lines = _code(workbook, rows.label)
            _run("merge", "coded.xlsx", workbook, "-o", f"final{at}.xlsx")
            final = pd.read_excel(f"final{at}.xlsx", dtype={"code": str, "final_code": str}, index_col="id")
            files.append(workbook)
            yield {
                "month": at + 1,
                "the run's forecast": said[1] if said else "",
                "coded": (~final.review).mean(),
                "precision": (final.code == rows.label)[~final.review].mean(),
                "lines for the coders": lines,
                "open rows": int((final.coded_by == "open").sum()),
            }


def _run(*arguments: str) -> str:
    with redirect_stdout(io.StringIO()) as said:
        assert main(arguments) == 0
    return said.getvalue()


def _code(workbook: str, labels: pd.Series) -> int:
    """The coders' part: each line gets the label of the row that it shows."""
    book = openpyxl.load_workbook(workbook)
    header, *lines = book.worksheets[0].rows
    final, row = ([cell.value for cell in header].index(name) for name in ("final code", "id"))
    for line in lines:
        line[final].value = labels[line[row].value]
    book.save(workbook)
    return len(lines)
