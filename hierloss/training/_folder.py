"""The folder of a run. It holds one run, whole, and only one run at a time can write to it."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from hierloss._classifier.classifier import Classifier
from hierloss._classifier.folder import output_folder, replace_folder
from hierloss._settings import SETTINGS_HEADING, Settings
from hierloss._tables.output import Origin, Output
from hierloss._upgrade import FORMAT, given_settings

_CHECKPOINT = "checkpoints/last.ckpt"
_FILES = ("config.yaml", _CHECKPOINT, "metrics.json", "report.html")  # beside the folder `model`
_FREE_TO_CHANGE = ("output_dir", "resume", "overwrite", "cache_dir", "cache_gb", "logger")
# A run that replaces another works in the first of these, which is renamed to the second when it is done.
_NEXT, _FINISHED = ".next-run", ".finished-run"


class RunFolder:
    """A run's files. Nothing is written without an `output_dir`, or by any process but the first."""

    def __init__(self, settings: Settings, *, first: bool) -> None:
        self._settings, self._writes = settings, first and settings.output_dir is not None
        self.path = self._work = Path(settings.output_dir or "").expanduser()
        self._resuming = False
        self.origin = Origin().including(*settings.data.files, settings.start_from)

    @contextmanager
    def claimed(self) -> Iterator["RunFolder"]:
        """Keep other runs out, and refuse to touch an earlier run unless the settings say so."""
        with locked(self.path, self.origin) if self._writes else nullcontext():
            if self._writes:
                self._publish()
                output_folder(self.path / "model", self.origin, overwrite=True)
                for name in _FILES:
                    Output(self.path / name, self.origin).check(overwrite=True)
            if resumed := self._run_to_resume():
                self._work, self._resuming = resumed, True
            elif self._writes and (found := self._earlier_files()):
                if not self._settings.overwrite:
                    resume = "resume=true to go on with it, or " if "config.yaml" in found else ""
                    raise FileExistsError(
                        f"{self.path} already holds a run ({found[0]}); "
                        f"name another output_dir, or add {resume}overwrite=true"
                    )
                self._work = self.path / _NEXT
            yield self

    @property
    def resumed_config(self) -> str:
        """The text of the config.yaml of the run that goes on, if one does."""
        return _read(self._work / "config.yaml") if self._resuming else ""

    @property
    def path_given(self) -> Path | None:
        return None if self._settings.output_dir is None else self.path

    @property
    def checkpoint(self) -> Path | None:
        return self._work / _CHECKPOINT if self._settings.output_dir is not None else None

    @property
    def resume_from(self) -> Path | None:
        return self.checkpoint if self._resuming and (self._work / _CHECKPOINT).exists() else None

    def begin(self, record: dict[str, Any]) -> str:
        """Record the plan's settings, clear away what a killed run left, and say what is about to happen."""
        if not self._writes:
            return "Training."
        if not self._resuming:
            shutil.rmtree(self.path / _NEXT, ignore_errors=True)
            self._work.mkdir(exist_ok=True)
            plain = yaml.safe_dump(record, allow_unicode=True, sort_keys=False)
            self._output("config.yaml").write_text(f"{SETTINGS_HEADING}, format {FORMAT}.\n{plain}")
        for draft in (self._work / _CHECKPOINT).parent.glob(".last.ckpt.*.part"):
            draft.unlink()
        for draft in self._work.glob(".model.*.part"):
            shutil.rmtree(draft)
        if self.resume_from:
            return f"Resuming in {self.path}."
        if self._settings.resume:
            return f"Training in {self.path}, where there is nothing to resume."
        return f"Training in {self.path}."

    def finish(self, model: Classifier, write_report: Callable[[Output], None] | None) -> None:
        """Write the results, and only then remove any run that they replace."""
        if not self._writes:
            return
        model.save(self._work / "model")
        self._output("metrics.json").write_text(json.dumps(model.metrics, indent=2) + "\n")
        if write_report:
            write_report(self._output("report.html"))
        if self._work != self.path:
            self._work.rename(self.path / _FINISHED)
            try:
                self._publish()
            except BaseException:
                self._publish()  # an interrupt waits for the few renames that are left
                raise

    def _output(self, name: str) -> Output:
        return Output(self._work / name, self.origin)

    def _publish(self) -> None:
        """Move a finished run into place. Old and new files are never mixed, and this can be redone."""
        if not (finished := self.path / _FINISHED).exists():
            return
        if (finished / "model").exists():
            for name in _FILES:
                (self.path / name).unlink(missing_ok=True)
            replace_folder(finished / "model", self.path / "model")
        for name in _FILES:
            if (finished / name).exists():
                self.origin.make_folder((self.path / name).parent)
                (finished / name).replace(self.path / name)
        shutil.rmtree(finished)

    def _earlier_files(self) -> list[str]:
        found = [name for name in (*_FILES, "model") if (self.path / name).exists()]
        if found == ["config.yaml"] and _read(self.path / "config.yaml").startswith(SETTINGS_HEADING):
            return []  # a run that ended before its first checkpoint left nothing to lose
        return found

    def _run_to_resume(self) -> Path | None:
        """With `resume`, the folder of the run, or of its unfinished replacement, that has these settings."""
        folders = [self.path / _NEXT, self.path] if self._earlier_files() else []
        record = self._settings.record
        differences = {
            folder: _difference(_given_in(folder / "config.yaml", record), record)
            for folder in folders
            if self._settings.resume and (folder / "config.yaml").exists()
        }
        if differences and all(differences.values()):
            raise ValueError(
                f"cannot resume {self.path}: it was started with {next(iter(differences.values()))}; "
                "repeat its command with resume=true"
            )
        return next((folder for folder, difference in differences.items() if not difference), None)


@contextmanager
def locked(folder: Path, origin: Origin) -> Iterator[None]:
    """Create `folder` and hold it against other runs. The system lets go of it if this one is killed."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"output_dir {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    if not any(folder.iterdir()):
        origin.restrict(folder)  # which covers what loggers write too
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"another run is writing to {folder}; name another output_dir") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and removes it on release
                (folder / ".lock").unlink()


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")


def _given_in(file: Path, now: dict[str, Any]) -> dict[str, Any]:
    with suppress(yaml.YAMLError):
        if isinstance(settings := yaml.safe_load(_read(file)), dict) and "method" in settings:
            return given_settings(_read(file), settings, now)
    raise ValueError(f"{file} is empty or damaged; restore it, or train afresh with overwrite=true")


def _difference(before: dict[str, Any], now: dict[str, Any], group: str = "") -> str | None:
    """The first setting that differs, as `key=old, not new`."""
    # Other groups may gain settings in a later release.
    takes_any_key = group == "trainer." or "_target_" in now
    for key in before | now if takes_any_key else before:
        old, new = before.get(key), now.get(key)
        if group + key in _FREE_TO_CHANGE or old == new:
            continue
        if not (isinstance(old, dict) and isinstance(new, dict)):
            if None in (old, new):
                return f"{group}{key} unset, not {new}" if old is None else f"{group}{key}={old}"
            return f"{group}{key}={old}, not {new}"
        if found := _difference(old, new, f"{group}{key}."):
            return found
    return None
