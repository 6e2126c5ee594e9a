"""A run starts from the labels' frequencies, stops by itself, and is held against a constant answer."""

import json

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

import hierloss
from hierloss._calibration.temperature import fit_logit_weights
from hierloss._classifier.tasks import TreeTask
from hierloss.methods import Root
from tests.toy import LABELS, toy_features

TREE = hierloss.Hierarchy.from_paths(LABELS)


def skewed(rows, seed, signal=0.5):
    chance = np.random.default_rng(seed)
    classes = chance.choice(6, rows, p=[0.9, *[0.02] * 5])
    return chance.normal(size=(rows, 20)) + signal * np.eye(20)[classes], np.array(list(LABELS))[classes]


@pytest.mark.parametrize("method", ["cascade", "softmax", "ova_cascade"])
def test_skewed_rows_do_as_well_as_a_plain_linear_model(method):
    train, test = skewed(1500, 0, 2), skewed(3000, 1, 2)
    found = hierloss.fit(train, test=test, method=method).metrics
    assert found["test/tree_distance"] < found["test_constant/tree_distance"]
    if method != "ova_cascade":
        assert found["test/accuracy"] > LogisticRegression().fit(*train).score(*test) - 0.025


def test_frequencies_count_only_where_there_are_rows_enough():
    def odds(classes):
        head = hierloss.CascadeHead(4, TREE, kind="coupled", path_sums=False)
        head.initialize(torch.randn(len(classes), 4), TREE.labels[classes])
        logits = head.label_logits(head.center[None])[0]
        return (logits[0] - logits[1]).exp().item()

    assert odds([0, 0, 0, 1, 2, 3]) == pytest.approx(1)
    assert odds([0] * 59 + [1] * 5) == pytest.approx(10, rel=1e-4)


def test_a_model_that_is_no_better_than_a_constant_warns(capsys):
    with pytest.warns(UserWarning, match="no better than always answering 'Hen'"):
        model = hierloss.fit(skewed(600, 0, signal=0), max_epochs=2)
    constant = model.metrics["test_constant/tree_distance"]
    assert f"best constant answer, 'Hen', has a tree distance of {constant:.3f}" in capsys.readouterr().out


@given(st.lists(st.integers(0, len(TREE) - 1), min_size=1, max_size=9))
def test_no_constant_is_better(nodes):
    target = torch.tensor(nodes)
    means = [TREE.distance(torch.full_like(target, node), target).mean() for node in range(len(TREE))]
    assert TreeTask(TREE).constant(target).distance == pytest.approx(float(min(means)))


def test_the_brier_score_is_that_of_the_subtrees():
    target = TREE.labels[torch.randint(6, (50,))]
    truth, even = TREE.multi_hot(target).float(), TREE.multi_hot(TREE.labels).float().mean(0)
    found = TreeTask(TREE).validate(Root(6, TREE), [(torch.randn(50, 6), target)])["brier"]
    assert found == pytest.approx(float((truth - even).square().sum(1).mean()))


def test_a_pool_finds_the_factors_that_made_the_labels():
    logits = torch.randn(2, 5000, 6)
    target = (2 * logits[0] + 0.5 * logits[1]).softmax(1).multinomial(1)[:, 0]
    assert fit_logit_weights(logits, target).tolist() == pytest.approx([2, 0.5], rel=0.1)


class Watch(L.Callback):
    def __init__(self, stop=None):
        self.rates, self.stop = [], stop

    def on_train_epoch_start(self, trainer, module):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        if trainer.current_epoch == self.stop:
            raise RuntimeError("killed")


def test_the_rate_holds_then_falls_and_a_resumed_run_ends_the_same(tmp_path):
    def run(folder, watch, **options):
        trainer = {"callbacks": [watch]}
        hierloss.fit(
            rows,
            encoder="linear",
            batch_size=16,
            folds=0,
            output_dir=tmp_path / folder,
            trainer_options=trainer,
            **options,
        )
        return json.loads((tmp_path / folder / "metrics.json").read_text())

    rows, whole, again = toy_features(400), Watch(), Watch()
    expected = run("whole", whole)
    epochs, held = len(whole.rates), [at for at, rate in enumerate(whole.rates) if rate == 3e-3]
    assert 4 < epochs == np.ceil(1.5 * held[-1]) < 60
    with pytest.raises(RuntimeError, match="killed"):
        run("killed", Watch(stop=epochs - 1))
    assert run("killed", Watch(), resume=True) == expected
    assert (run("killed", again, resume=True), again.rates) == (expected, [])


def test_an_epoch_without_a_validation_is_no_stall():
    watch = Watch()
    trainer = {"callbacks": [watch], "check_val_every_n_epoch": 4}
    hierloss.fit(toy_features(400), encoder="linear", batch_size=8, trainer_options=trainer)
    assert watch.rates[2:9] == [3e-3] * 7  # the first validation that can show a stall ends epoch 8


def test_a_method_without_probabilities_keeps_the_epoch_with_the_least_distance():
    class Distances(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(float(trainer.callback_metrics["val/tree_distance"]))

    seen, options = [], {"method_options": {"lr": 0.3}, "trainer_options": {"callbacks": [Distances()]}}
    model = hierloss.fit(skewed(1000, 0, 2), method="plug_in", max_epochs=8, folds=0, **options)
    assert model.metrics["val/tree_distance"] == min(seen) < max(seen)
