"""`Classifier.predict`, `hierloss predict` and `hierloss evaluate`."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from hierloss import Classifier
from tests.toy import LABELS, toy_rows

COLUMNS = ["prediction", "level", "confidence", "review"]


@pytest.fixture(scope="module")
def classifier(run):
    return Classifier.load(run / "model")


def test_answers_keep_their_order_index_and_names(classifier):
    result = classifier.predict(pd.Series(list(LABELS.values()), index=list("uvwxyz")))
    assert list(result) == COLUMNS
    assert result.prediction.to_dict() == dict(zip("uvwxyz", LABELS, strict=True))
    assert list(result.level) == [3, 3, 2, 3, 3, 2]
    assert result.confidence.between(0.5, 1).all()
    assert not result.review.any()


def test_an_empty_text_gets_no_answer(classifier):
    result = classifier.predict(["", " \n", None, np.nan, "dog " * 10_000], top_k=1)
    assert list(result.prediction) == list(result.top1) == ["", "", "", "", "Animal > Dog"]
    assert (
        list(result.level == 0)
        == list(result.review)
        == list(result.confidence.isna())
        == [True] * 4 + [False]
    )


def test_no_rows_have_the_same_types_and_a_bare_string_is_refused(classifier):
    assert classifier.predict([], top_k=2).dtypes.equals(classifier.predict(["dog"], top_k=2).dtypes)
    with pytest.raises(TypeError, match="list"):
        classifier.predict("dog")


def test_top_k(classifier):
    result = classifier.predict(toy_rows(50, 5).text, top_k=99)
    confidence = result.filter(like="_confidence").to_numpy()
    assert confidence.shape == (50, 6)
    assert (np.diff(confidence) <= 0).all()
    assert (confidence.sum(1) < 1.001).all()
    assert all(set(row) == set(LABELS) for row in result.filter(regex=r"top\d$").to_numpy())


def test_precision_backs_off_and_shallow_answers_are_flagged(classifier):
    rows = toy_rows(3000, 7)
    plain, careful = classifier.predict(rows.text), classifier.predict(rows.text, precision=0.96)
    correct = np.array(
        [label.startswith(answer) for label, answer in zip(rows.label, careful.prediction, strict=True)]
    )
    assert correct[~careful.review].mean() > 0.95
    assert 1 < careful.level.mean() < plain.level.mean()
    assert list(classifier.predict(rows.text, min_level=3).review) == list(plain.level < 3)
    leaves = classifier.predict(rows.text, precision=0.9, leaves_only=True)
    assert list(leaves.review) == list(~leaves.prediction.isin(LABELS))
    with pytest.raises(ValueError, match=r"the most is 0\.9"):
        classifier.predict(["dog"], precision=0.999)
    with pytest.raises(ValueError, match="height, 3"):
        classifier.predict(["dog"], min_level=4)


@pytest.mark.parametrize(
    ("suffix", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet), ("xlsx", pd.read_excel)]
)
def test_a_file_keeps_its_rows_and_columns(cli, run, classifier, tmp_path, monkeypatch, suffix, read):
    monkeypatch.setattr("hierloss._classifier.classifier.CHUNK_ROWS", 2)
    (tmp_path / "new.csv").write_text("Id;TEXT\n01;dog bone\nNA;\n1.10;=owl hoot\n")
    output = tmp_path / f"coded.{suffix}"
    assert "1 flagged" in cli("predict", run / "model", tmp_path / "new.csv", "-o", output)
    coded = read(output, **{} if suffix == "parquet" else {"dtype": str, "keep_default_na": False})
    assert list(coded) == ["Id", "TEXT", *COLUMNS]
    assert (list(coded.Id), coded.TEXT[2]) == (["01", "NA", "1.10"], "=owl hoot")
    assert list(coded.prediction) == list(classifier.predict(list(coded.TEXT)).prediction)


def test_clashes_and_missing_columns(cli, run, tmp_path):
    file, output = tmp_path / "new.csv", tmp_path / "coded.csv"
    file.write_text("what,level\ndog,high\n")
    command = ["predict", run / "model", file, "-o", output]
    assert "--text" in cli(*command, fails=True)
    assert "--prefix" in cli(*command, "--text", "what", fails=True)
    assert "is the input" in cli(*command, "-o", file, fails=True)
    assert not output.exists()
    cli(*command, "--text", "what", "--prefix", "model_")
    assert list(pd.read_csv(output)) == ["what", "level", *(f"model_{name}" for name in COLUMNS)]


def test_codes_from_a_taxonomy_and_joined_columns(cli, overrides, tmp_path):
    (tmp_path / "codes.csv").write_text(
        "code,title\n01,Animal\n011,Hen\n012,Owl\n013,Dog\n02,Plant\n021,Fir\n022,Oak\n023,Rose\n"
    )
    rows = toy_rows(300).replace(dict(zip(LABELS, ["011", "012", "013", "021", "022", "023"], strict=True)))
    rows.assign(more="").to_csv(tmp_path / "rows.csv", index=False)
    files = [
        f"data.train={tmp_path / 'rows.csv'}",
        "data.val=null",
        "data.test=null",
        "data.text=[more,text]",
    ]
    cli("train", *overrides, *files, f"data.taxonomy={tmp_path / 'codes.csv'}", f"output_dir={tmp_path}")
    result = Classifier.load(tmp_path / "model").predict(["dog bark bone", ""], top_k=1)
    assert result[["prediction", "code", "top1_code"]].to_numpy().tolist() == [
        ["Animal > Dog", "013", "013"],
        [""] * 3,
    ]


def test_evaluate_gives_the_runs_figures(cli, run, toy):
    scores = json.loads(cli("evaluate", run / "model", toy / "test.csv", "--json"))
    saved = json.loads((run / "metrics.json").read_text())
    assert scores == pytest.approx({key: saved[f"test/{key}"] for key in scores}, abs=1e-6)
    assert f"{scores['tree_distance']:.3f}" in cli("evaluate", run / "model", toy / "test.csv")


def test_help_and_predict_import_only_what_they_need(run, toy, tmp_path):
    script = """
import sys
from hierloss._cli import main
assert "torch" not in sys.modules
assert main(sys.argv[1:]) == 0
assert not {"lightning", "pytorch_lightning", "hydra", "torchmetrics"} & set(sys.modules)
"""
    command = ["predict", run / "model", toy / "test.csv", "-o", tmp_path / "coded.csv"]
    done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
