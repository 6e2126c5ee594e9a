"""A row's split follows from its input and the split seed."""

import random

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from hierloss._data.corpus import read_corpus
from hierloss._data.splits import row_keys
from hierloss._settings import FeatureData, TextData
from tests.reference import seeds


def rows(texts, labels=("A > x", "A > y", "B > z")):
    return pd.DataFrame(
        {"text": texts, "label": [labels[sum(text.encode()) % len(labels)] for text in texts]}
    )


def corpus_of(table, earlier=None, **options):
    return read_corpus(TextData(train=table, label_names=False, **options), "text", earlier=earlier)


def places(corpus):
    return {text: name for name, split in corpus.splits.items() for text in split.inputs}


def test_keys_never_change():
    assert row_keys(["Dog!", "хлеб"], as_text=True).tolist() == [-6945572266024926151, -897259220708992042]
    assert sorted(corpus_of(rows([f"row {i}" for i in range(40)])).splits["test"].inputs) == ["row 35"]


@pytest.mark.parametrize(
    "texts",
    [
        ["Fish & chips", "FISH  CHIPS.", "fish-chips", "fish+chips"],
        ["Straße ①", "STRASSE 1", "strasse\u200b1"],
        ["café", "Cafe\u0301 »"],
        ["面包。", "面 包"],
    ],
)
def test_case_spacing_and_punctuation_do_not_count(texts):
    assert len(row_keys(texts, as_text=True).unique()) == 1


def test_letters_marks_digits_and_pictures_do():
    texts = [
        "cafe",
        "café",
        "काम",
        "कम",
        "type 1",
        "type 2",
        "🐕",
        "🐈",
        "plumless",
        "buckeroo",
    ]  # CRC-32 twins
    assert len(row_keys(texts, as_text=True).unique()) == len(texts)


def test_numbers_are_the_same_however_they_are_stored():
    assert len(row_keys(np.float32([[0, 1], [-0.0, 1], [1, 0]]), as_text=False).unique()) == 2
    stored = sparse.csr_array((np.float32([1, 2, 2, 0, 1, 1, 2]), [0, 3, 3, 2, 0, 0, 4], [0, 2, 5, 7]))
    first, second, third = row_keys(stored, as_text=False).tolist()
    assert first == second != third


def test_repeats_share_a_split():
    forms = [str.lower, str.upper, str.title, "{}.".format, " {} ".format]
    table = pd.concat([rows([f"text {i}" for i in range(300)]).assign(form=form) for form in range(5)])
    corpus = corpus_of(table.assign(text=[forms[f](t) for t, f in zip(table.text, table.form, strict=True)]))
    found = {(text.lower().strip("."), name) for text, name in places(corpus).items()}
    assert len(found) == 300
    assert sum(corpus.rows.values()) == 1500
    assert (
        len(corpus.splits["tuning"].inputs) + len(corpus.splits["held_out"].inputs)
        == corpus.rows["validation"]
    )
    assert corpus.notes[0].endswith("share its split: 1,200.")


@given(seeds, st.integers(150, 400), st.integers(1, 300))
def test_new_rows_and_another_order_move_no_old_row(seed, old, new):
    texts = [f"{seed} row {i}" for i in range(old + new)]
    before = corpus_of(rows(texts[:old]), split_seed=seed)
    random.Random(seed).shuffle(texts)
    after = corpus_of(rows(texts), split_seed=seed)
    assert places(before).items() <= places(after).items()


def test_the_shares_are_as_asked_and_depend_on_the_split_seed_but_not_on_each_other():
    table = rows([f"row {i}" for i in range(10_000)])
    corpus = corpus_of(table, val_fraction=0.3)
    assert list(corpus.rows.values()) == pytest.approx([6000, 3000, 1000], abs=150)
    assert len(corpus.splits["tuning"].inputs) == pytest.approx(1500, abs=110)
    assert corpus.notes == []
    test = set(corpus.splits["test"].inputs)
    assert set(corpus_of(table).splits["test"].inputs) == test
    assert len(set(corpus_of(table, split_seed=1).splits["test"].inputs) & test) < 150


@given(seeds)
def test_every_label_is_trained_on_and_the_exceptions_are_counted(seed):
    common, rare = rows([f"row {i}" for i in range(200)]), [f"rare {i}" for i in range(40)]
    plain = places(corpus_of(pd.concat([common, rows(rare)]), split_seed=seed))
    corpus = corpus_of(pd.concat([common, pd.DataFrame({"text": rare, "label": rare})]), split_seed=seed)
    moved = [text for text, name in places(corpus).items() if name != plain[text]]
    assert set(moved) <= set(rare) <= set(corpus.splits["train"].inputs)
    assert f"Rows kept in training because their label would have had none: {len(moved)}." in corpus.notes


@given(seeds, st.integers(4, 25))
def test_a_small_file_has_validation_rows_in_both_halves(seed, size):
    table = pd.DataFrame(
        {"text": [f"row {i}" for i in range(size)], "label": ["a", "b"] * (size // 2) + ["a"] * (size % 2)}
    )
    corpus = corpus_of(table, split_seed=seed)
    assert all(corpus.splits[half].inputs for half in ("tuning", "held_out"))
    assert len(corpus.splits["train"].target.unique()) == 2
    assert sorted(places(corpus)) == sorted(table.text)


def test_rows_that_an_earlier_model_saw_stay_in_training_and_new_ones_are_split_like_old_ones():
    old, new = (rows([f"{age} {i}" for i in range(size)]) for age, size in (("old", 2000), ("new", 728)))
    earlier = corpus_of(old, split_seed=1)
    both = pd.concat([old, new, pd.DataFrame({"text": [f"fresh {i}" for i in range(20)], "label": "C > w"})])
    plain, corpus = places(corpus_of(both)), corpus_of(both, earlier.trained_on)
    moved = {text for text, name in places(corpus).items() if name != plain[text]}
    assert moved == {text for text in earlier.splits["train"].inputs if plain[text] != "train"}
    assert corpus.notes[0].endswith(f"was trained on them: {len(moved)}.")
    assert sum(text.startswith("new") for text in corpus.splits["train"].inputs) > 550
    assert sum(text.startswith("fresh") for text in corpus.splits["train"].inputs) > 12
    assert len(corpus_of(new, corpus.trained_on, val=old).trained_on) > len(earlier.trained_on)


def test_repeats_between_the_users_own_files_are_counted():
    train, val = rows([f"row {i}" for i in range(50)]), rows(["Row 1.", "other", "OTHER", "more"])
    notes = corpus_of(train, val=val, test=rows(["row 2", "row  3", "More"])).notes
    assert notes[0].startswith(
        "1 of 4 validation rows repeat a training row; 1 of 4 validation rows repeat another validation row; "
        "2 of 3 test rows repeat a training row; 1 of 3 test rows repeat a validation row."
    )


def test_sparse_rows_that_differ_only_in_their_column_ids_have_other_digests():
    def digests(column):
        values = sparse.csr_array((np.arange(1, 41), [column] * 40, range(41)), shape=(40, 9))
        pair = values, ["a", "b"] * 20
        return read_corpus(FeatureData(train=pair, val=pair, test=pair), "numbers").digests

    assert digests(1) == digests(1) != digests(2)


def test_few_distinct_inputs_are_pointed_out():
    table = pd.DataFrame({"a": range(20), "b": 1, "label": ["x", "y"] * 10}).sample(
        900, replace=True, random_state=0
    )
    assert any("only 20 distinct" in note for note in read_corpus(FeatureData(train=table), "numbers").notes)
