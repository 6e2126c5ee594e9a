"""Rows carried over a revision of the taxonomy."""

import pandas as pd
import pytest

from hierloss._data.corpus import read_corpus
from hierloss._settings import TextData
from tests.toy import office_rows

# 011 and 012 swap codes, 013 becomes 031, and 021 and 022 were once 029.
NEW = "code,title\n01,Farms\n011,Owl night hoot\n012,Hen\n02,Woods\n021,Fir needle cone\n023,Rose\n03,Other\n"
NEW += "031,Dog\n032,Oak acorn leaf\n"
PAIRS = [("011", "012"), ("012", "011"), ("013", "031"), ("029", "021"), ("029", "032")]
TODAY = {"011": "012", "012": "011", "013": "031", "022": "032"}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "new.csv").write_text(NEW)
    return {"taxonomy": tmp_path / "new.csv", "concordance": pd.DataFrame(PAIRS, columns=["2017", "2022"])}


def old_rows(rows):
    return office_rows(rows).replace({"021": "029", "022": "029"})


def labels_of(files, *tables):
    corpus = read_corpus(TextData(train=list(tables), label_names=False, **files), "text")
    names = [*corpus.tree.codes, *("|".join(corpus.tree.codes[v] for v in x) for x in corpus.source.choices)]
    return [names[node] for node in corpus.source.splits["train"].target], corpus


@pytest.mark.parametrize("folds", [None, 0])
def test_a_model_learns_the_new_codes_and_promises_nothing_for_the_parts_of_a_split(
    files, quick_fit, tmp_path, folds
):
    # Only their titles tell the parts apart, and with some seeds one part takes nearly all of their rows.
    model = quick_fit(old_rows(600), **files, folds=folds, max_epochs=12, seed=4, output_dir=tmp_path / "run")
    new = office_rows(600, 1).replace(TODAY)
    right = (model.predict(new, top_k=1).top1_code == new.label).groupby(new.label).mean()
    assert right[["011", "012", "023", "031"]].min() > 0.9 and right[["021", "032"]].min() > 0.3
    of_split = new[new.label.isin(["021", "032"])]
    assert model.predict(of_split, top_k=1).top1_code.isin(["021", "032"]).mean() > 0.85
    promised = model.predict(new, precision=0.7)
    assert not promised.code[~promised.review].isin(["021", "032"]).any()
    assert model.calibrate(new).decider.unchecked is None
    report = (tmp_path / "run/report.html").read_text()
    assert "013 became 031 – Dog" in report
    assert "029 became one of 021 – Fir needle cone; 032 – Oak acorn leaf" in report


def test_a_file_in_the_new_edition_is_left_alone(files):
    old, new = old_rows(60), office_rows(60, 1).replace(TODAY)
    found, corpus = labels_of(files, old, new)
    assert found == [*old.label.replace(TODAY | {"029": "021|032"}), *new.label]
    assert "is left as it is" in corpus.describe()
    with pytest.raises(ValueError, match="labels of both editions"):
        labels_of(files, pd.concat([old, new]))


@pytest.mark.parametrize("header", [["new", "old"], ["b", "a"], ["To code", "From code"]])
def test_its_columns_may_come_in_any_order_and_beside_titles(files, header):
    table = pd.DataFrame([pair[::-1] for pair in PAIRS], columns=header).assign(title="Some words")
    assert labels_of(files | {"concordance": table}, old_rows(60))[0] == labels_of(files, old_rows(60))[0]


@pytest.mark.parametrize(
    ("pairs", "header", "message"),
    [
        ([*PAIRS, ("014", "099")], ["old", "new"], "line 6: the label '099'"),
        (PAIRS[:2], ["a", "b"], "name them old and new"),
        (PAIRS[1:], PAIRS[0], "add a header"),
    ],
)
def test_a_concordance_that_does_not_fit_is_refused(files, pairs, header, message):
    with pytest.raises(ValueError, match=message):
        labels_of(files | {"concordance": pd.DataFrame(pairs, columns=list(header))}, old_rows(60))


def test_the_earlier_model_is_scored_in_the_new_codes(files, office, quick_fit):
    files["concordance"] = pd.DataFrame(list(TODAY.items()), columns=["old", "new"])
    model = quick_fit(office_rows(300, 1), **files, start_from=office / "run/model", method_options={"lr": 0})
    assert model.metrics["test_earlier/accuracy"] > 0.7 and model.metrics["test/accuracy"] > 0.7


def test_a_file_that_could_be_in_either_edition_must_say_which(files):
    rows = office_rows(90).query("label in ['011', '012']")
    with pytest.raises(ValueError, match=r"data\.edition=old or data\.edition=new"):
        labels_of(files, rows)
    swapped = list(rows.label.replace(TODAY))
    assert labels_of(files | {"edition": "old"}, rows)[0] == swapped
    assert labels_of(files | {"edition": ["new", "old"]}, rows, rows)[0] == [*rows.label, *swapped]
