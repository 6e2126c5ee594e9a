"""The habits of Hydra's users."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hydra.utils import get_class

from hierloss._cli.config import quoted
from hierloss.encoders import TextEncoder
from tests.toy import toy_features

MINE = """
import lightning as L
import torch

seen = []

def encoder(width):
    return torch.nn.Linear(18, width)

class Epochs(L.Callback):
    def __init__(self, note):
        self.note = note

    def on_train_epoch_end(self, trainer, module):
        seen.append(self.note)
"""


@pytest.fixture
def quick(tmp_path, monkeypatch):
    """The command for a short run in an empty working folder, on a file with an awkward name."""
    monkeypatch.chdir(tmp_path)
    toy_features(200).to_csv("rows, v2 (é).csv", index=False)
    return ["train", "data=features", "data.train=rows, v2 (é).csv", "trainer.max_epochs=2"]


@pytest.fixture
def no_report(monkeypatch):
    """Drawing it takes most of a short run's time."""
    monkeypatch.setattr("hierloss.training._results.write_report", lambda *_: None)


pytestmark = pytest.mark.usefixtures("no_report")


def config(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def test_a_sweep_embeds_each_row_once_and_a_later_run_none(cli, overrides, tmp_path, monkeypatch):
    def counted(encoder, tokens):
        rows.append(len(tokens))
        return pooled(encoder, tokens)

    rows, pooled = [], TextEncoder._pooled
    monkeypatch.setattr(TextEncoder, "_pooled", counted)
    monkeypatch.chdir(tmp_path)
    command = ["train", *overrides, "encoder.freeze=true", "trainer.max_epochs=1", "cache_dir=my cache"]
    cli(*command, "-m", "method=cascade,softmax", "seed=0,1", "output_dir=sweep")
    jobs = [config(f"sweep/{job}") for job in range(4)]
    assert [(job["method"]["name"], job["seed"]) for job in jobs] == [
        *[("cascade", 0), ("cascade", 1), ("softmax", 0), ("softmax", 1)]
    ]
    assert 1000 < (once := sum(rows)) < 1400  # the rows, and a mistyped copy of the training rows
    cli(*command, "seed=1")
    assert sum(rows) == once
    assert Path("runs/1/model/model.json").read_text() == Path("sweep/1/model/model.json").read_text()
    cli(*command, "cache_gb=0", "cache_dir=unused")
    assert sum(rows) >= 2 * once
    assert {path.name for path in tmp_path.iterdir()} == {"sweep", "runs", "my cache"}


def test_a_sweep_over_files_without_an_output_dir(cli, quick):
    Path("b.csv").write_bytes(Path("rows, v2 (é).csv").read_bytes())
    cli(*quick, "--multirun", "data.test=b.csv,null")
    assert [config(f"runs/1/{job}")["data"]["test"] for job in range(2)] == ["b.csv", None]
    assert "already holds a sweep" in cli(*quick, "-m", "seed=0,1", "output_dir=runs/1", fails=True)
    assert "one device" in cli(*quick, "-m", "trainer.devices=2", fails=True)


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("data.train=[a b.csv,'c, d.csv',2024]", "data.train=['a b.csv','c, d.csv','2024']"),
        ("data.label=[a,b],[a,c]", "data.label=['a','b'],['a','c']"),
        ("data.text='a,b'", "data.text='a,b'"),
        ("encoder.name=org/a,org/b", "encoder.name='org/a','org/b'"),
        ("data.taxonomy_options.sep=,", "data.taxonomy_options.sep=','"),
        ("output_dir=a,b", "output_dir='a,b'"),
        ("method.lr=interval(0,1)", "method.lr=interval(0,1)"),
    ],
)
def test_commas_in_a_sweep(typed, expected):
    assert quoted(typed, sweep=True) == expected


def test_a_search_with_optuna_minimises_the_validation_distance(cli, quick, optuna):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"]
    space = ["method.lr=tag(log,interval(1e-3,10))", "hydra.sweeper.sampler.seed=0", "data.val_fraction=0.5"]
    cli(*quick, "-m", *search, *space, "output_dir=search")
    found = {
        config(job)["method"]["lr"]: json.loads((job / "metrics.json").read_text())["val/tree_distance"]
        for job in Path("search").glob("*/")
    }
    best = yaml.safe_load(Path("search/optimization_results.yaml").read_text())
    assert len(found) == 3
    assert (
        best["best_value"]
        == found[best["best_params"]["method.lr"]]
        == min(found.values())
        < max(found.values())
    )


def test_cfg_and_info_print_and_write_nothing(cli, quick):
    assert yaml.safe_load(cli(*quick, "--cfg", "job", "seed=5"))["seed"] == 5
    assert yaml.safe_load(cli("train", "--cfg", "job", "-p", "optimizer", "optimizer=sgd"))["momentum"] == 0.9
    resolved = cli(*quick, "logger=csv", "output_dir=here", "--cfg", "job", "--resolve")
    assert yaml.safe_load(resolved)["logger"]["csv"]["save_dir"] == "here"
    assert "sweeper" in cli("train", "--cfg", "hydra")
    info = subprocess.run(
        [sys.executable, "-m", "hierloss", "train", "--info", "defaults"], capture_output=True
    )
    assert b"method/cascade" in info.stdout
    assert yaml.safe_load(cli("compare", "--cfg", "job"))["seeds"] == 3
    assert len(list(Path().iterdir())) == 1


def test_configs_and_classes_of_ones_own(cli, quick, monkeypatch):
    files = {
        "mine.py": MINE,
        "my conf/encoder/mine.yaml": "_target_: mine.encoder\nwidth: 5\nlr: 0.01",
        "my conf/callbacks/mine.yaml": "epochs: {_target_: mine.Epochs, note: '${method.name}'}",
        "my conf/experiment/mine.yaml": "# @package _global_\nclip: 2\ntrainer: {min_epochs: '${clip}'}",
        "my conf/main.yaml": "defaults: [config, {override method: softmax}, _self_]\nseed: 7",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "path", list(sys.path))
    choices = ["encoder=mine", "callbacks=[mine,early_stopping]", "experiment=mine", "hydra.run.dir=here"]
    more = "+trainer.callbacks=[{_target_:mine.Epochs,note:more}]"
    cli(*quick, "--config-dir", "my conf", "--config-name", "main", *choices, more)
    assert sys.modules["mine"].seen == ["softmax", "more"] * 2
    assert json.loads(Path("here/model/model.json").read_text())["method"]["in_features"] == 5
    assert (config("here")["seed"], config("here")["trainer"]["min_epochs"]) == (7, 2)

    cli(*quick, "encoder=own", "encoder._target_=mine.encoder", "+encoder.width=3", "output_dir=there")
    assert json.loads(Path("there/model/model.json").read_text())["method"]["in_features"] == 3
    assert "mine.nothing" in cli(*quick, "encoder=own", "encoder._target_=mine.nothing", fails=True)
    assert "min_epochs: 2" in cli(
        *quick, "hydra.searchpath=['file://my conf']", "experiment=mine", "--cfg", "job", "--resolve"
    )
    del sys.modules["mine"]


def test_loggers_get_the_settings_and_figures_within_the_output_dir(cli, quick):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cli(*quick, "logger=[csv,tensorboard]", "callbacks=lr_monitor", "output_dir=a")
    expected = json.loads(Path("a/metrics.json").read_text())["test/tree_distance"]
    logged = pd.read_csv("a/csv/version_0/metrics.csv")
    assert logged[["train/loss", "val/tree_distance", "lr-AdamW/pg1"]].count().min() == 2
    assert logged["test/tree_distance"].dropna().tolist() == pytest.approx([expected])
    assert "name: cascade" in Path("a/csv/version_0/hparams.yaml").read_text()
    events = EventAccumulator("a/tensorboard/version_0").Reload()
    assert events.Scalars("test/tree_distance")[0].value == pytest.approx(expected)

    cli(*quick, "+trainer.logger=true", "output_dir=b")
    logger = [
        "+trainer.logger._target_=lightning.pytorch.loggers.CSVLogger",
        "+trainer.logger.save_dir=c/logs",
    ]
    cli(*quick, *logger, "output_dir=c")
    assert Path("b/lightning_logs/version_0").is_dir()
    assert Path("c/logs/lightning_logs/version_0/metrics.csv").is_file()
    assert len(list(Path().iterdir())) == 4


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_the_other_loggers_configs_fit_their_classes(cli, name):
    arguments = yaml.safe_load(
        cli("train", f"logger={name}", "output_dir=here", "--cfg", "job", "--resolve")
    )["logger"][name]
    signature = inspect.signature(get_class(arguments.pop("_target_")))
    assert any("here" in str(value) for value in signature.bind(**arguments).arguments.values())


def test_early_stopping_and_a_checkpoint_callback_of_ones_own(cli, quick):
    stop = ["callbacks=early_stopping", "callbacks.early_stopping.min_delta=9", "trainer.max_epochs=30"]
    every = "+callbacks.every._target_=lightning.pytorch.callbacks.ModelCheckpoint"
    out = cli(*quick, *stop, every)
    assert "Fold 1: 4 epochs" in out and "Epoch 4/4" in out
    assert len(list(Path("runs/1/checkpoints").iterdir())) == 2
    assert "Epoch" not in cli(*quick, *stop, every, "output_dir=runs/1", "resume=true")


def test_a_runs_own_config_repeats_it_and_takes_overrides(cli, quick):
    Path("rows, v2 (é).csv").rename("${x}.csv")
    cli(*quick, "data.train=${x}.csv", "encoder=mlp", "encoder.width=8", "seed=4", "output_dir=first")
    cli("train", "--config-dir", "first", "--config-name", "config", "output_dir=again")
    assert Path("again/model/model.json").read_text() == Path("first/model/model.json").read_text()
    cli("train", "--config-dir", "first", "method=flat_ova", "encoder.depth=1", "output_dir=other")
    assert config("other")["method"] == {"name": "flat_ova", "lr": 0.02, "weight_decay": 0.1}
    assert config("other")["encoder"] == config("first")["encoder"] | {"depth": 1}
    Path("config.yaml").write_text("seed: 1")
    assert "rename it" in cli("train", "--config-dir", ".", "--config-name", "config", fails=True)
    assert "seed: 0" in cli("train", "--config-dir", ".", "--cfg", "job")


def test_a_file_without_a_kind_of_data_is_told_to_choose_one(cli):
    assert "add data=text" in cli("train", "data.val=rows.csv", fails=True)
