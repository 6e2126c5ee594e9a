"""Runs that are killed, or run out of disk."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

from hierloss import Classifier
from hierloss._classifier.model import Model
from hierloss._cli import main
from hierloss.training import HierarchicalModule


class Killed(BaseException):
    pass


def kill():
    raise Killed


def at_step(monkeypatch, step, action):
    def hook(module, *_):
        if module.global_step == step:
            action()

    monkeypatch.setattr(HierarchicalModule, "on_train_batch_start", hook)


def digests(folder):
    return (folder / "model/model.json").read_text(), (folder / "metrics.json").read_text()


@pytest.mark.parametrize("moment", [3, 20, 30, "saving"])
def test_a_killed_run_resumes_to_the_same_result(cli, overrides, run, tmp_path, moment):
    command = ["train", *overrides, f"output_dir={tmp_path}"]
    with pytest.MonkeyPatch.context() as patch:
        if moment == "saving":
            patch.setattr(Model, "save", lambda *_: kill())
        else:
            at_step(patch, moment, kill)
        with pytest.raises(Killed):
            main(command)
    assert ("Epoch 1/3" in cli(*command, "resume=true")) == (moment == 3)
    assert digests(tmp_path) == digests(run)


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
    assert digests(tmp_path / "a") == digests(tmp_path / "b")


def test_resuming_on_changed_rows_is_refused(cli, overrides, toy, tmp_path):
    rows = shutil.copy(toy / "train.csv", tmp_path / "rows.csv")
    command = ["train", *overrides, f"data.train={rows}", f"output_dir={tmp_path}", "trainer.max_epochs=1"]
    cli(*command)
    rows.write_text(rows.read_text() + "dog,Animal > Dog\n")
    assert "have changed" in cli(*command, "resume=true", fails=True)


@pytest.mark.parametrize("writing", ["last.ckpt", "model.partial"])
def test_a_full_disk_is_an_error_and_the_earlier_model_stays(
    cli, overrides, run, tmp_path, monkeypatch, writing
):
    folder, opened = shutil.copytree(run, tmp_path / "run"), Path.open

    def open_on_full_disk(path, mode="r", *arguments, **options):
        if writing in str(path) and "w" in mode:
            opened(path, mode).close()
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return opened(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    assert "No space" in cli(
        "train", *overrides, f"output_dir={folder}", "overwrite=true", "seed=1", fails=True
    )
    assert digests(folder) == digests(run)
    assert not list(folder.rglob("*.part*"))
    assert Classifier.load(folder / "model").predict(["dog bone"]).prediction[0] == "Animal > Dog"


def test_a_save_killed_between_its_renames_leaves_the_earlier_model(run, tmp_path):
    shutil.copytree(run / "model", tmp_path / "model.previous")
    assert Classifier.load(tmp_path / "model").tree == Classifier.load(run / "model").tree
