"""What a release saved opens in every later one. Never regenerate a `format_N/`; add one beside it."""

import json
import shutil
from pathlib import Path

import lightning as L
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hierloss import Classifier
from hierloss._data.corpus import read_corpus, read_source
from hierloss._data.rows import given_inputs
from hierloss._settings import FeatureData
from hierloss._upgrade import _corpus_of_format_1
from hierloss.encoders import TextEncoder
from hierloss.hf import AutoModelForHierarchicalClassification
from hierloss.training import HierarchicalModule, TextDataModule, build_module

FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4, FORMAT_5 = (
    Path(__file__).parent / f"format_{number}" for number in range(1, 6)
)
FILES = sorted(file.relative_to(FORMAT_1 / "model").as_posix() for file in (FORMAT_1 / "model").rglob("*.*"))


@pytest.fixture
def expected():
    return pd.read_csv(FORMAT_1 / "answers.csv", dtype=str, keep_default_na=False)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1 / "model", tmp_path / "model")


def test_a_model_gives_the_answers_that_it_gave(expected):
    classifier = Classifier.load(FORMAT_1 / "model")
    found = classifier.predict(expected.text)
    assert (list(found.prediction), list(found.code)) == (list(expected.prediction), list(expected.code))
    assert list(found.confidence) == pytest.approx(
        list(pd.to_numeric(expected.confidence)), abs=1e-3, nan_ok=True
    )
    assert list(classifier.predict(expected.text, precision=0.9).prediction) == list(expected.promised)


def test_top_k_holds_no_root_and_only_labels_that_need_no_review():
    classifier = Classifier.load(FORMAT_1 / "model")  # it has internal labels
    for options, codes in (({}, 8), ({"leaves_only": True}, 6)):
        top = classifier.predict(["dog"], top_k=99, **options).filter(regex=r"top\d+_code").iloc[0]
        assert len(set(top) - {""}) == len(top) == codes


def test_a_checkpoint_gives_the_answers_that_it_gave(expected):
    module = HierarchicalModule.load_from_checkpoint(FORMAT_1 / "last.ckpt").eval()
    nodes = module(module.encoder.tokenize(list(expected.text)))
    assert module.method.tree.decode(nodes) == list(expected.prediction)


def test_so_does_a_model_of_every_method_on_numeric_features(tmp_path):
    shutil.unpack_archive(FORMAT_1 / "every_method.zip", tmp_path)
    rows = pd.read_csv(tmp_path / "answers.csv", keep_default_na=False)
    found = {
        model.name: list(Classifier.load(model).predict(rows).prediction) for model in tmp_path.glob("*/")
    }
    assert len(found) == 13
    assert found == {method: list(rows[method]) for method in found}


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_or_missing_file_is_refused_by_name(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"{Path(name).name} is truncated"):
        Classifier.load(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{Path(name).name} is missing"):
        Classifier.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 99}, "format 99.*upgrade"), ({"encoder": "os.system"}, "'os.system' is unknown")],
)
def test_a_newer_model_and_an_unknown_part_are_refused(folder, change, message):
    (folder / "model.json").write_text(json.dumps(json.loads((folder / "model.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        Classifier.load(folder)


def test_a_newer_checkpoint_is_refused(tmp_path):
    checkpoint = torch.load(FORMAT_1 / "last.ckpt")
    checkpoint["hierloss"]["format"] = 99
    torch.save(checkpoint, tmp_path / "new.ckpt")
    with pytest.raises(ValueError, match=r"new\.ckpt has format 99"):
        HierarchicalModule.load_from_checkpoint(tmp_path / "new.ckpt")


def test_a_run_that_a_release_began_is_resumed_on_the_same_split(cli, tmp_path, monkeypatch):
    shutil.unpack_archive(FORMAT_1 / "runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    command = ["train", "data=features", "data.train=rows.csv", "trainer.max_epochs=3", "data.batch_size=16"]
    out = cli(*command, "output_dir=killed", "resume=true")
    assert ("Epoch 1/3" in out, "Epoch 2/3" in out) == (False, True)
    resumed, finished = (json.loads(Path(run, "metrics.json").read_text()) for run in ("killed", "finished"))
    del finished["best_epoch"]  # which the release chose by the tree distance, not the Brier score
    assert {key: resumed[key] for key in finished} == pytest.approx(finished, abs=0.005)
    assert "Epoch" not in cli(*command, "output_dir=killed", "resume=true")


def test_rows_that_a_released_model_trained_on_stay_in_training(tmp_path):
    shutil.unpack_archive(FORMAT_1 / "runs.zip", tmp_path)
    data, earlier = FeatureData(train=tmp_path / "rows.csv"), Classifier.load(tmp_path / "finished/model")
    seen = _corpus_of_format_1(read_source(data, "numbers"), data).splits["train"].keys
    for trained_on, expected in ((None, False), (earlier.trained_on, True)):
        train = read_corpus(data, "numbers", earlier=trained_on).splits["train"]
        assert torch.isin(seen, train.keys).all() == expected


def test_a_text_run_that_a_release_began_goes_on_without_the_spelling(cli, tmp_path, monkeypatch):
    shutil.unpack_archive(FORMAT_1 / "text_run.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    command = ["data.train=rows.csv", "encoder.name=tiny", "trainer.max_epochs=3", "data.batch_size=32"]
    out = cli("train", *command, "output_dir=killed", "resume=true")
    assert ("Epoch 1/3" in out, "Epoch 2/3" in out) == (False, True)
    model = Classifier.load("killed/model")
    assert type(model.encoder) is TextEncoder
    assert model.metrics["test/tree_distance"] == pytest.approx(0.167, abs=0.1)  # the release's own


@pytest.mark.parametrize(
    ("archive", "name"),
    [
        *((FORMAT_2 / "models.zip", name) for name in ("frozen", "mlp", "own")),
        (FORMAT_2 / "views.zip", "views"),
        (FORMAT_3 / "models.zip", "classes"),
        (FORMAT_4 / "models.zip", "tree"),
    ],
)
def test_a_later_format_gives_the_answers_that_it_gave(tmp_path, archive, name):
    shutil.unpack_archive(archive, tmp_path)
    rows = pd.read_csv(tmp_path / "answers.csv", keep_default_na=False)
    own = {"encoder": torch.nn.Linear(18, 4)} if name == "own" else {}
    model = Classifier.load(tmp_path / name / "model", **own)
    found = model.predict(rows)
    assert list(found.prediction) == list(rows[name])
    assert list(found.confidence.fillna(0)) == pytest.approx(list(rows[f"{name}_confidence"]), abs=1e-3)
    assert model.evaluate(rows)["tree_distance"] == pytest.approx(rows[f"{name}_distance"][0])
    loaded = HierarchicalModule.load_from_checkpoint(tmp_path / name / "checkpoints/last.ckpt", **own).eval()
    nodes = loaded(loaded.encoder.prepare(given_inputs(rows, model.columns)))
    assert model.tree.decode(nodes) == list(rows[name])


@pytest.mark.parametrize("saved", [FORMAT_2, FORMAT_3])
def test_so_does_its_hugging_face_model(tmp_path, saved):
    shutil.unpack_archive(saved / "models.zip", tmp_path)
    rows = pd.read_csv(tmp_path / "answers.csv", keep_default_na=False)
    model = AutoModelForHierarchicalClassification.from_pretrained(tmp_path / "hf")
    inputs = AutoTokenizer.from_pretrained(tmp_path / "hf")(
        list(rows.text), padding=True, return_tensors="pt"
    )
    assert model.tree.decode(model(**inputs).nodes) == list(rows.hf)
    model.save_pretrained(tmp_path / "again")
    again = AutoModelForSequenceClassification.from_pretrained(tmp_path / "again")
    assert again.tree.decode(again(**inputs).nodes) == list(rows.hf)


@pytest.mark.parametrize("key", ["method", "encoder", "columns", "files", "method.options", "columns.label"])
def test_a_key_that_is_missing_from_the_manifest_is_named(folder, key):
    manifest, (*outer, inner) = json.loads((folder / "model.json").read_text()), key.split(".")
    del (manifest[outer[0]] if outer else manifest)[inner]
    (folder / "model.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=rf"model\.json is damaged.*lacks '{inner}'"):
        Classifier.load(folder)


@pytest.mark.parametrize("call", ["save_model", "test", "fit"])
def test_a_released_checkpoint_gets_the_split_that_it_was_trained_on(tmp_path, call):
    shutil.unpack_archive(FORMAT_1 / "lightning.zip", tmp_path)
    data, checkpoint = TextDataModule(tmp_path / "rows.csv"), tmp_path / "last.ckpt"
    module = HierarchicalModule.load_from_checkpoint(checkpoint)
    if call == "save_model":
        module.save_model(tmp_path / "model", data)
    else:
        trainer = L.Trainer(default_root_dir=tmp_path, max_epochs=2, logger=False, enable_progress_bar=False)
        getattr(trainer, call)(HierarchicalModule(module.encoder, module.method), data, ckpt_path=checkpoint)
    assert list(data.corpus.splits["test"].inputs) == (tmp_path / "test rows.txt").read_text().splitlines()


def test_so_does_a_model_of_sets_with_its_ranking_and_its_flags(tmp_path):
    shutil.unpack_archive(FORMAT_4 / "models.zip", tmp_path)
    rows = pd.read_csv(tmp_path / "sets.csv", keep_default_na=False)
    found = Classifier.load(tmp_path / "sets/model").predict(rows, top_k=1, reason=True)
    assert all(list(found[name]) == list(rows[name]) for name in ("prediction", "top1", "reason"))
    assert "unfamiliar" in set(rows.reason)


@pytest.mark.parametrize(("name", "more"), [("folds", []), ("stopping", ["callbacks=early_stopping"])])
def test_a_run_of_format_2_is_resumed_and_repeated(cli, tmp_path, monkeypatch, name, more):
    shutil.unpack_archive(FORMAT_2 / "runs.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    before = json.loads(Path(name, "metrics.json").read_text())
    command = [
        "train",
        "data=features",
        "data.train=rows.csv",
        "trainer.max_epochs=3",
        *more,
        f"output_dir={name}",
    ]
    assert "started with method.lr unset, not 0.1" in cli(
        *command, "method.lr=0.1", "resume=true", fails=True
    )
    assert "Epoch" not in cli(*command, "method.lr=3e-3", "resume=true")
    after = json.loads(Path(name, "metrics.json").read_text())
    before = {key: x for key, x in before.items() if "calibration" not in key}  # which is fitted anew
    assert {key: after[key] for key in before} == pytest.approx(before, abs=1e-4)
    assert "2 of 2 folds" in cli("train", "--config-dir", name, "output_dir=again")


def test_a_promise_that_counted_repeats_once_asks_for_an_audit(tmp_path):
    shutil.unpack_archive(FORMAT_2 / "models.zip", tmp_path)
    rows, model = pd.read_csv(tmp_path / "answers.csv"), Classifier.load(tmp_path / "frozen/model")
    with pytest.raises(ValueError, match=r"earlier release.*hierloss calibrate"):
        model.predict(rows, precision=0.5)
    audit = pd.concat([rows.assign(text=rows.text + f" {copy}") for copy in range(3)])
    assert model.calibrate(audit).predict(rows, precision=0.3).level.any()


def test_a_model_keeps_its_promise_its_archive_and_its_rulings(tmp_path):
    shutil.unpack_archive(FORMAT_4 / "models.zip", tmp_path)
    rows = pd.read_csv(tmp_path / "office.csv", keep_default_na=False)
    found = Classifier.load(tmp_path / "office/model").predict(rows, precision=0.9, reason=True)
    assert all(list(found[name]) == list(rows[name]) for name in ("prediction", "reason"))
    assert {"model", "archive", "archive unsure", "ruling"} <= set(rows.reason)


@pytest.mark.parametrize("name", ["names", "shortlist", "sets"])
def test_a_model_keeps_its_names_and_its_shortlist(tmp_path, name):
    shutil.unpack_archive(FORMAT_5 / "models.zip", tmp_path)
    rows = pd.read_csv(tmp_path / f"{name}.csv", keep_default_na=False)
    found = Classifier.load(tmp_path / name / "model").predict(rows, top_k=1)
    assert list(found.prediction) == list(rows.prediction) and list(found.top1) == list(rows.top1)
    assert list(found.top1_confidence) == pytest.approx(list(rows.top1_confidence), abs=1e-3)


def test_a_run_of_format_4_goes_on_without_names(cli, tmp_path, monkeypatch):
    shutil.unpack_archive(FORMAT_4 / "text_run.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    data, options = TextDataModule("rows.csv"), {"encoder_options": {"spelling": 4}, "max_epochs": 2}
    module = build_module(data, "spelling", **options)
    assert module.encoder.matches
    trainer = L.Trainer(max_epochs=3, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, data, ckpt_path="run/checkpoints/last.ckpt")
    assert trainer.global_step == 3 and module.classifier(data).predict(["dog"]).shape[0] == 1
    command = ["data.train=rows.csv", "encoder=spelling", "encoder.spelling=4", "data.folds=0"]
    assert "Epoch" not in cli("train", *command, "trainer.max_epochs=2", "output_dir=run", "resume=true")
    assert not Classifier.load("run/model").encoder.matches
