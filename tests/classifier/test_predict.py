"""`Classifier.predict`, `hierloss predict` and `hierloss evaluate`."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from hierloss import Classifier
from tests.toy import LABELS, office_rows, toy_rows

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


def test_precision_backs_off_and_shallow_answers_are_flagged(classifier, coder):
    rows = toy_rows(3000, 7)
    plain, careful = classifier.predict(rows.text), classifier.predict(rows.text, precision=0.96)
    correct = np.array(
        [label.startswith(answer) for label, answer in zip(rows.label, careful.prediction, strict=True)]
    )
    assert correct[~careful.review].mean() > 0.95
    levels = [coder.predict(office_rows(300, 1), precision=p).level.mean() for p in (0.98, 0.8)]
    assert 1 < levels[0] < levels[1]
    unfamiliar = classifier.predict(rows.text, reason=True).reason == "unfamiliar"
    assert unfamiliar.mean() < 0.03
    assert list(classifier.predict(rows.text, min_level=3).review) == list(unfamiliar | (plain.level < 3))
    leaves = classifier.predict(rows.text, precision=0.9, leaves_only=True)
    assert list(leaves.review) == list(unfamiliar | ~leaves.prediction.isin(LABELS))
    with pytest.raises(ValueError, match=r"the most is 0\.9"):
        classifier.predict(["dog"], precision=0.999)
    with pytest.raises(ValueError, match="height, 3"):
        classifier.predict(["dog"], min_level=4)


@pytest.mark.parametrize(
    ("suffix", "read"),
    [("csv", partial(pd.read_csv, sep=";")), ("parquet", pd.read_parquet), ("xlsx", pd.read_excel)],
)
def test_a_file_keeps_its_rows_and_columns(cli, run, classifier, tmp_path, monkeypatch, suffix, read):
    monkeypatch.setattr("hierloss._tables.reading._ROWS_AT_ONCE", 2)
    (tmp_path / "new.csv").write_text("Id;TEXT\n01;dog bone\nNA;\n1.10;=owl hoot\n")
    output = tmp_path / f"coded.{suffix}"
    expected = classifier.predict(["dog bone", "", "=owl hoot"])
    assert f"{expected.review.sum()} flagged" in cli(
        "predict", run / "model", tmp_path / "new.csv", "-o", output
    )
    coded = read(output, **{} if suffix == "parquet" else {"dtype": str, "keep_default_na": False})
    assert list(coded) == ["Id", "TEXT", *COLUMNS]
    assert (list(coded.Id), coded.TEXT[2]) == (["01", "NA", "1.10"], "'" * (suffix == "csv") + "=owl hoot")
    assert list(coded.prediction) == list(expected.prediction)


def test_csv_for_a_spreadsheet(cli, run, tmp_path):
    (file := tmp_path / "new.csv").write_text("text;n\n=café;1\n", encoding="utf-8")
    command = ["predict", run / "model", file, "-o", output := tmp_path / "coded.csv"]
    said = cli(*command)
    assert "before them: 1. --keep-formulas" in said and "add --bom" in said
    assert output.read_bytes().startswith(b"text;") and "\n'=café;" in output.read_text("utf-8")
    said = cli(*command, "--bom", "--keep-formulas")
    assert "--bom" not in said and "formulas" not in said
    assert output.read_text("utf-8").startswith("\ufefftext;") and "\n=café;" in output.read_text("utf-8")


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
    said = cli(
        "train", *overrides, *files, f"data.taxonomy={tmp_path / 'codes.csv'}", f"output_dir={tmp_path}"
    )
    assert "Kind codes: nested by the codes' digits, code 'code', title 'title'." in said
    assert "Animal [01]\n    Hen [011]" in (tmp_path / "report.html").read_text()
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


def test_python_evaluates_a_file_or_a_frame_as_the_command_does(cli, run, classifier, toy):
    file = toy / "test.csv"
    scores = json.loads(
        cli("evaluate", run / "model", file, "--json", "--precision", "0.9", "--min-level", "2")
    )
    rows, options = pd.read_csv(file), {"precision": 0.9, "min_level": 2}
    assert (
        classifier.evaluate(file, **options)
        == classifier.evaluate((rows.text, rows.label), **options)
        == scores
    )
    assert classifier.evaluate(rows.set_axis(["a", "b"], axis=1), text="a", label="b", **options) == scores
    assert classifier.metrics == json.loads((run / "metrics.json").read_text())


def test_a_frame_with_the_training_columns_keeps_every_row(classifier, monkeypatch):
    monkeypatch.setattr("hierloss._classifier.classifier.CHUNK_ROWS", 2)
    table = pd.DataFrame({"Text ": ["dog bone", None, "owl"], 7: [{}, None, object()]}, index=[5, 5, 2])
    pd.testing.assert_frame_equal(classifier.predict(table), classifier.predict(table["Text "]))
    assert list(classifier.predict(table).level > 0) == [True, False, True]
    with pytest.raises(ValueError, match="no column 'text'"):
        classifier.predict(table[[7]])


def test_probabilities_add_up_the_tree_and_are_as_often_right_as_they_say(classifier):
    rows, tree = toy_rows(3000, 7), classifier.tree
    p = classifier.probabilities([*rows.text, ""])
    assert p.shape == (3001, len(tree))
    assert p[-1, 0] == 1 and np.isnan(p[-1, 1:]).all()
    for node in set(tree.parents.tolist()):
        np.testing.assert_allclose(p[:-1, node], p[:-1, tree.children(node)].sum(1), atol=1e-5)
    within = tree.multi_hot(tree.encode(rows.label)).numpy()
    for low in (0.0, 0.25, 0.5, 0.75):
        stated = (low < p[:-1, 1:]) & (p[:-1, 1:] <= low + 0.25)
        assert within[stated].mean() == pytest.approx(p[:-1, 1:][stated].mean(), abs=0.1)
    assert classifier.probabilities([]).shape == (0, len(tree))


def test_saving_replaces_a_model_and_nothing_else(run, tmp_path):
    folder, neighbours = (
        shutil.copytree(run / "model", tmp_path / "model"),
        ["model.partial", "model.previous"],
    )
    for name in neighbours:
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.txt").touch()
    model = Classifier.load(folder)
    if (maps := Path("/proc/self/maps")).exists():  # on Windows, a mapped file would block the renaming
        assert str(folder) not in maps.read_text()
    model.save(folder)
    assert sorted(path.parent.name for path in tmp_path.glob("*/mine.txt")) == neighbours
    assert len(list(tmp_path.iterdir())) == 3
    texts = toy_rows(50).text
    assert Classifier.load(folder).predict(texts, precision=0.9).equals(model.predict(texts, precision=0.9))
    (folder / "mine.txt").touch()
    for taken in (folder, tmp_path / "model.previous"):
        with pytest.raises(FileExistsError, match=r"holds 'mine\.txt'"):
            model.save(taken)
