"""Runs on many labels and many rows, with the limits lowered so that a few are many."""

import random
import shutil
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

import hierloss
from hierloss import Classifier
from hierloss._core import shortlist
from hierloss._data import inputs
from hierloss._settings import TextData
from hierloss.encoders import _views
from hierloss.training import _callbacks, _features, _plan, _trainer
from hierloss.training._sparse import RowSteps
from tests.classifier.test_export import assert_same_answers, code_points
from tests.toy import toy_rows

WORDS = ["".join(random.Random(x).choices("abcdefghijklmnopqrstuvwxyz", k=7)) for x in range(400)]
PATHS = [f"{WORDS[300 + x // 20]} > {WORDS[x]}" for x in range(200)]
QUICK = {"encoder": "spelling", "encoder_options": {"spelling": 16, "typos": 0.0}, "verbose": False}


def many_labels(rows, seed, labels=range(200)):
    """A text has its label's name, or else a word that two labels share, and two others."""
    rng = random.Random(seed)
    chosen = rng.choices(labels, k=rows)
    words = [
        [WORDS[x] if rng.random() < 0.9 else WORDS[200 + x // 2], *rng.sample(WORDS[320:], 2)] for x in chosen
    ]
    return pd.DataFrame({"text": list(map(" ".join, words)), "label": [PATHS[x] for x in chosen]})


@pytest.fixture(scope="module")
def _few_are_many():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_plan, "_MANY_LABELS", 100)
        patch.setattr(_plan, "_SHORTLIST", 32)
        patch.setattr(shortlist, "_FEW", 100)
        yield


@pytest.fixture(scope="module")
def large(_few_are_many, tmp_path_factory):
    """The folder of a run with folds, in which a quarter of the labels have no rows."""
    folder, rows = tmp_path_factory.mktemp("large"), many_labels(900, 0, range(150))
    taxonomy = hierloss.Hierarchy.from_paths(set(PATHS))
    hierloss.fit(rows, taxonomy=taxonomy, max_epochs=2, output_dir=folder, **QUICK)
    return folder


def test_a_large_tree_gets_a_shortlist_and_labels_without_rows_are_found_by_their_names(large):
    model, rows = Classifier.load(large / "model"), many_labels(400, 1)
    assert (
        model.method.options["shortlist"] == 32 and "mark its rows" in (large / "model/README.md").read_text()
    )
    assert model.evaluate(many_labels(200, 2, range(150, 200)))["top1_accuracy"] > 0.8
    found, p = model.predict(rows, precision=0.9, top_k=70), model.probabilities(rows)
    right = np.array(list(map(str.startswith, rows.label, found.prediction)))
    assert (~found.review).mean() > 0.6 and right[~found.review].mean() > 0.85
    assert found.filter(regex=r"top\d+$").nunique(axis=1).eq(70).all()
    assert p[:, model.tree.labels].sum(1).max() <= 1.001
    elsewhere = model.predict(rows[:3], within=[WORDS[309]] * 3, top_k=1)
    assert elsewhere.top1.str.startswith(WORDS[309]).all()


def test_a_row_is_answered_alike_whatever_is_asked_of_its_neighbours_or_of_the_ranking(large):
    model, rows = Classifier.load(large / "model"), many_labels(60, 1)
    alone = model.predict(rows)
    for other in (model.predict(rows, top_k=70), model.predict(rows, within=[WORDS[309]] + [""] * 59)):
        pd.testing.assert_frame_equal(other[alone.columns][1:], alone[1:])


def test_it_is_exported_and_goes_on_from_a_few_rows_without_forgetting(large, tmp_path, monkeypatch):
    model, rows = Classifier.load(large / "model"), many_labels(200, 3, range(150))
    again = hierloss.fit(
        many_labels(200, 4, range(20)), taxonomy=model.tree, start_from=large / "model", max_epochs=1, **QUICK
    )
    assert again.evaluate(rows)["top1_accuracy"] > 0.85
    monkeypatch.setattr(shortlist, "_FEW", 1000)  # an exported graph searches all labels
    model.export(tmp_path / "model.onnx", top_k=2)
    texts = list(rows.text[:20])
    assert_same_answers(
        tmp_path / "model.onnx", {"characters": code_points(texts)}, model.predict(texts, top_k=2)
    )


def test_sets_of_many_labels(_few_are_many, tmp_path):
    def pairs(rows, seed):
        first, second = many_labels(rows, seed), many_labels(rows, seed + 1)
        return pd.DataFrame(
            {"text": first.text + " " + second.text, "label": first.label + "|" + second.label}
        )

    model = hierloss.fit(pairs(700, 0), label_sep="|", max_epochs=2, output_dir=tmp_path, **QUICK)
    figures = Classifier.load(tmp_path / "model").evaluate(rows := pairs(200, 2))
    assert figures == model.evaluate(rows) and model.method.options["shortlist"] == 32
    assert figures["ndcg_at_5"] > 0.85 and figures["micro_f1"] > 0.8 and figures["micro_auprc"] > 0.8
    p, edges = model.probabilities(rows), model.tree.edges
    assert (p[:, edges[:, 0]] >= p[:, edges[:, 1]] - 1e-6).all()
    found = model.predict(rows[:20], top_k=70)
    assert found.top70.all() and found.confidence.equals(model.predict(rows[:20]).confidence)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop", "Adagrad", "Rprop"])
def test_any_optimiser_steps_the_used_rows_as_it_would_alone_and_no_others(name):
    whole, used = torch.nn.Parameter(torch.randn(9, 3)), torch.tensor([1, 4, 5])
    part, rows = torch.nn.Parameter(whole.detach()[used]), RowSteps([whole])
    ours, plain = (getattr(torch.optim, name)([x], lr=0.1) for x in (whole, part))
    for step in range(4):
        others, (whole.grad, part.grad) = deepcopy(whole.detach()[[0, 8]]), (None, None)
        torch.nn.functional.embedding(used, whole, sparse=True).sin().sum().backward()
        part.sin().sum().backward()
        rows.narrow(ours), ours.step(), rows.widen(ours), plain.step()
        assert_close(whole[used], part)
        assert not step or whole[[0, 8]].equal(others)


def test_a_first_step_that_a_scaler_skips_does_not_count():
    rows = RowSteps([weight := torch.nn.Parameter(torch.ones(9, 3))])
    optimizer = torch.optim.AdamW([weight])
    for step in (lambda: None, optimizer.step, optimizer.step):
        weight.grad = None
        torch.nn.functional.embedding(torch.tensor([4]), weight, sparse=True).sum().backward()
        rows.narrow(optimizer), step(), rows.widen(optimizer)
    assert optimizer.state[weight]["exp_avg"].count_nonzero(1).tolist() == [0] * 4 + [3] + [0] * 4


@pytest.mark.parametrize("workers", [0, 2])
def test_rows_that_are_not_held_give_the_same_model(tiny_encoder, tmp_path, monkeypatch, workers):
    rows, options = toy_rows(300), {"max_epochs": 2, "folds": 0, "batch_size": 32, "verbose": False}
    options["encoder_options"] = {"name": str(tiny_encoder), "freeze": True, "spelling": 8}
    expected = hierloss.fit(rows, **options).probabilities(rows)
    for number in range(3):
        rows[100 * number :][:100].to_parquet(tmp_path / f"{number}.parquet")
    monkeypatch.setattr(_views, "_KEPT_ROWS", 10)
    monkeypatch.setattr(_features, "SAMPLE_ROWS", 10)
    monkeypatch.setattr(_features, "_AT_ONCE", 64)
    model = hierloss.fit(f"{tmp_path}/*.parquet", num_workers=workers, **options)
    np.testing.assert_allclose(model.probabilities(rows), expected, atol=1e-3)
    assert tmp_path / "2.parquet" in model.origin.files


def test_of_very_many_rows_only_so_many_are_split_off_or_sampled():
    assert [TextData().shares(rows)[0] for rows in (1000, 200_000, 2_000_000, 2_100_000)] == [
        0.1,
        0.1,
        0.01,
        0.01,
    ]
    assert TextData(test_fraction=0.2).shares(10**7) == (0.002, 0.2)
    assert len(set(inputs.sampled([f"{x:010000}" for x in range(3000)]))) == 1678


def test_a_long_epoch_resumes_from_its_middle(_few_are_many, tmp_path, monkeypatch):
    monkeypatch.setattr(_trainer, "_TRAINING_PER_WRITING", 0)
    monkeypatch.setattr(_callbacks, "STRETCH", 4)
    steps = []

    def note(trainer, *_):
        steps.append(trainer.global_step)
        if trainer.global_step == 22 and not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")

    options = {
        "trainer_options": {"callbacks": [LambdaCallback(on_train_batch_start=note)]},
        "folds": 0,
        **QUICK,
    }
    rows, options = many_labels(500, 0), options | {"max_epochs": 3, "batch_size": 48}
    whole = hierloss.fit(rows, output_dir=tmp_path / "whole", **options)
    last, steps[:] = steps[-1], []
    resumed = hierloss.fit(rows, output_dir=tmp_path / "killed", resume=True, **options)
    assert steps == list(range(steps[0], last + 1)) and 18 < steps[0] <= 22 and steps[0] % ((last + 1) // 3)
    assert_close(resumed.method.state_dict(), whole.method.state_dict(), atol=0, rtol=0)
