"""The one way out: what an output may replace, who may read it, and that it appears whole or not at all."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from uuid import uuid4

from hierloss._tables.source import File

_OWNER = -1  # in place of a group: the owner alone


@dataclass(frozen=True)
class Origin:
    """The files that an output is made from, and who could read them at the time."""

    files: tuple[Path, ...] = ()
    file_groups: frozenset[int] = frozenset()  # those that a reader must be in; none if all may read
    folder_groups: frozenset[int] = frozenset()  # the same for the folders above the files

    def including(self, *sources: object, limits_readers: bool = True) -> "Origin":
        """With those `sources` that are files or folders. What comes through a pipe may be anything's."""
        given = [Path(x).expanduser() for x in sources if isinstance(x, str | os.PathLike)]
        tops = [path.resolve() for path in given if path.exists()]
        paths = [x for top in tops for x in (top, *top.glob("[!.]*"), *top.glob("[!.]*/**/*"))]
        if not limits_readers:
            return replace(self, files=(*self.files, *paths))
        own = _groups(paths) | {_OWNER for path in given if path.is_fifo()}
        above = _groups({folder for path in paths for folder in path.parents})
        return Origin((*self.files, *paths), self.file_groups | own, self.folder_groups | above)

    def restrict(self, path: Path) -> None:
        """Take from a file or a folder each permission that would let more people read it than these."""
        status, above = path.stat(), _groups(path.resolve().parents)
        is_shielded = _OWNER in above or above >= self.folder_groups  # by its own folders, as the files were
        if needed := self.file_groups if is_shielded else self.file_groups | self.folder_groups:
            taken = stat.S_IRWXO if needed == {status.st_gid} else stat.S_IRWXO | stat.S_IRWXG
            with suppress(PermissionError):  # as on a file system that has no permissions
                path.chmod(status.st_mode & ~taken)

    def make_folder(self, folder: Path) -> None:
        """A new one is restricted; one that is there stays as it is."""
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            self.restrict(folder)


def _groups(paths: Iterable[Path]) -> frozenset[int]:
    """The groups that one must be in to read these files, or to pass through these folders."""
    needed = set()
    for path in filter(Path.exists, paths):
        status, for_others = path.stat(), stat.S_IXOTH if path.is_dir() else stat.S_IROTH
        if not status.st_mode & for_others:
            needed.add(status.st_gid if status.st_mode & for_others << 3 else _OWNER)
    return frozenset(needed)


@dataclass(frozen=True)
class Output:
    """A file or a folder to write. `check` it before the work that fills it begins."""

    path: Path
    origin: Origin = Origin()

    def check(self, *, overwrite: bool, is_own: Callable[[Path], bool] | None = None) -> None:
        """Refuse to replace an input or a read-only file; and without `overwrite`, what `is_own` denies."""
        if not self.path.exists():
            return
        inputs = {x for file in self.origin.files if file.exists() for x in (file, *file.parents)}
        if any(map(self.path.samefile, inputs)):
            raise ValueError(f"{self.path} is the input or holds it; write somewhere else")
        if not (self.path.stat().st_mode & 0o222 and os.access(self.path, os.W_OK)):
            raise PermissionError(f"{self.path} is read-only; name another, or make it writable")
        if not (overwrite or (is_own and is_own(self.path))):
            other = (
                ", and is no earlier output of this kind"
                if is_own
                else ", and may hold coders' work or yours"
            )
            raise FileExistsError(
                f"{self.path} exists{other}; name another, or say to overwrite it (--overwrite; in Python, "
                "overwrite=True)"
            )

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty sibling to write to. It takes the file's place on success, and is removed on failure."""
        target = self.path.resolve()  # write through a link rather than over it
        draft = draft_of(target)
        try:
            draft.touch(target.stat().st_mode & 0o666 | 0o600 if target.exists() else 0o666)
            self.origin.including(target).restrict(draft)
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.replace(target)
        except OSError as error:
            raise self.failure(error) from error
        finally:
            draft.unlink(missing_ok=True)

    def write_text(self, text: str) -> None:
        """As UTF-8, and with the same line ends on every system."""
        with self.draft() as draft:
            draft.write_bytes(text.encode(errors="replace"))

    def failure(self, error: BaseException) -> OSError:
        """The error of a failed write, with the name that the user knows in place of a draft's or none."""
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, error.strerror, os.fspath(self.path))
        return OSError(f"cannot write {self.path}: {error}")


def draft_of(target: Path) -> Path:
    return target.with_name(f".{target.name[:40]}.{uuid4().hex[:8]}.part")


def output_file(
    file: File,
    origin: Origin,
    suffixes: Sequence[str],
    *,
    overwrite: bool,
    is_own: Callable[[Path], bool] | None = None,
) -> Output:
    """A file that the user named, checked. Its name must end in one of the `suffixes`, if there are any."""
    path = Path(file).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file in it")
    if suffixes and path.suffix.lower() not in suffixes:
        endings = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise ValueError(f"cannot tell a format from the name {str(path)!r}; end it in {endings}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {path.parent} to write {path.name} in; create it first")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"the folder {path.parent} cannot be written to; choose another")
    (output := Output(path, origin)).check(overwrite=overwrite, is_own=is_own)
    return output
