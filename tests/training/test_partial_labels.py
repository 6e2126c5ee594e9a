import pandas as pd
import pytest
import torch

from hierloss import Classifier, Hierarchy, fit
from hierloss._data.corpus import read_corpus
from hierloss._settings import TextData
from tests.toy import LABELS, toy_features, toy_rows


def half_cut(rows):
    """Every second label is cut to its first level."""
    return rows.assign(label=rows.label.where(rows.index % 2 == 0, rows.label.str.split(" > ").str[0]))


@pytest.mark.parametrize(
    ("partial", "note"),
    [
        (False, 'read as "exactly this node". For "somewhere below", set data.partial_labels=true'),
        (True, 'read as "somewhere below". For "exactly this node", set data.partial_labels=false'),
    ],
)
def test_a_run_says_which_reading_it_took(partial, note):
    corpus = read_corpus(TextData(train=half_cut(toy_rows(400)), partial_labels=partial), "text")
    assert note in corpus.describe()
    assert corpus.tree.internal_labels != partial
    for name, split in corpus.splits.items():
        assert torch.isin(split.target, corpus.tree.leaves).all() == (partial and name != "train")
        assert name == "train" or not torch.isin(split.keys, corpus.splits["train"].keys).any()


@pytest.mark.parametrize("method", ["cascade", "ova_cascade", "softmax"])
def test_partial_rows_do_not_hold_answers_back(method, tmp_path):
    rows, test = half_cut(toy_features(600)), toy_features(200, 1)
    options = {"encoder": "linear", "method": method, "max_epochs": 5, "verbose": False}
    exact, partial = (fit(rows, test=test, partial_labels=flag, **options) for flag in (False, True))
    assert partial.metrics["test/tree_distance"] < 0.7 * exact.metrics["test/tree_distance"]
    partial.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="300 rows are left out"):
        figures = Classifier.load(tmp_path / "model").evaluate(pd.concat([test, rows[1::2]]))
    assert figures["tree_distance"] == pytest.approx(partial.metrics["test/tree_distance"])


def test_a_method_that_cannot_take_them_says_so(cli, overrides, tmp_path):
    settings = [*overrides, "method=top_down", "data.partial_labels=true", f"output_dir={tmp_path}"]
    assert "takes no partial labels" in cli("train", *settings, fails=True)


def test_a_branch_without_any_full_label_is_named():
    rows = toy_rows(400)
    rows.loc[rows.label.str.startswith("Animal"), "label"] = "Animal"
    data = TextData(train=rows, taxonomy=Hierarchy.from_paths(LABELS), partial_labels=True)
    assert "only partial labels: 1, such as 'Animal'" in read_corpus(data, "text").describe()
