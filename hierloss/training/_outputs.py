"""The folder of a run."""

import json
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from hierloss.io._atomic import atomic_file

_RUN_FILES = ("config.yaml", "checkpoints", "model", "metrics.json", "report.html")
_HEADING = "# The settings of a hierloss run.\n"
_FREE_TO_CHANGE = ("output_dir", "resume", "overwrite")


def choose_folder(settings: dict[str, Any], files: tuple[str, ...] = _RUN_FILES) -> Path:
    """`output_dir`, or the first free one of runs/1, runs/2, …. It holds none of `files`, unless asked."""
    if settings["resume"] and settings["output_dir"] is None:
        raise ValueError("resume=true needs the run's folder, as in output_dir=runs/1")
    if settings["output_dir"] is None:
        return next(folder for number in count(1) if not (folder := Path("runs", str(number))).exists())
    folder = Path(settings["output_dir"]).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"output_dir {folder} is a file")
    found = [name for name in files if (folder / name).exists()]
    if found == ["config.yaml"] and (folder / "config.yaml").read_bytes().startswith(_HEADING.encode()):
        return folder  # a run that ended before its first epoch left nothing to lose
    if settings["resume"] and "config.yaml" in found:
        _check_same_settings(yaml.safe_load((folder / "config.yaml").read_bytes()), settings, folder)
    elif found and not settings["overwrite"]:
        resume = "resume=true to go on with it, or " if "config.yaml" in found else ""
        raise FileExistsError(
            f"{folder} already holds a run ({found[0]}); "
            f"name another output_dir, or add {resume}overwrite=true"
        )
    return folder


def start_folder(folder: Path, settings: dict[str, Any]) -> None:
    """Record the settings. An earlier run's model stays until the new one replaces it."""
    folder.mkdir(parents=True, exist_ok=True)
    for draft in checkpoint_of(folder).parent.glob(".*.part"):  # left by a killed run
        draft.unlink()
    if not settings["resume"]:
        checkpoint_of(folder).unlink(missing_ok=True)
    write_text(
        folder / "config.yaml", _HEADING + yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
    )


def checkpoint_of(folder: Path) -> Path:
    return folder / "checkpoints" / "last.ckpt"


def write_text(file: Path, text: str) -> None:
    with atomic_file(file) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(file: Path, content: object) -> None:
    write_text(file, json.dumps(content, indent=2) + "\n")


def _check_same_settings(before: dict[str, Any], now: dict[str, Any], folder: Path, group: str = "") -> None:
    for key, value in before.items():
        if isinstance(value, dict) and isinstance(now.get(key), dict):
            _check_same_settings(value, now[key], folder, f"{group}{key}.")
        elif key not in _FREE_TO_CHANGE and now.get(key) != value:
            raise ValueError(
                f"cannot resume {folder}: it was started with {group}{key}={value}, not {now.get(key)}; "
                "repeat its command with resume=true"
            )
