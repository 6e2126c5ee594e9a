"""Whole runs on the simulated device. `test_accelerators.py` runs these in a process of their own."""

import copy
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import Callback
from torch import nn
from torch.testing import assert_close

import hierloss
from hierloss import Classifier, metrics
from hierloss._core import shortlist
from hierloss.encoders import TextEncoder, _spelling
from hierloss.hf import AutoModelForHierarchicalClassification, compute_metrics
from hierloss.methods._keys import METHODS
from hierloss.metrics._metric import LogitMetric
from hierloss.training import HierarchicalModule
from tests.devices.modules import CASES, TREE, outcome
from tests.devices.simulated import DEVICE, Away, Backend, trainer_options, watched
from tests.toy import LABELS, TAXONOMY, office_rows, toy_features, toy_rows


def test_a_tensor_left_behind_fails():
    away = torch.ones(2, device=DEVICE)
    for mistake in (
        lambda: away + torch.ones(2),
        lambda: torch.ones(2)[away.long()],
        away.numpy,
        away.double,
        lambda: torch._assert_async(away.all(), "x" * 250),
        lambda: away.long() @ away.long(),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


def test_a_wait_is_seen():
    away = torch.ones(2, device=DEVICE)
    with watched() as log:
        bool(away.any()), away.cpu(), away[away > 0], torch.ones(2).to(DEVICE)
        torch.ones(2).to(DEVICE, non_blocking=True) + away
    assert len(log.waits) == 4


@pytest.fixture(params=["bf16-mixed", "16-mixed"])
def precision(request, monkeypatch):
    """With a device for which that is the best half precision."""
    monkeypatch.setattr(Backend, "has_bfloat16", request.param == "bf16-mixed")
    return request.param


class ThirdStep(Callback):
    """Watches all that happens from the end of the second step to the end of the third."""

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (0, 1):
            self.stack = ExitStack()
            self.log = self.stack.enter_context(watched())
        if (trainer.current_epoch, index) == (0, 2):
            self.stack.close()


@pytest.mark.parametrize("freeze", [False, True])
def test_a_run_in_half_precision_and_its_waits(tiny_encoder, precision, freeze, capsys):
    step, test = ThirdStep(), toy_rows(100, 1)
    options = {"max_epochs": 2, "batch_size": 32, "folds": 0, "test": test}
    trainer = trainer_options(precision) | {"callbacks": [step]}
    model = hierloss.fit(
        toy_rows(400), encoder=TextEncoder(tiny_encoder, freeze=freeze), trainer_options=trainer, **options
    )
    half = "bfloat16" if precision == "bf16-mixed" else "float16"
    assert f"Device: Simulated (sim:0). Precision: mixed {half}." in capsys.readouterr().out
    assert model.encoder.embedding_dtype == getattr(torch, half)
    assert model.evaluate(test)["tree_distance"] < 0.9
    assert step.log.operations
    assert step.log.waits == []

    hashing = mock.patch.object(_spelling, "_buckets", wraps=_spelling._buckets)
    with watched() as log, hashing as buckets:
        answer = model.predict(["dog bone bark"], top_k=2, within=["Animal"])
    assert list(answer.prediction) == ["Animal > Dog"]
    assert (buckets.call_count, log.bytes_read < 100) == (1, True)
    # Float16 can overflow, so each pass through the encoder is checked.
    assert len([wait for wait in log.waits if half == "bfloat16" or "_encoder.py" not in wait]) == 1


@pytest.mark.parametrize("labels", ["sets", "choices"])
def test_no_other_kind_of_step_waits(labels, tmp_path):
    step, rows = ThirdStep(), office_rows(200)
    if labels == "sets":
        rows, options = rows.assign(label=rows.label + "|Thing"), {"label_sep": "|"}
    else:
        (tmp_path / "codes.csv").write_text(TAXONOMY)
        (tmp_path / "changes.csv").write_text("old,new\n019,011\n019,012\n")
        rows = rows.assign(label=rows.label.mask((rows.label == "011") & (rows.index % 2 == 0), "019"))
        options = {"taxonomy": tmp_path / "codes.csv", "concordance": tmp_path / "changes.csv", "folds": 0}
    trainer = trainer_options() | {"callbacks": [step]}
    hierloss.fit(rows, encoder="spelling", max_epochs=1, batch_size=32, trainer_options=trainer, **options)
    assert step.log.operations
    assert step.log.waits == []


@pytest.mark.parametrize("label_sep", [None, "|"])
def test_a_run_with_a_shortlist(label_sep, tiny_encoder, monkeypatch):
    """The simulated device has no sparse tensors, so the gradients are dense here."""
    monkeypatch.setattr(shortlist, "_FEW", 2)
    monkeypatch.setattr(
        nn.functional, "embedding", lambda ids, weight, *_, **__: torch.embedding(weight, ids)
    )
    options = {
        "method_options": {"shortlist": 4},
        "trainer_options": trainer_options("bf16-mixed"),
        "folds": 2,
    }
    encoder, test = TextEncoder(tiny_encoder, freeze=True), toy_rows(50, 1)
    model = hierloss.fit(toy_rows(300), encoder=encoder, label_sep=label_sep, max_epochs=1, **options)
    assert model.evaluate(test)["top1_accuracy"] > 0.7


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
    options |= {name: {"k": 2} for name in ("PrecisionAtK", "RecallAtK", "NdcgAtK")}
    here, away = (getattr(metrics, name)(TREE, **options.get(name, {})) for _ in range(2))
    target = TREE.labels[:4]
    if hasattr(here, "graph"):
        preds, target = TREE.multi_hot(target.flip(0)), TREE.multi_hot(target)
    else:
        preds = torch.randn(4, len(TREE.labels)) if isinstance(here, LogitMetric) else target.flip(0)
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


def test_the_transformers_trainer_in_half_precision(tiny_encoder, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(DEVICE))
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    monkeypatch.setattr("accelerate.accelerator.is_bf16_available", lambda _: True)
    monkeypatch.setattr(Away, "double", lambda x: x)  # which GradScaler leaves out for MPS alone
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr("accelerate.accelerator.get_grad_scaler", lambda _: torch.amp.GradScaler("sim"))
    tree, tokenizer = (
        hierloss.Hierarchy.from_classes(list(LABELS)),
        transformers.AutoTokenizer.from_pretrained(tiny_encoder),
    )
    rows = [{**tokenizer(text), "labels": int(tree.encode([label]))} for text, label in toy_rows(160).values]
    model, half = AutoModelForHierarchicalClassification.from_pretrained(tiny_encoder, tree=tree), []
    model.base_model.encoder.layer[0].output.dense.register_forward_hook(lambda *call: half.append(call[2]))
    arguments = transformers.TrainingArguments(
        tmp_path,
        learning_rate=2e-2,
        per_device_train_batch_size=32,
        dataloader_pin_memory=False,
        save_strategy="no",
        bf16=precision == "bf16-mixed",
        fp16=precision == "16-mixed",
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=rows,
        processing_class=tokenizer,
        compute_metrics=compute_metrics(tree),
    )
    trainer.train()
    assert (half[-1].device, half[-1].dtype) == (DEVICE, torch.bfloat16 if arguments.bf16 else torch.float16)
    assert model.classifier.head.center.any()
    assert trainer.evaluate(rows)["eval_tree_distance"] < 0.8


@pytest.mark.parametrize("kind", ["fine-tuned", "frozen", "mlp", "own"])
def test_training_prediction_reload_and_warm_start(kind, tiny_encoder, tmp_path):
    is_text = kind in ("fine-tuned", "frozen")
    rows, own = (toy_rows if is_text else toy_features)(200), None
    if kind == "own":
        own = nn.Sequential(nn.BatchNorm1d(18), nn.Linear(18, 12))
    encoder = TextEncoder(tiny_encoder, freeze=kind == "frozen") if is_text else own or kind
    options = {"encoder": encoder, "max_epochs": 1, "verbose": False}
    folds = {"folds": 2} if kind == "frozen" else {"val_fraction": 0.4}
    model = hierloss.fit(rows, output_dir=tmp_path, trainer_options=trainer_options(), **options, **folds)
    assert {tensor.device for tensor in model.method.state_dict().values()} == {DEVICE}

    def results(model):
        answers = model.predict(rows[:20], precision=0.5, top_k=2, within=["Animal", None] * 10)
        return list(answers.level), torch.tensor(model.probabilities(rows[:20])), model.evaluate(rows[:20])

    for device, tolerance in (("cpu", 1e-3), (DEVICE, 1e-2)):  # where it embeds in half precision
        opened = Classifier.load(tmp_path / "model", device=device, encoder=own)
        assert_close(results(opened), results(model), atol=tolerance, rtol=1e-3)
    checkpoint = next(tmp_path.rglob("*.ckpt"))
    module = HierarchicalModule.load_from_checkpoint(checkpoint, DEVICE, **{"encoder": own} if own else {})
    assert module.device == DEVICE
    options["encoder"] = "text" if is_text else encoder
    hierloss.fit(
        rows, start_from=tmp_path / "model", trainer_options=trainer_options(), val_fraction=0.4, **options
    )


@pytest.mark.parametrize("method", METHODS)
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
