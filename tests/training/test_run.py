"""`hierloss train` and `hierloss compare`."""

import io
import json
import shutil
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file

from hierloss import Classifier, fit
from hierloss._cli.launch import compose_settings
from hierloss.methods._keys import METHODS
from hierloss.training import HierarchicalModule
from hierloss.training._run import _next_steps, train
from tests.toy import LABELS, WORDS, toy_features, toy_rows


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_a_run_leaves_its_outputs_and_keeps_its_best_epoch(run):
    assert "validation rows repeat a training row" in (run / "report.html").read_text()
    assert {file.name for file in run.iterdir()} == {
        "checkpoints",
        "config.yaml",
        "metrics.json",
        "model",
        "report.html",
    }
    assert {file.suffix for file in (run / "model").rglob("*.*")} == {".json", ".md", ".safetensors"}
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["max_epochs"] == 3
    found = metrics(run)
    assert found["test/tree_distance"] < 0.9
    assert found["test_theorem6/mean_depth"] != found["test/mean_depth"]
    best = torch.load(run / "checkpoints/last.ckpt")["callbacks"]["BestEpoch"]
    assert found["val/tree_distance"] <= min(epoch["val/tree_distance"] for epoch in best["history"])
    assert found["val/tree_distance"] == best["distance"]
    saved = load_file(run / "model/method.safetensors")
    assert torch.equal(saved["method.head.weight"], best["weights"]["method.head.weight"])


def test_the_same_seed_gives_the_same_run(cli, overrides, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = cli("train", *overrides, "seed=0")
    assert all(part in out for part in ("Epoch 3/3", "tree distance", "answer:"))
    assert "Theorem" not in out
    cli("train", *overrides, "seed=1")
    manifests = [
        (folder / "model/model.json").read_text() for folder in (run, *sorted(tmp_path.glob("runs/*")))
    ]
    assert manifests[0] == manifests[1] != manifests[2]


def test_a_terminal_gets_a_progress_bar(cli, overrides, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    out = cli("train", *overrides, "trainer.max_epochs=1", f"output_dir={tmp_path}")
    assert "100%|" in out
    assert "Epoch 1/1" in out


def test_an_earlier_run_is_replaced_only_when_asked(cli, overrides, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    again = ["train", *overrides, f"output_dir={folder}", "method=softmax"]
    assert "overwrite=true" in cli(*again, fails=True)
    assert "method.name=cascade" in cli(*again, "resume=true", fails=True)
    assert metrics(folder) == metrics(run)
    cli(*again, "overwrite=true")
    assert "test_theorem6/tree_distance" not in metrics(folder)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("data.train=nowhere.csv", "nowhere.csv"),
        ("data.train=null", "data.train="),
        ("data.text=txet", "'text'"),
        ("method.lr=abc", "method.lr=abc"),
        ("method.lr=-1", "method.lr must be a number from 0 up"),
        ("data.batch_size=1.5", "batch_size"),
        ("method.hidden=x", "method.hidden"),
        ("seed=null", "seed"),
        ("+encoder._target_=a.B", "encoder=own"),
        ("logger=cvs", "tensorboard"),
        ("+logger.name=x", "_target_"),
        ("trainer.max_epoch=1", "trainer.max_epochs"),
        ("trainer.max_epochs=0", "from 1 up"),
        ("encoder.freeze=maybe", "freeze=maybe"),
        ("encoder.frezee=true", "encoder.freeze"),
        ("method=cascades", "softmax"),
        ("method.margin=0", "margin"),
        ("+method.colour=1", "colour"),
        ("+lr=0.1", "method.lr"),
        ("hydra.run.dir=here", "output_dir"),
        ("trainer.precision=64", "bf16-mixed"),
        ("resume", "KEY=VALUE"),
        ("+seeds=3", "no setting seeds"),
    ],
)
def test_bad_input_is_refused_before_the_encoder_loads(cli, overrides, tmp_path, monkeypatch, bad, message):
    monkeypatch.setattr("hierloss.encoders._text.open_pretrained", None)
    error = cli("train", *overrides, bad, f"output_dir={tmp_path / 'run'}", fails=True)
    assert message in error
    assert error.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_label_outside_the_taxonomy_is_named_with_its_line(cli, overrides, tmp_path):
    (tmp_path / "tree.txt").write_text("\n".join(LABELS).replace("Dog", "Dogs"))
    error = cli(
        "train", *overrides, f"data.taxonomy={tmp_path / 'tree.txt'}", f"output_dir={tmp_path}", fails=True
    )
    line = list(toy_rows(400).label).index("Animal > Dog") + 2
    assert f"train.csv, line {line}:" in error
    assert "'Animal > Dogs'" in error


@pytest.mark.parametrize(
    "name", ["my file, v2 (été) [1].csv", "2024", "a=b#c&'d.csv", "${x}\\${y}~.csv", "true"]
)
def test_names_reach_the_run_as_typed(cli, name):
    overrides = [
        f"data.train={name}",
        f"output_dir={name}",
        f"data.label={name}",
        "data.text=[Größe (m), 'a, b',7]",
    ]
    settings = yaml.safe_load(cli("train", "--cfg", "job", "--resolve", "data=text", *overrides))
    assert settings["data"]["train"] == settings["output_dir"] == settings["data"]["label"] == name
    assert settings["data"]["text"] == ["Größe (m)", "a, b", "7"]


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """The toy task as a table, as an array with a labels file, and as svmlight."""
    folder, table = tmp_path_factory.mktemp("features"), toy_features(600)
    table.to_csv(folder / "rows.csv", index=False)
    np.save(folder / "rows.npy", table[WORDS].to_numpy())
    table[["label"]].to_csv(folder / "labels.csv", index=False)
    rows = toy_rows(600)
    lines = [
        f"{list(LABELS).index(label)} "
        + " ".join(f"{i * 50_000}:{text.count(w)}" for i, w in enumerate(WORDS) if w in text)
        for text, label in rows.itertuples(index=False)
    ]
    (folder / "rows.svm").write_text("\n".join(lines))
    (folder / "edges.txt").write_text("9 7\n9 8\n7 0\n7 1\n7 2\n8 3\n8 4\n8 5\n")
    return folder


@pytest.mark.parametrize(
    ("file", "extra", "flags"),
    [
        ("rows.csv", ["encoder=mlp", "encoder.width=32"], []),
        ("rows.npy", ["data.train_labels=labels.csv"], ["--labels-file", "labels.csv"]),
        ("rows.svm", ["data.taxonomy=edges.txt"], []),
        ("rows.svm", ["data.taxonomy=edges.txt", "encoder.components=12"], []),
    ],
)
def test_features_train_predict_and_evaluate(cli, features, tmp_path, monkeypatch, file, extra, flags):
    monkeypatch.chdir(features)
    cli(
        "train",
        "data=features",
        f"data.train={file}",
        "trainer.max_epochs=4",
        *extra,
        f"output_dir={tmp_path}",
    )
    assert json.loads(cli("evaluate", tmp_path / "model", file, "--json", *flags))["tree_distance"] < 0.5
    cli("predict", tmp_path / "model", file, "-o", tmp_path / "coded.csv")
    coded = pd.read_csv(tmp_path / "coded.csv", keep_default_na=False)
    assert len(coded) == 600
    if file == "rows.csv":
        shuffled = pd.read_csv(file).iloc[:, ::-1]
        assert list(Classifier.load(tmp_path / "model").predict(shuffled).prediction) == list(
            coded.prediction
        )
    assert HierarchicalModule.load_from_checkpoint(tmp_path / "checkpoints/last.ckpt").method.tree.height > 1


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_and_its_saved_model_scores_the_same(features, tmp_path, method):
    rows = features / "rows.csv"
    fit(rows, test=rows, encoder="linear", method=method, max_epochs=1).save(tmp_path / "model")
    model = Classifier.load(tmp_path / "model")
    scores = model.evaluate(rows)
    assert scores == pytest.approx({key: model.metrics[f"test/{key}"] for key in scores})


@pytest.mark.parametrize("encoder", ["encoder.freeze=true data.folds=3", "encoder.freeze=false"])
def test_compare_gives_the_figures_of_single_runs(cli, overrides, tmp_path, monkeypatch, encoder):
    monkeypatch.setattr("os.linesep", "\r\n")
    settings = [*overrides, *encoder.split(), "trainer.max_epochs=1"]
    out = cli("compare", *settings, "methods=[root,cascade]", "seeds=2", f"output_dir={tmp_path}")
    assert b"\r" not in (tmp_path / "comparison.csv").read_bytes()
    table = pd.read_csv(tmp_path / "comparison.csv")
    assert list(table.method) == ["cascade", "root"]
    assert "standard_error" in out
    assert (tmp_path / "comparison.png").read_bytes().startswith(b"\x89PNG")
    runs = [train(compose_settings([*settings, f"seed={seed}"])) for seed in range(2)]
    alone = [run.metrics["test/tree_distance"] for run in runs]
    assert alone[0] != alone[1]
    assert table.tree_distance[0] == pytest.approx(np.mean(alone))
    assert table.standard_error[0] > abs(alone[0] - alone[1]) / 2  # which is the seeds' share of it
    assert "overwrite=true" in cli("compare", *settings, f"output_dir={tmp_path}", fails=True)


def test_a_separator_in_the_labels_is_saved_with_the_model(tmp_path):
    rows = toy_features(200).replace({"label": {"/": "-", " > ": "#"}}, regex=True)
    fit(rows, test=rows, encoder="linear", taxonomy_options={"sep": "#"}, max_epochs=2).save(
        tmp_path / "model"
    )
    model = Classifier.load(tmp_path / "model")
    assert model.tree.height == 3
    assert model.evaluate(rows)["tree_distance"] == model.metrics["test/tree_distance"]


@pytest.mark.parametrize(("every", "epochs", "kept"), [(2, 5, (2, 4)), (9, 2, (2,))])
def test_only_validated_epochs_compete(capsys, every, epochs, kept):
    options = {"trainer_options": {"check_val_every_n_epoch": every}, "method_options": {"lr": 0}}
    model = fit(toy_features(200), encoder="linear", max_epochs=epochs, **options)  # so every epoch ties
    assert model.metrics["best_epoch"] == max(kept)
    assert capsys.readouterr().out.count("validation tree distance") == epochs // every


def test_overfitting_repeats_the_same_batches():
    class Seen(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            batches.append(batch[1].tolist())

    batches, options = [], {"overfit_batches": 2, "callbacks": Seen()}
    fit(toy_features(200), encoder="mlp", batch_size=8, max_epochs=2, trainer_options=options)
    assert batches[:2] == batches[2:] != batches[1:3]


@pytest.mark.parametrize("task", [0, 2])
def test_one_device_trains_in_a_slurm_job_of_several_tasks(monkeypatch, tmp_path, task):
    for name, value in {"NTASKS": 4, "JOB_NAME": "run", "PROCID": task, "LOCALID": task, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", task)  # as Lightning sets it on import
    options = {"output_dir": tmp_path, "trainer_options": {"logger": L.pytorch.loggers.CSVLogger(tmp_path)}}
    fit(toy_features(200), encoder="linear", max_epochs=1, **options)
    assert (tmp_path / "model/model.json").exists()
    assert list(tmp_path.rglob("metrics.csv"))


def test_a_terminal_that_lacks_a_texts_letters_costs_no_model(tiny_encoder, monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    rows = toy_rows(100)
    fit(rows.assign(text=rows.text + " хлеб"), encoder_options={"name": str(tiny_encoder)}, max_epochs=1)
    assert rb"\u0445" in out.buffer.getvalue()


def test_overwriting_spares_a_folder_of_the_users_named_model(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/net.py").touch()
    with pytest.raises(FileExistsError, match=r"holds 'net\.py'"):
        fit(toy_features(200), encoder="linear", output_dir=tmp_path, overwrite=True)


@pytest.mark.parametrize(("system", "quote"), [("linux", "'"), ("win32", '"')])
def test_the_printed_command_suits_the_shell(run, monkeypatch, system, quote):
    model = Classifier.load(run / "model")
    monkeypatch.setattr("sys.platform", system)
    assert f"predict {quote}my run/model{quote} new.csv" in _next_steps(Path("my run"), model)
