"""Out-of-fold validation, and starting from a model that had it."""

import json

import numpy as np
import pytest
import torch

import hierloss
from hierloss._data.corpus import read_corpus
from hierloss._settings import TextData
from tests.toy import office_rows, toy_features, toy_rows


def test_every_row_but_the_test_rows_trains_and_vouches(office, coder):
    metrics, vouching = (
        json.loads((office / "run/metrics.json").read_text()),
        coder.decider.calibrator.evidence[1],
    )
    assert 1040 < len(coder.trained_on) == len(vouching.nodes) < 1120
    assert metrics["val/tree_distance"] == pytest.approx(metrics["test/tree_distance"], abs=0.2)
    assert "promise of precision is approximate" in (office / "run/report.html").read_text()
    assert (
        coder.evaluate(office_rows(3000, 1), precision=0.95, leaves_only=True)["answered_correctness"] > 0.945
    )


def test_a_fold_is_whole_groups_of_repeats_and_never_a_label_name():
    rows = toy_rows(400)
    corpus = read_corpus(TextData(train=rows.assign(text=rows.text.str[:9])), "text", folds=3)
    train, answered = corpus.splits["train"], []
    for number in range(3):
        trained, held = corpus.fold(number)
        assert not torch.isin(train.keys[held], train.keys[trained][:-6]).any()
        assert list(train.take(trained).inputs[-6:]) == list(train.inputs[-6:]) and "Dog" in train.inputs[-6:]
        answered += held.tolist()
    assert sorted(answered) == list(range(corpus.rows["train"]))


def test_no_fold_has_seen_the_labels_that_it_vouches_with():
    """On labels that are noise, only a leak can be right more often than chance."""
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 150)), rng.choice(list("abcdef"), 300)
    model = hierloss.fit(rows, encoder=torch.nn.Identity(), max_epochs=2, test_fraction=0, verbose=False)
    assert len(correct := model.decider.calibrator.evidence[1].correct) == 300
    assert correct.float().mean() < 0.24 < 0.6 < (model.predict(rows[0], top_k=1).top1 == rows[1]).mean()


def test_the_users_validation_rows_vouch_alone_and_tune_nothing(quick_fit):
    train, val = office_rows(300), office_rows(201, 1)
    model, other = quick_fit(train, val), quick_fit(train, val.assign(label="011"))
    assert len(model.decider.calibrator.evidence[1].nodes) == 201 and not model.decider.approximate
    assert model.predict(val).equals(other.predict(val))
    with pytest.raises(ValueError, match="cannot be promised"):
        other.predict(val, precision=0.8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"folds": 0}, None),
        ({"val_fraction": 0.2}, "data.val_fraction"),
        ({"val_fraction": 0.1}, "data.val_fraction"),
        ({"trainer_options": {"check_val_every_n_epoch": 1}}, "the trainer's check_val_every_n_epoch"),
    ],
)
def test_what_brings_back_the_split(capsys, options, cause):
    model = hierloss.fit(toy_features(300), encoder="linear", max_epochs=1, **options)
    out = capsys.readouterr().out
    assert not model.decider.trained_on_all and " validation, " in out
    assert (f"no folds, because of {cause}" in out) == bool(cause)


def test_folds_are_refused_for_an_encoder_that_trains():
    with pytest.raises(ValueError, match="folds=3 does not go with an encoder that is not frozen"):
        hierloss.fit(toy_features(100), encoder="mlp", folds=3)


def test_a_run_from_a_model_with_folds_scores_both_on_the_same_rows(office, coder, quick_fit, capsys):
    test = office_rows(300, 2)
    model = quick_fit(
        [office / "archive.csv", office_rows(100, 1)], test=test, start_from=office / "run/model"
    )
    assert len(model.decider.calibrator.evidence[1].nodes) == 1300
    assert model.metrics["test_earlier/tree_distance"] == pytest.approx(coder.evaluate(test)["tree_distance"])
    assert model.predict(["N/A"], reason=True).reason[0] == "non answer"
    assert "the earlier model has a tree distance" in capsys.readouterr().out


def test_with_only_new_rows_it_keeps_the_weights_and_the_archive(office, quick_fit):
    model = quick_fit(
        office_rows(200, 1), start_from=office / "run/model", method_options={"lr": 0}, max_epochs=1
    )
    assert model.metrics["test/accuracy"] > 0.7 and not model.decider.trained_on_all
    assert set(model.predict(office_rows(1200)[:20], reason=True).reason) == {"archive"}
