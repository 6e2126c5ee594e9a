"""The promise on archives whose texts repeat, are disputed, or are only copies; and rulings."""

import numpy as np
import pandas as pd
import pytest

from hierloss import Classifier
from tests.toy import office_rows

OPTIONS = {"precision": 0.95, "leaves_only": True}


def with_frequent_texts(rows, seed, disputed=0.2):
    """Ten texts make 29% of the rows, and this share of those is coded another way."""
    frequent = office_rows(10, 99).sample(round(0.29 * rows), replace=True, random_state=seed)
    other = np.where(frequent.label == "011", "021", "011")
    frequent["label"] = np.where(
        np.random.default_rng(seed).random(len(frequent)) < disputed, other, frequent.label
    )
    return pd.concat([office_rows(rows - len(frequent), seed), frequent], ignore_index=True)


@pytest.mark.parametrize(("copies", "folds"), [(0, 5), (0, 0), (2, 5)])
def test_it_holds_with_disputed_texts_and_with_copies_that_do_not_recur(quick_fit, copies, folds):
    archive, new = with_frequent_texts(1500, 0), with_frequent_texts(10_000, 1)
    split = {"folds": folds} if folds else {"val_fraction": 0.4}
    model = quick_fit(pd.concat([archive, *[archive[:600]] * copies]), **split)
    found = model.predict(new, reason=True, **OPTIONS)
    assert (found.code == new.label)[~found.review].mean() >= 0.95 and (~found.review).mean() > 0.5
    assert set(found.reason[-2900:]) == {"archive unsure"}
    assert found.confidence[-2900:].mean() == pytest.approx(0.8, abs=0.04)


def test_folds_that_run_long_past_their_best_epoch_still_stand_for_the_final_model(quick_fit):
    archive, new = with_frequent_texts(1500, 6), office_rows(3000, 1)
    model = quick_fit(pd.concat([archive, *[archive[:600]] * 2]), max_epochs=None)
    found = model.predict(new, reason=True, **OPTIONS)
    assert (found.reason == "unfamiliar").mean() < 0.1
    assert (found.code == new.label)[~found.review].mean() > 0.94


def test_an_archive_of_nothing_but_copies_still_backs_the_model(quick_fit):
    model = quick_fit(pd.concat([office_rows(700)] * 2))
    assert model.decider.calibrator.evidence[1].rows[0] == pytest.approx(630, abs=25)
    assert model.evaluate(office_rows(10_000, 1), **OPTIONS)["answered_correctness"] >= 0.95


def test_where_only_the_archive_can_be_promised_it_codes_its_rows(quick_fit):
    def rows(seed):
        table = with_frequent_texts(600, seed, disputed=0)
        table.loc[:400:3, "label"] = "023"
        return table

    found = quick_fit(rows(0)).predict(rows(1), reason=True, **OPTIONS)
    assert set(found.reason[-174:]) == {"archive"} and found.review[:-174].all() and found.level.any()


def test_a_promise_that_the_test_rows_contradict_is_not_made(quick_fit):
    test = office_rows(300, 1)
    test.loc[::4, "label"] = "023"
    with pytest.raises(ValueError, match=r"test or audit rows contradict it: \d+ of"):
        quick_fit(office_rows(700), test=test).predict(test, **OPTIONS)


def test_the_archive_answers_only_for_the_same_numbers(quick_fit):
    rows = office_rows(300).assign(Price=571)
    asked = (
        rows[:1].merge(pd.DataFrame({"Other": [571, 20_000]}), how="cross").assign(Price=lambda x: x.Other)
    )
    assert list(quick_fit(rows, numbers="Price").predict(asked, reason=True).reason == "archive") == [
        True,
        False,
    ]


def test_rulings_overrule_all_else_and_are_kept(quick_fit, tmp_path):
    rows = office_rows(500).assign(Region="north")
    index = pd.DataFrame({"text": [rows.text[0], "dog bark bone", "n/a"], "code": ["023", "021", "012"]})
    options = {"categories": "Region", "non_answers": ["n/a"], "folds": 2}
    quick_fit(rows, rulings=index, **options).save(tmp_path)
    for model in (Classifier.load(tmp_path), quick_fit(rows, start_from=tmp_path, **options)):
        found = model.predict(
            index.assign(text=index.text.str.upper(), Region="north"), precision=0.8, reason=True
        )
        assert list(found.code) == list(index.code) and set(found.reason) == {"ruling"}
    with pytest.raises(ValueError, match="rules 'N/A' in two ways, on lines 3 and 4"):
        quick_fit(rows, rulings=pd.concat([index, pd.DataFrame({"text": ["N/A"], "code": "011"})]))
    with pytest.raises(ValueError, match="line 1: the label '099'"):
        quick_fit(rows, rulings=index.assign(code="099"))
