"""What the user gives is used, what is used is recorded, and the parts that a researcher can choose."""

import json
import sys
from functools import partial
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn import functional as F

import hierloss
from hierloss import Classifier
from hierloss._settings import flattened
from hierloss.encoders import TextEncoder
from hierloss.methods import Method
from hierloss.training import HierarchicalModule, TextDataModule, build_module
from hierloss.training._fit import settings_of
from hierloss.training._run import read_and_plan
from tests.toy import LABELS, toy_features, toy_rows


class Seen(L.Callback):
    """The optimiser, and the method's rate at each step."""

    def __init__(self):
        self.rates = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.optimizer = trainer.optimizers[0]
        self.rates.append(self.optimizer.param_groups[0]["lr"])


class Head(Method):
    """It does not pass its options on, as a user's class may not."""

    def __init__(self, in_features, tree, scale=1.0):
        super().__init__(in_features, tree)
        self.linear, self.scale = torch.nn.Linear(in_features, len(tree.labels)), scale

    def label_logits(self, features):
        return self.scale * self.linear(features)

    def loss(self, features, target):
        return F.cross_entropy(self.label_logits(features), torch.searchsorted(self.tree.labels, target))

    def predict(self, features):
        return self.tree.labels[self.label_logits(features).argmax(1)]


def planned(train, **options):
    return read_and_plan(settings_of(train=train, **options))[1]


def run(**options):
    seen = Seen()
    usual = {"encoder": "linear", "folds": 0, "verbose": False, "trainer_options": {"callbacks": [seen]}}
    return hierloss.fit(toy_features(300), **usual | options), seen


@pytest.fixture
def quick(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hierloss.training._results.write_report", lambda *_: None)
    toy_features(200).to_csv("rows.csv", index=False)
    return ["train", "data=features", "data.train=rows.csv", "trainer.max_epochs=2"]


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


@pytest.mark.parametrize(
    ("train", "options"),
    [
        (toy_rows, {"encoder": "spelling", "label_sep": "|"}),
        (toy_features, {"encoder": "mlp", "label_sep": "|"}),
        (toy_features, {"encoder": "mlp", "optimizer": "sgd"}),
        (toy_rows, {"encoder": "large"}),
        (lambda rows: None, {"taxonomy": hierloss.Hierarchy.from_paths(LABELS)}),
    ],
)
def test_no_case_of_the_recipe_replaces_a_value_that_is_another_cases_default(train, options):
    given = {"method_options": {"lr": 3e-3, "weight_decay": 0.0}, "encoder_options": {}}
    if options.get("encoder") != "spelling":
        given["encoder_options"] = {"lr": 1e-4, "weight_decay": 0.01, "dropout": 0.2}
    if options.get("encoder", "large") == "large":
        given["encoder_options"] |= {"words": 0.7, "freeze": False}
    plan = planned(train(200), **options, **given)
    for group in ("method", "encoder"):
        assert given[f"{group}_options"].items() <= plan.record[group].items()
    assert (plan.rates["lr"], plan.rates["weight_decay"]) == (3e-3, 0)
    assert plan.rates["encoder_lr"] == given["encoder_options"].get("lr", 0)
    assert not plan.freeze and plan.record["plan"]["chosen"].keys().isdisjoint({"method.lr", "encoder.lr"})


def test_the_rate_that_is_recorded_is_the_optimisers(tmp_path):
    seen = Seen()
    options = {"label_sep": "|", "max_epochs": 10, "trainer_options": {"callbacks": [seen]}}
    hierloss.fit(toy_features(200), encoder="mlp", output_dir=tmp_path, **options)
    used = config(tmp_path)
    assert max(seen.rates) == used["method"]["lr"] == used["plan"]["chosen"]["method.lr"] == 1e-2
    groups = seen.optimizer.param_groups
    assert [x["weight_decay"] for x in groups[::2]] == [
        used[x]["weight_decay"] for x in ("method", "encoder")
    ]
    assert (used["data"]["batch_size"], used["data"]["folds"], used["encoder"]["dropout"]) == (256, 10, 0.7)


def test_a_repeat_chooses_anew_what_was_chosen_but_takes_an_edit(cli, quick):
    cli(*quick, "cache_gb=0", "output_dir=first")
    assert config("first")["data"]["folds"] == 2
    cli("train", "--config-dir", "first", "encoder=mlp", "optimizer=sgd", "output_dir=other")
    assert (config("other")["data"]["folds"], config("other")["method"]["lr"]) == (0, 0.3)
    file = Path("first/config.yaml")
    file.write_text(file.read_text().replace("  lr: 0.003", "  lr: 0.004"))
    cli("train", "--config-dir", "first", "output_dir=edited")
    assert (config("edited")["method"]["lr"], config("edited")["cache_gb"]) == (0.004, 0)
    assert "optimizer._target_=" in cli(
        *quick[:-1], "encoder=mlp", quick[-1], "output_dir=other", "resume=true", fails=True
    )


def test_a_repeat_logs_into_its_own_folder_and_another_method_keeps_the_given_options(cli, quick):
    cli(*quick, "logger=csv", "method.label_smoothing=0.1", "method.margin=3", "output_dir=csv")
    cli("train", "--config-dir", "csv", "method=softmax", "output_dir=again")
    assert [len(list(Path(x, "csv").iterdir())) for x in ("csv", "again")] == [1, 1]
    assert config("again")["method"]["label_smoothing"] == 0.1 and "margin" not in config("again")["method"]
    Path("csv").rename("moved")
    assert "Resuming in moved" in cli("train", "--config-dir", "moved", "resume=true")


def test_fit_and_the_command_record_the_same_settings(cli, quick):
    cli(*quick, "optimizer=sgd", "scheduler=cosine", "method.weight=balanced", "output_dir=a")
    options = {"optimizer": "sgd", "scheduler": "cosine", "method_options": {"weight": "balanced"}}
    hierloss.fit("rows.csv", encoder="linear", max_epochs=2, output_dir="b", **options)
    assert flattened(config("a")) | {"output_dir": "b"} == flattened(config("b"))
    assert Path("a/model/model.json").read_text() == Path("b/model/model.json").read_text()


def test_any_optimiser_and_scheduler():
    model, seen = run(optimizer="sgd", scheduler="cosine", batch_size=32)
    assert type(seen.optimizer) is torch.optim.SGD and seen.optimizer.defaults["momentum"] == 0.9
    steps = len(seen.rates)
    falling = torch.arange(steps - steps // 10) / (steps - steps // 10)
    assert seen.rates[steps // 10 :] == pytest.approx(
        (0.15 * (1 + (torch.pi * falling).cos())).tolist(), abs=1e-6
    )
    assert model.metrics["test/accuracy"] > 0.7

    halving = {
        "scheduler": torch.optim.lr_scheduler.StepLR,
        "scheduler_options": {"step_size": 1, "gamma": 0.5},
    }
    _, seen = run(
        optimizer=torch.optim.RMSprop,
        optimizer_options={"alpha": 0.5},
        max_epochs=3,
        batch_size=128,
        **halving,
    )
    assert seen.optimizer.defaults["alpha"] == 0.5
    assert seen.rates == pytest.approx([3e-3, 3e-3, 1.5e-3, 1.5e-3, 7.5e-4, 7.5e-4])


@pytest.mark.parametrize("name", ["OneCycleLR", "CosineAnnealingLR", "ReduceLROnPlateau"])
def test_torchs_schedulers_get_the_runs_length_or_figure_with_folds_too(name):
    options = {"patience": 0, "threshold": 0.9} if name == "ReduceLROnPlateau" else {}
    _, seen = run(
        scheduler=getattr(torch.optim.lr_scheduler, name), scheduler_options=options, max_epochs=10, folds=2
    )
    assert seen.rates[-1] < 0.05 * max(seen.rates)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("optimizer.lr=0.1", "method.lr"),
        ("+optimizer.lr=0.1", "method.lr"),
        ("+optimizer.momentum=0.9", "AdamW got an unexpected keyword argument 'momentum'"),
        ("optimizer._target_=torch.optim.Adamw", "cannot be imported"),
        ("scheduler._target_=torch.optim.lr_scheduler.StepLR", "step_size"),
        ("method._target_=a.B", "method=own"),
        ("method.weight=even", "balanced"),
        ("method.weight={Cow:2}", "'Cow'"),
        ("+method._target_=a.B", "_target_"),
    ],
)
def test_a_bad_part_is_refused_before_anything_is_written(cli, quick, bad, message):
    assert message in cli(*quick, bad, "output_dir=run", fails=True)
    assert not Path("run").exists()


@pytest.mark.parametrize("method", ["cascade", "ova_cascade", "softmax"])
def test_weights_and_smoothing_reach_the_loss(method):
    rows = toy_features(300).query("label != 'Animal > Dog' or index < 60")
    options = {"encoder": "linear", "method": method, "folds": 0, "test": rows, "val": rows}
    balanced = planned(rows, method_options={"weight": "balanced", "label_smoothing": 0.1}, **options).method(
        4, 0
    )
    counts = rows.label.value_counts()[balanced.tree.decode(balanced.tree.labels)]
    assert balanced.options["weight"] == pytest.approx(list(len(rows) / (6 * counts)))
    named = planned(rows, method_options={"weight": {"Dog": 3}}, **options).method(4, 0)
    weights = dict(zip(named.tree.decode(named.tree.labels), named.options["weight"], strict=True))
    assert weights == dict.fromkeys(LABELS, 1) | {"Animal > Dog": 3}
    x, columns = torch.randn(9, 4), torch.arange(9) % 6
    if method == "softmax":
        weight = torch.tensor(balanced.options["weight"])
        expected = F.cross_entropy(balanced.label_logits(x), columns, weight, label_smoothing=0.1)
        torch.testing.assert_close(balanced.loss(x, balanced.tree.labels[columns]), expected)
    dog, hen = (named.loss(x[:1], named.tree.encode([name])) for name in ("Dog", "Hen"))
    torch.testing.assert_close(named.loss(x[[0, 0]], named.tree.encode(["Dog", "Hen"])), (3 * dog + hen) / 4)


def test_a_method_of_ones_own_is_trained_saved_and_opened(cli, quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    out = cli(
        *quick, "method=own", "method._target_=mine.Head", "+method.scale=2", "method.lr=0.1", "output_dir=a"
    )
    assert "method=…" in out and "method=" in cli("predict", "a/model", "rows.csv", "-o", "x.csv", fails=True)
    options = {"method_options": {"scale": 2, "lr": 0.1}, "encoder": "linear", "max_epochs": 2}
    model, rows = hierloss.fit("rows.csv", method=Head, **options), pd.read_csv("rows.csv")
    for method in (Head, partial(Head), Head(18, model.tree, 2)):
        assert Classifier.load("a/model", method=method).predict(rows).equals(model.predict(rows))
    assert HierarchicalModule.load_from_checkpoint("a/checkpoints/last.ckpt", method=Head).method.scale == 2
    run(method=Head, method_options={"scale": torch.tensor(2.0)}, max_epochs=1)[0].save("b")
    with pytest.raises(ValueError, match="option 'scale' could not be saved"):
        Classifier.load("b", method=Head)
    assert Classifier.load("b", method=partial(Head, scale=3)).method.scale == 3
    with pytest.raises(ValueError, match="must be a subclass"):
        hierloss.fit("rows.csv", method=torch.nn.Linear, encoder="linear")
    with pytest.raises(ValueError, match="key or a class"):
        hierloss.fit("rows.csv", method=model.method, encoder="linear")


def test_what_such_a_method_tunes_in_a_fold_reaches_the_model():
    class Tuned(Head):
        def __init__(self, in_features, tree):
            super().__init__(in_features, tree)
            self.register_buffer("cut", torch.tensor(-1.0))

        def tune(self, batches):
            self.cut.fill_(7)

    assert run(method=Tuned, folds=2, max_epochs=1)[0].method.cut == 7


def test_partials_tuples_and_arrays_are_checked_and_recorded():
    options = {"encoder": "linear", "method_options": {"weight": torch.ones(6)}}
    record = planned(
        toy_features(100), optimizer=partial(torch.optim.Adam, betas=(0.8, 0.9)), **options
    ).record
    assert record["optimizer"] == {"_target_": "torch.optim.adam.Adam", "betas": [0.8, 0.9]}
    assert record["method"]["weight"] == [1] * 6
    with pytest.raises(ValueError, match="key or a class"):
        planned(toy_features(100), optimizer=lambda groups: torch.optim.SGD(groups, lr=0.1), **options)
    with pytest.raises(ValueError, match=r"set method\.lr"):
        planned(toy_features(100), optimizer=partial(torch.optim.SGD, lr=0.1), **options)
    assert (
        planned((list(LABELS) * 9, list(LABELS) * 9), encoder="spelling").record["data"]["train"] == "<tuple>"
    )


@pytest.mark.parametrize(
    ("options", "message"), [({"folds": 9}, "too few"), ({"folds": 2, "val_fraction": 0.3}, "val_fraction")]
)
def test_folds_that_cannot_be_had_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        planned(toy_features(60), encoder="linear", **options)


def test_a_text_encoder_that_is_given_keeps_its_name_and_is_frozen_for_a_taxonomy_alone(tiny_encoder):
    plan = planned(
        None, taxonomy=hierloss.Hierarchy.from_paths(LABELS), encoder=TextEncoder(tiny_encoder, _source="a/b")
    )
    assert plan.freeze and (plan.record["encoder"]["name"], plan.record["encoder"]["max_length"]) == (
        "a/b",
        16,
    )


def test_a_callback_does_not_change_the_model_and_a_logger_gets_each_epoch(tmp_path):
    options = {"encoder": "linear", "max_epochs": 4, "verbose": False}
    plain, saver = hierloss.fit(toy_features(300), **options), ModelCheckpoint(tmp_path, monitor="val/brier")
    callbacks = [Seen(), saver, EarlyStopping("val/tree_distance", patience=9)]
    trainer = {"callbacks": callbacks, "logger": L.pytorch.loggers.CSVLogger(tmp_path)}
    watched = hierloss.fit(toy_features(300), trainer_options=trainer, **options)
    assert watched.metrics == plain.metrics and watched.decider.trained_on_all
    logged = pd.read_csv(next(tmp_path.rglob("metrics.csv")))
    assert list(logged.epoch[logged["val/brier"].notna()]) == [0, 1, 2, 3]
    assert float(saver.best_model_score) == pytest.approx(logged["val/brier"].min())
    assert yaml.safe_load(next(tmp_path.rglob("hparams.yaml")).read_text())["method"]["lr"] == 3e-3


def test_build_module_gives_the_model_of_fit_without_folds(toy, tiny_encoder, tmp_path):
    encoder, options = TextEncoder(tiny_encoder, freeze=True), {"encoder_options": {"spelling": 16}}
    model = hierloss.fit(toy / "train.csv", encoder=encoder, folds=0, max_epochs=3, **options)
    data = TextDataModule(toy / "train.csv")
    module = build_module(data, encoder, max_epochs=3, **options)
    L.Trainer(max_epochs=module.epochs, default_root_dir=tmp_path, accelerator="cpu").fit(module, data)
    texts = list(toy_rows(50, 7).text)
    assert module.classifier(data).probabilities(texts) == pytest.approx(model.probabilities(texts), abs=1e-5)


def test_start_from_brings_its_columns_and_refuses_what_its_weights_rule_out(tmp_path):
    rows = toy_rows(200).set_axis(["What", "Code"], axis=1)
    options = {"encoder": "spelling", "max_epochs": 1, "folds": 0, "start_from": tmp_path / "old"}
    old = options | {"start_from": None, "encoder_options": {"spelling": 8}}
    hierloss.fit(rows, text="What", label="Code", **old).save(tmp_path / "old")
    model = hierloss.fit(rows, output_dir=tmp_path / "new", **options)
    assert (model.columns.inputs, model.columns.label) == (["What"], ["Code"])
    assert (config(tmp_path / "new")["data"]["text"], config(tmp_path / "new")["encoder"]["spelling"]) == (
        "What",
        8,
    )
    with pytest.raises(ValueError, match=r"encoder\.spelling is 256, but the model to start from has 8"):
        hierloss.fit(rows, encoder_options={"spelling": 256}, **options)


def test_a_sweep_ends_in_a_table(cli, quick):
    out = cli(*quick, "-m", "method=root,cascade", "seed=0,1", "output_dir=sweep")
    table = pd.read_csv("sweep/results.csv")
    assert list(table.columns[:3]) == ["job", "seed", "method.name"] and "test/top1_accuracy" in out
    assert list(table["method.name"]) == ["cascade", "cascade", "root", "root"]
    for job, distance in zip(table.job, table["test/tree_distance"], strict=True):
        assert json.loads(Path(f"sweep/{job}/metrics.json").read_text())[
            "test/tree_distance"
        ] == pytest.approx(distance)
    cli(*quick, "-m", "method.lr=0.01,-1", "output_dir=partly", fails=True)
    assert len(pd.read_csv("partly/results.csv")) == 1
