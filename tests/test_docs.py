import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from tests.office.test_review import fill
from tests.toy import office_rows

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and page.stem not in ("choosing-a-method", "files", "metrics")],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, docs_folder):
    exec(examples(page), {})


def test_dasks_workers_give_the_answers_that_one_process_does(coder):
    import dask.dataframe
    from dask.distributed import Client

    exec(examples(ROOT / "docs/serving.md"), shown := {})
    rows = office_rows(40, 3)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        coded = shown["code_with_dask"](
            client, dask.dataframe.from_pandas(rows, npartitions=4), coder
        ).compute()
    assert list(coded.prediction) == list(coder.predict(rows).prediction) and list(coded.text) == list(
        rows.text
    )


def test_the_guides_commands_run_as_a_month_goes(cli, docs_folder, office):
    pd.read_csv(office / "codes.csv", dtype=str).to_excel("naics.xlsx", index=False)
    office_rows(500).to_excel("archive.xlsx", index=False)
    month = office_rows(200, 1)
    month.drop(columns="label").to_excel("new.xlsx", index=False)
    for line in re.findall(r"^hierloss (.*)", (ROOT / "docs/guide.md").read_text(), re.MULTILINE):
        command = shlex.split(line)
        quick = ["trainer.max_epochs=3", "encoder.spelling=16", "method.lr=3e-2"]
        cli(*command, *(quick if command[0] in ("train", "check") else []))
        if command[0] == "review":  # the coders' turn
            fill("review.xlsx", lambda line: dict(month.to_numpy())[line.text])
    assert (pd.read_excel("final.xlsx", dtype=str).final_code == month.label).all()
    coded = pd.read_excel("coded.xlsx", dtype={"code": str})
    assert (coded.code == month.label)[~coded.review].mean() > 0.9
    assert "test_earlier/tree_distance" in Path("run2/metrics.json").read_text()
    assert Path("audited_model/model.json").exists() and Path("month.html").exists()


def test_the_commands_for_experiments_run(cli, docs_folder, optuna, monkeypatch):
    monkeypatch.setattr("hierloss.training._results.write_report", lambda *_: None)
    text = (ROOT / "docs/experiments.md").read_text().replace("\\\n", "").replace("n_trials=20", "n_trials=2")
    text = text.replace("seeds=3", "seeds=1")
    for line in re.findall(r"^hierloss (.*)", text, re.MULTILINE):
        cli(*shlex.split(line), "trainer.max_epochs=1", "data.folds=0")
    assert Path("sweep/3/metrics.json").exists()
    assert "encoder.dropout" in Path("search/optimization_results.yaml").read_text()
