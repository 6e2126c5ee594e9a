"""Files that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def atomic_file(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary sibling to write to. It replaces `path` on success and is removed on failure."""
    target = Path(path).resolve()  # write through a link rather than over it
    draft = target.with_name(f".{target.name[:40]}.{uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise naming(path, error) from error
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """As UTF-8, and with the same line ends on every system."""
    with atomic_file(path) as draft:
        draft.write_bytes(text.encode(errors="replace"))


def naming(path: str | os.PathLike[str], error: BaseException) -> OSError:
    """The error of a failed write, with the name that the user knows in place of a draft's or none."""
    if isinstance(error, OSError) and error.errno:
        return OSError(error.errno, error.strerror, os.fspath(path))
    return OSError(f"cannot write {path}: {error}")
