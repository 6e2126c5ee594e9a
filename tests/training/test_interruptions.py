"""Runs that are killed, or run out of disk."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from lightning.pytorch.callbacks import LambdaCallback

from hierloss import Classifier, fit
from hierloss._cli import main
from hierloss._cli.launch import compose_settings
from hierloss._data.corpus import read_source
from hierloss.training import HierarchicalModule, _trainer
from hierloss.training._callbacks import Checkpoints
from hierloss.training._folder import RunFolder
from tests.toy import toy_features


@pytest.fixture(autouse=True)
def _checkpoint_each_epoch(monkeypatch):
    monkeypatch.setattr(_trainer, "_TRAINING_PER_WRITING", 0)


class Killed(BaseException):
    pass


def kill():
    raise Killed


def at_step(monkeypatch, step, action, in_any_stage=True):
    def hook(module, *_):
        if module.global_step == step and (in_any_stage or not module.encoder.text.frozen):
            action()

    monkeypatch.setattr(HierarchicalModule, "on_train_batch_start", hook)


def digests(folder):
    history = torch.load(folder / "checkpoints/last.ckpt")["callbacks"]["BestEpoch"]["history"]
    return (folder / "model/model.json").read_text(), (folder / "metrics.json").read_text(), history


@pytest.mark.parametrize("moment", [3, 20, "saving"])
def test_a_killed_run_resumes_to_the_same_result(cli, overrides, run, tmp_path, moment):
    command = ["train", *overrides, f"output_dir={tmp_path}"]
    with pytest.MonkeyPatch.context() as patch:
        if moment == "saving":
            patch.setattr(Classifier, "save", lambda *_: kill())
        else:
            at_step(patch, moment, kill, in_any_stage=moment == 3)
        with pytest.raises(Killed):
            main(command)
    assert ("Epoch 1/3" in cli(*command, "resume=true")) == (moment == 3)
    assert digests(tmp_path) == digests(run)


@pytest.mark.parametrize(("seconds", "expected"), [(1, [1, 13]), (20, [1, 4, 7, 10, 13]), (99, range(1, 14))])
def test_checkpoints_are_written_by_the_clock(monkeypatch, tmp_path, seconds, expected):
    """An epoch takes `seconds` and writing takes 2, though for so small a model less was expected."""
    clock, written = SimpleNamespace(now=0), []

    def take(seconds):
        clock.now += seconds

    def write(self, checkpoint, *_, **__):
        written.append(checkpoint["epoch"] + 1)
        take(2)

    monkeypatch.setattr(_trainer, "_TRAINING_PER_WRITING", 30)
    monkeypatch.setattr(_trainer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(Checkpoints, "save_checkpoint", write)
    options = {"callbacks": [LambdaCallback(on_train_epoch_start=lambda *_: take(seconds))]}
    fit(
        toy_features(60),
        encoder="linear",
        max_epochs=13,
        output_dir=tmp_path,
        trainer_options=options,
        verbose=False,
    )
    assert written == list(expected)


def test_a_run_that_ended_before_its_first_epoch_does_not_block_the_next(cli, overrides, tmp_path):
    command = ["train", *overrides, f"output_dir={tmp_path}"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        at_step(patch, 0, kill)
        main(command)
    assert "Epoch 1/1" in cli(*command, "trainer.max_epochs=1")


def test_sigterm_is_a_failure_and_a_frozen_run_resumes_too(cli, overrides, tmp_path):
    command = ["train", *overrides, "encoder.freeze=true"]
    with pytest.MonkeyPatch.context() as patch:
        at_step(patch, 20, lambda: os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit) as stop:
            main([*command, f"output_dir={tmp_path / 'a'}"])
    assert stop.value.code == 143
    cli(*command, f"output_dir={tmp_path / 'a'}", "resume=true")
    cli(*command, f"output_dir={tmp_path / 'b'}")
    assert repr(digests(tmp_path / "a")) == repr(digests(tmp_path / "b"))  # with folds, the history has NaN


def test_resuming_on_changed_rows_is_refused(cli, overrides, toy, tmp_path):
    rows = shutil.copy(toy / "train.csv", tmp_path / "rows.csv")
    command = ["train", *overrides, f"data.train={rows}", f"output_dir={tmp_path}", "trainer.max_epochs=1"]
    cli(*command)
    rows.write_text(rows.read_text() + "dog,Animal > Dog\n")
    assert "have changed" in cli(*command, "resume=true", fails=True)


@pytest.mark.parametrize("writing", ["last.ckpt", "model", "metrics.json", "report.html"])
def test_a_full_disk_is_an_error_and_the_earlier_model_stays(
    cli, overrides, run, tmp_path, monkeypatch, writing
):
    folder, opened = shutil.copytree(run, tmp_path / "run"), Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if f"/.{writing}." in str(path) and "w" in mode:
            opened(path, mode).close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return opened(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    error = cli(
        "train", *overrides, f"output_dir={folder}", "overwrite=true", "trainer.max_epochs=1", fails=True
    )
    assert "No space" in error
    assert f"{writing}'" in error
    assert digests(folder) == digests(run)
    assert not list(folder.rglob("*.part*"))
    assert Classifier.load(folder / "model").predict(["dog bone"]).prediction[0] == "Animal > Dog"


@pytest.mark.parametrize("name", [".model.replaced", "model.previous"])
def test_a_save_killed_between_its_renames_leaves_the_earlier_model(run, tmp_path, name):
    shutil.copytree(run / "model", tmp_path / name)
    with pytest.warns(UserWarning, match=name):
        assert Classifier.load(tmp_path / "model").tree == Classifier.load(run / "model").tree


def contents(folder):
    names = ["config.yaml", "checkpoints/last.ckpt", "model/model.json", "metrics.json", "report.html"]
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def test_a_killed_overwrite_leaves_the_earlier_run_whole_and_can_be_resumed(cli, overrides, run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "run")
    command = ["train", *overrides, f"output_dir={folder}", "seed=1"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        at_step(patch, 20, kill, in_any_stage=False)
        main([*command, "overwrite=true"])
    assert contents(folder) == contents(run)
    assert "Epoch 1/3" not in cli(*command, "resume=true")
    assert len(contents(folder).items() - contents(run).items()) == 5
    assert {file.name for file in folder.iterdir()} == {file.name for file in run.iterdir()}


def test_a_kill_at_any_rename_mixes_no_files_of_two_runs_and_the_next_run_completes_it(
    run, tmp_path, monkeypatch
):
    def dying(rename):
        return lambda *paths: rename(*paths) if next(renames) < moment else kill()

    old = contents(run)
    for moment in range(6):
        folder, renames = shutil.copytree(run, tmp_path / str(moment)), itertools.count()
        for name in contents(shutil.copytree(run, folder / ".finished-run")):
            (folder / ".finished-run" / name).write_bytes(old[name] + b" ")
        new = contents(folder / ".finished-run")
        settings = compose_settings([f"output_dir={folder}"])
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(os, "rename", dying(os.rename))
            patch.setattr(os, "replace", dying(os.replace))
            RunFolder(settings, first=True).claimed().__enter__()
        assert contents(folder).items() <= old.items() or contents(folder).items() <= new.items()
        with pytest.raises(FileExistsError, match="already holds a run"):
            RunFolder(settings, first=True).claimed().__enter__()
        assert contents(folder) == new


def test_runs_that_start_together_get_a_folder_each_or_are_refused(cli, overrides, tmp_path, monkeypatch):
    def start_others(*arguments, **options):
        """Before the first run has written anything."""
        monkeypatch.setattr("hierloss.training._run.read_source", read_source)
        with monkeypatch.context() as patch:
            patch.setattr(GlobalHydra.instance(), "hydra", None)  # as in a process of its own
            assert "another run is writing" in cli(
                *command, "output_dir=runs/1", "overwrite=true", fails=True
            )
            assert "runs/2" in cli(*command, "seed=1")
        return read_source(*arguments, **options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hierloss.training._run.read_source", start_others)
    command = ["train", *overrides, "trainer.max_epochs=1"]
    assert "runs/1" in cli(*command)
    assert digests(tmp_path / "runs/1") != digests(tmp_path / "runs/2")


@pytest.mark.parametrize(
    ("name", "size"), [("checkpoints/last.ckpt", 0), ("checkpoints/last.ckpt", 9000), ("config.yaml", 0)]
)
def test_a_damaged_file_is_named_on_resuming(cli, overrides, run, tmp_path, name, size):
    folder = shutil.copytree(run, tmp_path / "run")
    os.truncate(folder / name, size)
    assert f"{folder / name} is " in cli(
        "train", *overrides, f"output_dir={folder}", "resume=true", fails=True
    )


def test_a_failed_run_whose_settings_have_windows_line_ends_can_be_retried(cli, overrides, run, tmp_path):
    (tmp_path / "config.yaml").write_bytes((run / "config.yaml").read_bytes().replace(b"\n", b"\r\n"))
    assert "Epoch 1/1" in cli("train", *overrides, f"output_dir={tmp_path}", "trainer.max_epochs=1")
