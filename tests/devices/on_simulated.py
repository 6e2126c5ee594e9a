"""Whole runs on the simulated device. `test_accelerators.py` runs these in a process of their own."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hierloss
from hierloss import Classifier, metrics
from hierloss.encoders import TextEncoder
from hierloss.hf import AutoModelForHierarchicalClassification
from hierloss.methods import _METHODS
from hierloss.training import HierarchicalModule
from tests.devices.modules import CASES, TREE, outcome
from tests.devices.simulated import DEVICE, trainer_options
from tests.toy import toy_features, toy_rows


def test_a_tensor_left_behind_fails():
    away = torch.ones(2, device=DEVICE)
    for mistake in (
        lambda: away + torch.ones(2),
        lambda: torch.ones(2)[away.long()],
        away.numpy,
        away.double,
        lambda: torch._assert_async(away.all(), "x" * 250),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


@pytest.mark.parametrize("name", CASES)
def test_a_module_gives_what_it_gives_on_the_cpu(name):
    model = CASES[name]().trained()
    assert_close(
        outcome(copy.deepcopy(model).to(DEVICE)), outcome(model), check_device=False, atol=1e-4, rtol=1e-4
    )
    assert outcome(CASES[name]().to(DEVICE).trained())[0].device == DEVICE


@pytest.mark.parametrize("name", metrics.__all__)
def test_so_does_a_metric(name):
    options = {"LevelAccuracy": {"level": 1}, "ConfusionMatrix": {"level": 1}, "TreeDistanceAtK": {"k": 2}}
    options["PrecisionAtK"] = {"k": 2}
    here, away = (getattr(metrics, name)(TREE, **options.get(name, {})) for _ in range(2))
    target = TREE.labels[:4]
    if hasattr(here, "graph"):
        preds, target = TREE.multi_hot(target.flip(0)), TREE.multi_hot(target)
    else:
        preds = torch.randn(4, len(TREE.labels)) if here._takes_logits else target.flip(0)
    assert_close(
        away.to(DEVICE)(preds.to(DEVICE), target.to(DEVICE)), here(preds, target), check_device=False
    )


def test_so_does_a_transformers_model(tiny_encoder):
    model = AutoModelForHierarchicalClassification.from_pretrained(tiny_encoder, tree=TREE)
    batch = {"input_ids": torch.arange(8).view(2, 4), "labels": TREE.labels[:2]}
    expected = dict(model(**batch))
    found = model.to(DEVICE)(**{name: value.to(DEVICE) for name, value in batch.items()})
    assert_close(dict(found), expected, check_device=False)
    model.tune([batch])


@pytest.mark.parametrize("kind", ["fine-tuned", "frozen", "mlp", "own"])
def test_training_prediction_reload_and_warm_start(kind, tiny_encoder, tmp_path):
    is_text = kind in ("fine-tuned", "frozen")
    rows, own = (toy_rows if is_text else toy_features)(400), None
    if kind == "own":
        own = nn.Sequential(nn.BatchNorm1d(18), nn.Linear(18, 12))
    encoder = TextEncoder(tiny_encoder, freeze=kind == "frozen") if is_text else own or kind
    options = {"encoder": encoder, "max_epochs": 1, "val_fraction": 0.4, "verbose": False}
    folds = {"folds": 2} if kind == "frozen" else {}
    model = hierloss.fit(rows, output_dir=tmp_path, trainer_options=trainer_options(), **options, **folds)
    assert {tensor.device for tensor in model.method.state_dict().values()} == {DEVICE}

    def results(model):
        answers = model.predict(rows[:20], precision=0.5, top_k=2, within=["Animal", None] * 10)
        return list(answers.level), torch.tensor(model.probabilities(rows[:20])), model.evaluate(rows[:20])

    for device in ("cpu", DEVICE):
        opened = Classifier.load(tmp_path / "model", device=device, encoder=own)
        assert_close(results(opened), results(model), atol=1e-3, rtol=1e-3)
    checkpoint = next(tmp_path.rglob("*.ckpt"))
    module = HierarchicalModule.load_from_checkpoint(checkpoint, DEVICE, **{"encoder": own} if own else {})
    assert module.device == DEVICE
    options["encoder"] = "text" if is_text else encoder
    hierloss.fit(rows, start_from=tmp_path / "model", trainer_options=trainer_options(), **options)


@pytest.mark.parametrize("method", _METHODS)
def test_every_method_trains(method):
    options = {"encoder": "linear", "method": method, "max_epochs": 1, "verbose": False}
    model = hierloss.fit(toy_features(200), trainer_options=trainer_options(), **options)
    assert model.metrics["test/tree_distance"] < (3 if method == "root" else 2.5)


def test_a_run_on_sets_of_labels(tmp_path):
    rows = toy_rows(100).assign(label=lambda table: table.label + "|Thing")
    options = {"encoder": "spelling", "encoder_options": {"spelling": 4}, "max_epochs": 1}
    model = hierloss.fit(rows, label_sep="|", **options, trainer_options=trainer_options())
    model.save(tmp_path / "model")
    here, away = (Classifier.load(tmp_path / "model", device=device) for device in ("cpu", DEVICE))
    assert_close(away.probabilities(rows), here.probabilities(rows), atol=1e-4, rtol=1e-4)
