import pandas as pd
import pytest

import hierloss
from hierloss._data.corpus import read_corpus
from hierloss._settings import TextData
from tests.toy import LABELS, toy_rows

CODES = dict(zip(LABELS, ["111", "112", "113", "121", "122", "123"], strict=True))


@pytest.fixture
def taxonomy(tmp_path):
    leaves = [
        (CODES[path], path.rpartition("> ")[2], words.replace(" ", "; ")) for path, words in LABELS.items()
    ]
    table = pd.DataFrame(
        [("11", "Animal", "beast"), ("12", "Plant", ""), *leaves], columns=["code", "title", "synonyms"]
    )
    table.assign(excludes="fish").to_csv(tmp_path / "tree.csv", index=False)
    return tmp_path / "tree.csv"


def coded(rows, seed=0):
    return toy_rows(rows, seed).replace({"label": CODES})


def added(taxonomy, code, **options):
    corpus = read_corpus(TextData(train=coded(100), taxonomy=taxonomy, **options), "text")
    texts, target, *_ = corpus.splits["train"]
    pairs = list(zip(texts, target.tolist(), strict=True))[corpus.rows["train"] :]
    return [text for text, node in pairs if corpus.tree.codes[node] == code]


def test_the_taxonomys_own_texts_are_rows_but_not_its_exclusions(taxonomy):
    assert added(taxonomy, "113") == ["Dog", "bark", "bone"]
    assert added(taxonomy, "11") == added(taxonomy, "113", label_names=False) == []


def test_a_table_of_descriptions(taxonomy, tmp_path):
    about = "A loyal pet. It wags.\nExamples:\n(a) Poodle; pug\nThis class excludes wolves; foxes"
    table = pd.DataFrame({"Code": [113], "about": [about], "level": [2], "parent title": ["Animal"]})
    table.to_excel(tmp_path / "about.xlsx", index=False)
    for source in (table, tmp_path / "about.xlsx"):
        found = added(taxonomy, "113", descriptions=source, label_names=False)
        assert found == ["A loyal pet", "It wags", "Poodle", "pug"]
    with pytest.raises(ValueError, match="999"):
        added(taxonomy, "113", descriptions=table.assign(Code=999))
    two = pd.DataFrame({"about": ["pug", "acorn"], "Code": [113, 122], "state": "checked"})
    assert added(taxonomy, "113", descriptions=two, label_names=False) == ["pug"]
    with pytest.raises(ValueError, match="go in the first column"):
        added(taxonomy, "113", descriptions=two.rename(columns={"Code": "which"}))
    (tmp_path / "bare.csv").write_text("113,pug\n122,acorn\n")
    with pytest.raises(ValueError, match="add a header"):
        added(taxonomy, "113", descriptions=tmp_path / "bare.csv")
    with pytest.raises(ValueError, match="no column of text"):
        added(taxonomy, "113", descriptions=table[["Code", "level"]])


@pytest.mark.parametrize(
    "heading",
    ["Excluded are:", "It does not include:", "Excludes wolves.", "Excl.:", "Excludes1:", "Ne comprend pas:",
     "Some pets classified elsewhere:", "Exclusions"],
)  # fmt: skip
def test_nothing_that_a_label_excludes_is_trained_on(taxonomy, heading):
    about = f"Dogs not classified elsewhere, excluding toys\n{heading}\n- foxes"
    aside = {"status": "active", "URL": "dogs.html", "not_included": "cats"}
    table = pd.DataFrame({"code": [113], "about": about, **aside})
    assert added(taxonomy, "113", descriptions=table, label_names=False) == [about.partition("\n")[0]]


def test_descriptions_with_a_bad_label_can_be_skipped(taxonomy):
    table = pd.DataFrame({"code": [999, 113], "about": ["ghost", "pug"]})
    with pytest.raises(ValueError, match="skip_invalid"):
        added(taxonomy, "113", descriptions=table)
    assert added(taxonomy, "113", descriptions=table, label_names=False, skip_invalid=True) == ["pug"]


@pytest.mark.parametrize("train", [None, coded(100)])
def test_test_rows_that_repeat_a_description_are_counted(taxonomy, train):
    test = pd.DataFrame({"label": ["113", "122"], "text": ["a pug", "a tall tree"]})
    corpus = read_corpus(TextData(train=train, test=test, taxonomy=taxonomy, descriptions=test), "text")
    assert "2 of 2 test rows repeat a training row" in corpus.describe()


def test_a_taxonomy_alone_gives_a_model_that_promises_nothing(cli, taxonomy, tiny_encoder, tmp_path):
    out = cli(
        "train", f"data.taxonomy={taxonomy}", f"encoder.name={tiny_encoder}", f"output_dir={tmp_path / 'run'}"
    )
    assert "confidences are unchecked" in out
    model = hierloss.Classifier.load(tmp_path / "run/model")
    with pytest.warns(UserWarning, match="confidences are unchecked"):
        assert list(model.predict(["bark", "acorn"]).code) == ["113", "122"]
    assert model.evaluate(coded(200))["accuracy"] > 0.6
    with pytest.raises(ValueError, match="needs coded validation rows"):
        model.evaluate(coded(200), precision=0.5)


def test_with_validation_rows_it_is_calibrated(taxonomy, tmp_path):
    model = hierloss.fit(
        None,
        coded(400),
        coded(200, 1),
        taxonomy=taxonomy,
        encoder="spelling",
        max_epochs=40,
        output_dir=tmp_path,
    )
    assert model.evaluate(coded(500, 2), precision=0.8)["answered_correctness"] >= 0.8
    assert (tmp_path / "report.html").exists()


def test_one_row_a_label_is_taken_for_titles():
    titles = pd.DataFrame(
        {"text": [f"title {n}" for n in range(30)], "label": [f"{n % 3} > {n}" for n in range(30)]}
    )
    group = pd.DataFrame({"text": ["a group"], "label": ["1"]})
    corpus = read_corpus(TextData(train=[titles, group]), "text")
    assert (list(corpus.splits["train"].inputs), corpus.tree.internal_labels) == (list(titles.text), False)
    assert corpus.rows == {"train": 0, "validation": 0, "test": 0}


def test_bare_codes_are_nothing_to_learn_from():
    with pytest.raises(ValueError, match="no titles"):
        hierloss.fit(taxonomy=hierloss.Hierarchy.from_paths(["1 > 11", "1 > 12", "2"]))
