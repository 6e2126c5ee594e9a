import numpy as np
import pandas as pd
import pytest

import hierloss
from hierloss.encoders import TextEncoder
from hierloss.training import HierarchicalModule, TextDataModule


def rows(count, seed=0):
    """The text gives the branch. Within one the shop gives the leaf, and within the other the weight."""
    chance = np.random.default_rng(seed)
    animal, first = chance.random((2, count)) < 0.5
    weight = np.where(first, 1, 50) * (1 + chance.random(count))
    return pd.DataFrame(
        {
            "text": np.char.add(
                np.where(animal, "dog ", "oak "), chance.integers(10**6, size=count).astype(str)
            ),
            "Shop no": np.where(animal & first, "007", "12"),
            "kg": np.where(animal, np.nan, weight.round(2)),
            "label": np.char.add(np.where(animal, "Animal > ", "Plant > "), np.where(first, "a", "b")),
        }
    )


@pytest.fixture(scope="module")
def model():
    options = {"categories": "Shop no", "numbers": ["kg"], "batch_size": 32, "max_epochs": 8}
    return hierloss.fit(rows(500), encoder="spelling", **options)


def test_they_decide_what_the_text_cannot(model):
    assert model.evaluate(rows(300, 1))["accuracy"] > 0.97


@pytest.mark.parametrize("kind", ["csv", "german", "xlsx", "parquet"])
def test_a_file_gives_the_answers_of_the_frame(model, cli, tmp_path, kind):
    new, file = rows(40, 2).drop(columns="label"), tmp_path / f"new.{kind.replace('german', 'csv')}"
    expected = model.predict(new)
    new = new.astype({"Shop no": int})  # as a spreadsheet does
    options = {"sep": ";", "decimal": ",", "na_rep": "N/A"} if kind == "german" else {}
    {"xlsx": new.to_excel, "parquet": new.to_parquet}.get(kind, new.to_csv)(file, index=False, **options)
    model.save(tmp_path / "model")
    cli("predict", tmp_path / "model", file, "-o", tmp_path / "out.parquet")
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert list(found.confidence) == pytest.approx(list(expected.confidence), abs=1e-4)


def test_unseen_and_missing_values_count_for_nothing(model):
    new = pd.DataFrame({"text": "oak", "Shop no": ["new", None, ""], "kg": [None, np.nan, "-"]})
    with pytest.warns(UserWarning, match="without the model's other columns, 'Shop no'"):
        expected = model.probabilities(["oak"] * 3)
    np.testing.assert_allclose(model.probabilities(new), expected, atol=1e-6)
    assert model.predict(new.assign(kg=1e30)).prediction[0] == "Plant > b"


@pytest.mark.parametrize("change", [{"Shop no": "Shop 007"}, {"kg": None}])
def test_a_whole_column_of_them_gets_a_warning(model, change):
    with pytest.warns(UserWarning, match=f"every value of {min(change)!r} is missing or") as caught:
        model.predict(rows(30).assign(**change))
    assert len(caught) == 1


def test_points_that_may_separate_thousands_get_a_warning(model, tmp_path):
    (tmp_path / "de.csv").write_text("text;Shop no;kg;label\noak;12;650;Plant > a\noak;12;4.272;Plant > b\n")
    with pytest.warns(UserWarning, match="'kg': the points are read as decimal points"):
        model.evaluate(tmp_path / "de.csv")


def test_a_start_from_a_model_of_other_words_says_so(model, tmp_path, capsys):
    model.save(tmp_path / "old")
    options = {"categories": "Shop no", "numbers": "kg", "max_epochs": 1, "start_from": tmp_path / "old"}
    for prefix, noted in (("", False), ("quite unfamiliar words ", True)):
        hierloss.fit(
            rows(500).assign(text=prefix + rows(500).text), rows(20, 1), encoder="spelling", **options
        )
        assert ("A run without start_from may do better" in capsys.readouterr().out) == noted


def test_bad_input_is_named(model, tmp_path, tiny_encoder):
    with pytest.raises(ValueError, match="no column 'kg'"):
        model.predict(rows(3).drop(columns="kg"))
    with pytest.raises(ValueError, match="line 1, column 'kg': 'heavy' is not a finite number"):
        model.predict(rows(3).assign(kg="heavy"))
    with pytest.raises(ValueError, match="'label' holds the labels"):
        hierloss.fit(rows(50), categories="Label")
    with pytest.raises(ValueError, match=r"other columns.*cannot be exported"):
        model.export(tmp_path / "model.onnx")
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"with data\.categories=.* and data\.numbers="):
        hierloss.fit(
            rows(200, 3), encoder="spelling", categories=[], numbers=[], start_from=tmp_path / "model"
        )
    data, encoder = TextDataModule(rows(200), numbers="kg"), TextEncoder(tiny_encoder)
    with pytest.raises(ValueError, match="would ignore the categories and numbers"):
        HierarchicalModule(encoder, hierloss.Cascade(48, data.tree)).classifier(data)


def test_the_command_fine_tunes_with_them(cli, overrides, tmp_path):
    rows(400).to_csv(tmp_path / "rows.csv", index=False)
    files = [f"data.train={tmp_path / 'rows.csv'}", "data.val=null", "data.test=null"]
    cli("train", *overrides, *files, "data.categories=[Shop no]", "data.numbers=kg", f"output_dir={tmp_path}")
    assert hierloss.Classifier.load(tmp_path / "model").evaluate(rows(200, 1))["accuracy"] > 0.95
