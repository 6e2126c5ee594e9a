"""A model folder that is whole or refused: `model.json` lists every other file with its digest."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from hierloss._classifier.parts import FORMAT, check_format

MANIFEST = "model.json"


@contextmanager
def new_folder(folder: Path, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a draft folder to fill. It takes the place of `folder` only once it is complete and on disk."""
    draft, previous = _beside(folder, "partial"), _beside(folder, "previous")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        files = {file.relative_to(draft).as_posix(): _digest(file) for file in _files(draft)}
        (draft / MANIFEST).write_text(json.dumps({"format": FORMAT, **manifest, "files": files}, indent=2))
        for file in _files(draft):
            shutil.copymode(draft / MANIFEST, file)  # safetensors makes files that only their owner can read
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
            folder.rename(previous)
        draft.rename(folder)
        shutil.rmtree(previous, ignore_errors=True)
    except SafetensorError as error:
        raise OSError(f"cannot write {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def open_folder(folder: Path) -> tuple[Path, dict[str, Any]]:
    """The folder and its manifest, once every file has been checked."""
    if not folder.exists() and _beside(folder, "previous").exists():
        folder = _beside(folder, "previous")  # a save was killed between its two renames
    if not (folder / MANIFEST).is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise FileNotFoundError(f"{folder} is not a model folder: {MANIFEST} is missing{hint}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / MANIFEST} is truncated or damaged; copy the model again") from error
    check_format(version, folder)
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} is missing; copy the whole model folder again")
        if _digest(folder / name) != digest:
            raise ValueError(f"{folder / name} is truncated or was changed; copy the model again")
    return folder, manifest


def _beside(folder: Path, suffix: str) -> Path:
    return folder.parent / f"{folder.name}.{suffix}"


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
