import numpy as np
import pandas as pd
import pytest

from hierloss import Hierarchy
from hierloss._data.corpus import read_corpus
from hierloss._data.labels import name_as_text
from hierloss._settings import DemoData, FeatureData
from hierloss.training import TextDataModule
from tests.toy import toy_features, toy_rows


def write(path, table):
    pd.DataFrame(table).to_csv(path, index=False)
    return path


def test_several_files_and_frames_are_as_their_rows_in_one_file(tmp_path):
    rows = toy_rows(300)
    rows[100:200].iloc[:, ::-1].rename(columns=str.title).to_excel(tmp_path / "b.xlsx", index=False)
    gappy = pd.concat([rows[200:], pd.DataFrame({"text": [None]})]).assign(
        photo=lambda t: t.text.map(lambda _: np.nan)
    )
    several = TextDataModule([write(tmp_path / "a.csv.gz", rows[:100]), tmp_path / "b.xlsx", gappy]).corpus
    assert several.digests == TextDataModule(write(tmp_path / "all.csv", rows)).corpus.digests
    with pytest.raises(ValueError, match=r"c\.csv, line 3: the label is empty"):
        TextDataModule([rows, write(tmp_path / "c.csv", {"text": ["a", "b"], "label": ["A", ""]})])


def test_a_frame_of_features_is_read_as_its_file_is(tmp_path):
    rows = toy_features(100).assign(flag=[True, False] * 50, third=1 / 3, label=[11.0, 12.0] * 50)
    file = write(tmp_path / "a.csv", rows.astype({"label": int}))
    found = [read_corpus(FeatureData(train=x), "numbers") for x in (file, rows, rows.astype({"hen": str}))]
    assert found[0].digests == found[1].digests == found[2].digests
    assert found[1].tree.names == ("", "11", "12")
    rows.loc[4, "egg"] = np.nan
    with pytest.raises(ValueError, match="the train table, line 5, column 'egg': the cell is empty"):
        read_corpus(FeatureData(train=rows), "numbers")


def test_svmlight_files_may_differ_in_width_but_not_from_dense_ones(tmp_path):
    for name, column in (("a", 3), ("b", 70)):
        (tmp_path / name).write_text("".join(f"{i % 2} {column}:{i + 1}\n" for i in range(30)))
    corpus = read_corpus(FeatureData(train=[tmp_path / "a", tmp_path / "b"]), "numbers")
    assert set(corpus.splits["train"].inputs.indices) == {3, 70}
    with pytest.raises(ValueError, match=r"has 18 features, and .* has sparse features"):
        read_corpus(FeatureData(train=tmp_path / "a", test=toy_features(9)), "numbers")


def test_one_label_in_all_rows_is_refused():
    with pytest.raises(ValueError, match="every training row has the label 'A > B'"):
        TextDataModule(toy_rows(50).assign(label="A > B"), taxonomy=Hierarchy.from_paths(["A > B", "C"]))


def test_the_tree_holds_the_labels_of_all_splits_and_the_run_counts_those_without_rows(toy, tmp_path):
    test = write(
        tmp_path / "test.csv",
        {"text": ["moss", " ", "beast"], "label": ["Plant > Moss", "Animal > Dog", "Animal"]},
    )
    data = TextDataModule(toy / "train.csv", toy / "val.csv", test)
    assert data.tree.internal_labels
    assert ("Plant", "Moss") in data.tree.paths
    assert "no text: 1, first on line 3" in data.corpus.notes[0]
    assert "without training rows: 2. Validation or test rows have 2" in data.corpus.notes[-1]


def test_label_names_become_training_rows_without_their_codes(tmp_path):
    labels = ["11 Farms > 1111 Soy, wheat", "11 Farms > 1112", "21 Mines > coal_mine.0042"] * 5
    corpus = TextDataModule(
        write(tmp_path / "a.csv", {"text": list("abcdefghijklmno"), "label": labels})
    ).corpus
    texts, target, *_ = corpus.splits["train"]
    assert list(texts[-2:]) == ["Soy, wheat", "coal mine"]
    assert corpus.tree.decode(target[-2:]) == [labels[0], labels[2]]
    assert sum(corpus.rows.values()) == 15


@pytest.mark.parametrize(
    ("rows", "options"), [(3, {}), (0, {}), (50, {"val_fraction": 0}), (50, {"test_fraction": 0.95})]
)
def test_too_few_rows(tmp_path, rows, options):
    with pytest.raises(ValueError, match="rows"):
        TextDataModule(write(tmp_path / "a.csv", toy_rows(rows)), **options)


def test_the_demo_has_categories_under_blocks_and_chapters():
    corpus = read_corpus(DemoData(), "text")
    assert 3000 < sum(corpus.rows.values()) < 4000
    ancestors = corpus.tree.ancestors[corpus.tree.encode(["I21"])[0]]
    assert [corpus.tree.codes[node] for node in ancestors] == ["", "9", "I20-I25", "I21"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("11-1011 Chief Executives", "Chief Executives"),
        ("I21 Type 2 diabetes (mild)", "Type 2 diabetes mild"),
        ("3D Printers", "3D Printers"),
        ("खाद्य उत्पाद", "खाद्य उत्पाद"),
        ("米", "米"),
        ("31-112", ""),
    ],
)
def test_a_name_keeps_its_words(name, text):
    assert name_as_text(Hierarchy.from_paths([name]), 1) == text


def test_labels_in_another_notation_and_titles_that_an_only_child_repeats(tmp_path):
    (tmp_path / "tree.txt").write_text("Farm/Soy/Soy\nFarm/Grain/Grain\nFarm/Grain/Rye\nMine/Coal\n")
    rows = write(tmp_path / "a.csv", {"text": list("abcdef"), "label": ["Soy", "mine/coal"] * 3})
    corpus = TextDataModule(rows, rows, rows, taxonomy=tmp_path / "tree.txt").corpus
    assert corpus.tree.decode(corpus.splits["test"].target[:2]) == ["Farm > Soy > Soy", "Mine > Coal"]
    assert "6 of 6 validation rows repeat a training row" in corpus.notes[0]
    assert any("Only 3 validation rows" in note for note in corpus.notes)
    assert ("mine", "coal") in TextDataModule(rows, taxonomy_options={"sep": "/"}).tree.paths
    with pytest.raises(ValueError, match="'Grain' names 2 nodes"):
        TextDataModule(write(rows, {"text": ["a"], "label": ["Grain"]}), taxonomy=tmp_path / "tree.txt")
