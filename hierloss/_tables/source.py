"""A file's content, unpacked within limits, and what sort of thing it is. The suffix plays no part.

Environment variables raise the limits on what a small file may unpack to.
"""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, Literal

import chardet
import pyarrow as pa

from hierloss._tables.spelling import quote_all

MAX_CELL = 1_000_000  # characters
File = str | os.PathLike[str]
Row = tuple[int, list[str]]  # a line number and its cells
DAMAGED = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, lzma.LZMAError, zlib.error)
_ENCODINGS = [  # Unicode, and what Excel writes in most of the world
    *["utf-8", "utf-8-sig", "utf-16", "mac-roman", "cp932", "cp949", "gb18030", "big5hkscs"],
    *[f"cp{page}" for page in range(1250, 1258)],
]


def check_size(file: Path, size: int) -> None:
    """Refuse a file that unpacks to `size` bytes, if that is past the limit."""
    if size > 1e9 * (limit := _limit("HIERLOSS_MAX_UNPACKED_GB", 1)):
        raise ValueError(
            f"{file} unpacks to more than the limit of {limit:g} GB; if it is meant to, raise the limit "
            "with the environment variable HIERLOSS_MAX_UNPACKED_GB"
        )


def check_cells(file: Path, cells: int, *, last: str = "") -> None:
    """Refuse a file of too many cells. `last` names the far corner of the sheet that passed the limit."""
    if cells > (limit := _limit("HIERLOSS_MAX_CELLS", 20e6)):
        stray = f"remove any stray cell (a sheet reaches to {last}), or " if last else ""
        raise ValueError(
            f"{file} spans more than the limit of {limit:,.0f} cells; {stray}raise the limit with the "
            "environment variable HIERLOSS_MAX_CELLS"
        )


def long_cell(file: Path | str, line: int) -> ValueError:
    return ValueError(
        f"{file}, line {line}: a cell is longer than the limit of {MAX_CELL:,} characters; "
        "shorten it, or look for a quote that is never closed"
    )


def _limit(variable: str, default: float) -> float:
    try:
        return float(os.environ.get(variable) or default)
    except ValueError:
        raise ValueError(f"{variable} is {os.environ[variable]!r}; set it to a number") from None


class Source:
    """The bytes of a file, out of gzip, bzip2, xz, Zstandard or a zip archive of one file.

    They are read anew each time, so that none need be held. `encoding` is guessed unless it is given.
    """

    def __init__(self, file: File, encoding: str | None = None) -> None:
        self.file, self._given_encoding = Path(file).expanduser(), encoding
        self._piped = None if self.file.is_file() else self.file.read_bytes()
        with self._raw() as raw:
            try:
                stream = self._unpacked(raw)
                self._is_packed, self._start, size = stream is not raw, stream.read(8), 0
                for block in iter(partial(stream.read, 2**22), b"") if self._is_packed else ():
                    check_size(self.file, size := size + len(block))
            except DAMAGED as error:
                raise ValueError(f"{self.file} cannot be unpacked: {error}") from None

    @property
    def format(self) -> Literal["workbook", "parquet", "npy", "text"]:
        if self._start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return "workbook"
        if self._start.startswith(b"PAR1\x15"):
            return "parquet"
        return "npy" if self._start.startswith(b"\x93NUMPY") else "text"

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """The content, for a reader that seeks in it."""
        with self._raw() as raw:
            yield io.BytesIO(self._unpacked(raw).read()) if self._is_packed else raw

    def lines(self, longest: int = -1) -> Iterator[str]:
        """The text, with its line ends as they are. It ends with any line that is cut at `longest`."""
        try:
            with self._text("strict") as text:
                for each in iter(partial(text.readline, longest), ""):
                    yield each
                    if len(each) == longest:
                        return
        except UnicodeError:
            raise self._not_text(self.encoding) from None

    @cached_property
    def head(self) -> list[str]:
        """The first lines of the text."""
        lines = list(islice(self.lines(2 * MAX_CELL), 300))
        if nul := next((at for at, line in enumerate(lines, 1) if "\0" in line), None):
            raise ValueError(
                f"{self.file}, line {nul}: this is not text, as it holds a NUL; save it as UTF-8"
            )
        if lines and lines[0].startswith("```"):
            raise ValueError(f"{self.file}, line 1: it is wrapped in Markdown's ```; remove those lines")
        if not any(line.strip() for line in lines):
            raise ValueError(f"{self.file} is empty")
        return lines

    @cached_property
    def encoding(self) -> str:
        """The name of the text's encoding."""
        if self._given_encoding:
            return self._given_encoding
        with self._text("strict", "latin-1") as text:  # lines in ASCII tell nothing but, a few, the language
            lines = iter(partial(text.readline, 2**14), "")
            first = list(islice(lines, 3))
            others = list(islice((line for line in chain(first, lines) if not line.isascii()), 2000))
        sample = "".join([*others, *filter(str.isascii, first if others else ())]).encode("latin-1")
        guess = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)["encoding"]
        if guess is None:
            raise ValueError(f"{self.file} is not text; save it as UTF-8")
        as_utf8 = sample.decode(errors="replace")
        if not guess.startswith("utf") and 2 * as_utf8.count("\ufffd") <= sum(x > "\x7f" for x in as_utf8):
            raise self._not_text("utf-8", guess)  # most of it is, and the guess would garble that
        return guess

    def _not_text(self, encoding: str, other: str = "NAME") -> ValueError:
        with self._text("replace", encoding) as text:
            line = next((at for at, line in enumerate(text, 1) if "\ufffd" in line), 1)
        return ValueError(
            f"{self.file}, line {line}: this line is not text in {encoding}; correct it, save the file as "
            f"UTF-8, or name another encoding (--encoding {other}; in a run, data.encoding=)"
        )

    @contextmanager
    def _text(self, errors: str, encoding: str | None = None) -> Iterator[IO[str]]:
        name = codecs.lookup(encoding or self.encoding).name.replace("utf-8-sig", "utf-8")
        with self._raw() as raw:
            yield io.TextIOWrapper(self._unpacked(raw), name.replace("utf-8", "utf-8-sig"), errors, "")

    def _raw(self) -> IO[bytes]:
        return self.file.open("rb") if self._piped is None else io.BytesIO(self._piped)

    def _unpacked(self, raw: IO[bytes]) -> Any:
        start = raw.read(10)
        if start.startswith(b"PK\x03\x04"):
            archive = zipfile.ZipFile(raw)
            names = [name for name in archive.namelist() if not name.endswith("/")]
            names = [name for name in names if not name.startswith("__MACOSX/")]
            if len(names) == 1:
                return archive.open(names[0])
            if not {"[Content_Types].xml", "content.xml"} & set(names):  # which workbooks hold
                raise zipfile.BadZipFile(f"it holds {quote_all(names) or 'nothing'}; give one file")
        raw.seek(0)
        if start.startswith(b"\x1f\x8b"):
            return gzip.open(raw)
        if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
            return bz2.open(raw)
        if start.startswith(b"\xfd7zXZ"):
            return lzma.open(raw)
        return pa.CompressedInputStream(raw, "zstd") if start.startswith(b"\x28\xb5\x2f\xfd") else raw
