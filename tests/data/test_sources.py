"""Tables of other libraries, and sets of labels as other programs write them."""

import datasets
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest

import hierloss
from hierloss._data.corpus import read_source
from hierloss._settings import FeatureData, TextData
from tests.toy import office_rows

ROWS = office_rows(60)


def read(train, data=TextData, **options):
    """Each row's input, and its labels."""
    found = read_source(data(train=train, **options), "text" if data is TextData else "numbers")
    rows, labels = found.splits["train"], found.reader.labels
    truth = found.reader.truth(rows.target)
    names = [labels.decode(x[x > 0]) for x in truth] if found.columns.sets else labels.decode(truth)
    return rows.inputs, names, found.notes


@pytest.mark.parametrize(
    "convert",
    [
        polars.from_pandas,
        pa.Table.from_pandas,
        datasets.Dataset.from_pandas,
        lambda rows: datasets.Dataset.from_pandas(rows).class_encode_column("label"),
        lambda rows: (polars.Series(list(rows.text)), pa.array(list(rows.label))),
    ],
)
def test_other_libraries_tables_are_read_as_pandas_is(convert):
    texts, labels, _ = read(convert(ROWS))
    assert (list(texts), labels) == (list(ROWS.text), list(ROWS.label))


def test_a_model_takes_them_too_and_a_number_among_texts(coder):
    assert coder.predict(polars.from_pandas(ROWS)).equals(coder.predict(ROWS))
    assert coder.evaluate(pa.Table.from_pandas(ROWS)) == coder.evaluate(ROWS)
    assert coder.predict(pd.Series(["rye", 4711])).equals(coder.predict(["rye", "4711"]))
    with pytest.raises(TypeError, match=r"got a polars\.LazyFrame"):
        hierloss.fit(polars.from_pandas(ROWS).lazy(), encoder="spelling")


@pytest.mark.parametrize("by", [None, ["label"]])
def test_a_folder_of_parquet_files(tmp_path, by):
    if by:
        ROWS.to_parquet(tmp_path, partition_cols=by)
    else:
        ROWS[:20].to_parquet(tmp_path / "a.parquet")
        ROWS[20:].to_parquet(tmp_path / "b.parquet")
    (tmp_path / "_SUCCESS").touch()
    texts, labels, _ = read(tmp_path)
    assert sorted(zip(texts, labels, strict=True)) == sorted(ROWS.itertuples(index=False, name=None))


def test_a_folder_of_other_files_is_refused(tmp_path):
    with pytest.raises(ValueError, match="without Parquet files"):
        read(tmp_path)
    ROWS.to_parquet(tmp_path / "a.parquet")
    ROWS[["text"]].to_parquet(tmp_path / "train-0.parquet")
    with pytest.raises(ValueError, match="different columns"):
        read(tmp_path)
    ROWS.to_parquet(tmp_path / "test-0.parquet")
    with pytest.raises(ValueError, match="those of one split"):
        read(tmp_path)


@pytest.mark.parametrize("head", ["", "3 6 5\n"])
def test_svmlight_with_sets(tmp_path, head):
    (file := tmp_path / "rows.txt").write_text(f"{head}0,4 0:1.0 4:0.5\n 1:2\n3 5:1\n")
    values, sets, notes = read(file, FeatureData, label_sep="|")
    assert sets == [["0", "4"], [], ["3"]] and not notes
    assert values.toarray().tolist() == [[1, 0, 0, 0, 0.5, 0], [0, 2, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1]]
    with pytest.raises(ValueError, match=r"several labels.*data\.label_sep"):
        read(file, FeatureData)
    file.write_text("4 6 5\n0,4 0:1.0 4:0.5\n")
    with pytest.raises(ValueError, match="has 1 rows, and its first line says 4"):
        read(file, FeatureData, label_sep="|")


SETS, TEXTS = [["a", "b"], [], ["a"], ["c"]], ["one", "two", "three", "four"]
FLAGS = pd.DataFrame([[name in row for name in "abc"] for row in SETS], columns=list("abc")).astype(int)


@pytest.mark.parametrize("form", [list, set, tuple, np.array, lambda row: str(set(row))])
def test_sets_in_cells(form, tmp_path):
    table = pd.DataFrame({"text": TEXTS, "label": [form(row) for row in SETS]})
    for source in (table, (TEXTS, list(table.label))):
        assert read(source, label_sep="|")[1:] == (SETS, [])
    if form is set:
        with pytest.raises(ValueError, match="is several labels"):
            read(table)


def test_a_column_for_each_label_is_read_and_flags_without_names_are_refused():
    table = FLAGS.assign(text=TEXTS)
    assert read(table, label=list("abc"), label_sep="|")[1] == read((TEXTS, FLAGS), label_sep="|")[1] == SETS
    for source, options in [
        (table, {"label": list("abc")}),
        ((TEXTS, FLAGS.to_numpy()), {"label_sep": "|"}),
        (pd.DataFrame({"text": TEXTS, "label": FLAGS.to_numpy().tolist()}), {"label_sep": "|"}),
        (pd.DataFrame({"text": TEXTS, "label": ["[1,0,0]", "[0,1,1]"] * 2}), {}),
    ]:
        with pytest.raises(ValueError, match="has a 0 or a 1 for each label"):
            read(source, **options)
    with pytest.raises(ValueError, match="must hold 0 or 1"):
        read(table.assign(a="Hen"), label=list("abc"), label_sep="|")


def test_a_review_of_such_columns_comes_back(tmp_path):
    rows = office_rows(200)
    rows = pd.get_dummies(rows.label).assign(text=rows.text)
    model = hierloss.fit(rows, label=list(rows)[:6], label_sep="|", encoder="spelling", max_epochs=1)
    hierloss.review(model, ROWS[["text"]], book := tmp_path / "review.xlsx")
    pd.read_excel(book, dtype=str).assign(**{"final code": "011|022"}).to_excel(book, index=False)
    assert read(book, label=list(rows)[:6], label_sep="|")[1] == [["011", "022"]] * len(ROWS)


def test_hints_on_the_mark_between_labels():
    assert (
        "If the lists are sets" in read(pd.DataFrame({"text": TEXTS[:2], "label": [["a", "b"], ["b"]]}))[2][0]
    )
    with pytest.raises(ValueError, match="but the mark between labels is ';'"):
        read((TEXTS[:3], ["a|b", "a", "b"]), label_sep=";")
