"""A model folder that is whole or refused: `model.json` lists every other file with its digest."""

import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hierloss._data.columns import Columns
from hierloss._tables.output import Origin, Output, draft_of
from hierloss._upgrade import FORMAT, check_format, stand_in, upgraded_manifest

MANIFEST, CARD = "model.json", "README.md"
_KEYS = {
    "method": ("name", "in_features", "options"),
    "encoder": (),
    "columns": ("inputs", "label"),
    "files": ("tree.json", "method.safetensors", "rows.safetensors", "encoder/options.json"),
}
_CONTENTS = {MANIFEST, CARD, *(name.partition("/")[0] for name in _KEYS["files"])}


@contextmanager
def new_folder(output: Output, manifest: dict[str, Any]) -> Iterator[Path]:
    """Yield a draft folder to fill. It takes the output's place only once it is complete and on disk."""
    target = output.path.resolve()  # write through a link rather than over it
    draft = draft_of(target)
    try:
        draft.mkdir(parents=True)
        output.origin.including(target).restrict(draft)
        yield draft
        files = {file.relative_to(draft).as_posix(): _digest(file) for file in _files(draft)}
        manifest = manifest | {"card": files.pop(CARD)}  # which people may edit
        (draft / MANIFEST).write_text(json.dumps({"format": FORMAT, **manifest, "files": files}, indent=2))
        for entry in (draft / MANIFEST, *filter(Path.is_dir, draft.rglob("*"))):
            output.origin.restrict(entry)
        for file in _files(draft):
            shutil.copymode(draft / MANIFEST, file)  # safetensors makes files that only their owner can read
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        replace_folder(draft, target)
    except Exception as error:
        if isinstance(error, OSError) or "os error" in str(error):  # as the libraries written in Rust put it
            raise output.failure(error) from error
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def replace_folder(new: Path, folder: Path) -> None:
    """Rename `new` to `folder`. That takes two steps, and `open_folder` finds the old one between them.

    What is the user's in the old folder stays: its hidden files, a licence, and a card that they wrote.
    """
    replaced = _stand_ins(folder)[0]
    if folder.exists():
        _clear_away(replaced, folder)  # of a save that was killed
        folder.rename(replaced)
    new.rename(folder)
    _clear_away(replaced, folder)


def _clear_away(old: Path, folder: Path) -> None:
    if not old.exists():
        return
    for entry in [*old.glob(".*"), *old.glob("LICENSE*")]:
        if not (folder / entry.name).exists():
            entry.rename(folder / entry.name)
    if (old / CARD).is_file() and _digest(old / CARD) != _card_digest(old):
        (old / CARD).replace(folder / CARD)
        warnings.warn(f"{folder / CARD} is yours, so it was kept; its figures may be outdated", stacklevel=1)
    shutil.rmtree(old, ignore_errors=True)


def _card_digest(folder: Path) -> str | None:
    """That of the card as it was saved."""
    with suppress(OSError, ValueError):
        return _read_manifest(folder / MANIFEST).get("card")
    return None


def open_folder(folder: Path, verify: Sequence[str] | None = None) -> tuple[Path, dict[str, Any]]:
    """The folder and its manifest, once every file has been checked, or just those to `verify`."""
    if not folder.exists() and (found := next(filter(Path.exists, _stand_ins(folder)), None)):
        warnings.warn(f"{folder} is missing, as after a save that was killed; opening {found}", stacklevel=3)
        folder = found
    if not (folder / MANIFEST).is_file():
        hint = f"; did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise FileNotFoundError(f"{folder} is not a model folder: {MANIFEST} is missing{hint}")
    manifest = _read_manifest(folder / MANIFEST)
    for name in manifest["files"] if verify is None else verify:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder / name} is missing; copy the whole model folder again")
        if _digest(folder / name) != manifest["files"][name]:
            raise ValueError(f"{folder / name} is truncated or was changed; copy the model again")
    return folder, manifest


def saved_columns(manifest: dict[str, Any]) -> Columns:
    return Columns(**manifest["columns"])


def manifest_digest(folder: Path) -> str:
    """The SHA-256 of the manifest, which covers every other file."""
    return _digest(folder / MANIFEST)


def _read_manifest(file: Path) -> dict[str, Any]:
    try:
        manifest = dict(json.loads(file.read_bytes()))
        version = manifest["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is truncated or damaged; copy the model again") from error
    check_format(version, file.parent)
    for key, inner in _KEYS.items():
        if not isinstance(manifest.get(key), dict if inner else str):
            raise ValueError(f"{file} is damaged: it lacks {key!r}; copy the model again")
        if missing := [name for name in inner if name not in manifest[key]]:
            raise ValueError(f"{file} is damaged: {key!r} lacks {missing[0]!r}; copy the model again")
    return upgraded_manifest(manifest)


def output_folder(folder: Path, origin: Origin, *, overwrite: bool) -> Output:
    """A place for a model, checked. It may hold what `replace_folder` keeps, and with `overwrite` a model."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file; name a folder")
    names = {x.name for x in folder.glob("[!.]*") if not x.name.startswith("LICENSE")} - {CARD, "Thumbs.db"}
    if MANIFEST in names:
        names -= _CONTENTS
        with suppress(ValueError):  # a damaged model can be replaced
            within = {x.relative_to(folder).as_posix() for x in folder.glob("encoder/[!.]*")}
            names |= within - _read_manifest(folder / MANIFEST)["files"].keys() - {"encoder/Thumbs.db"}
    if others := sorted(names):
        raise FileExistsError(
            f"{folder} holds {others[0]!r}, which is no part of a model; move it, or name another folder"
        )
    if (folder / MANIFEST).exists():
        Output(folder, origin).check(overwrite=overwrite)
        Output(folder / MANIFEST).check(overwrite=True)
    return Output(folder, origin)


def _stand_ins(folder: Path) -> tuple[Path, Path]:
    """Where a folder lies while it is being replaced."""
    return folder.parent / f".{folder.name}.replaced", stand_in(folder)


def _files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
