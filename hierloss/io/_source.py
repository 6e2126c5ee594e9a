"""A file's content, unpacked, and what sort of thing it is. The suffix plays no part."""

import bz2
import gzip
import io
import lzma
import math
import os
import zipfile
import zlib
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Literal

import charset_normalizer
import pyarrow as pa

from hierloss.io._spelling import quote_all

File = str | os.PathLike[str]
Row = tuple[int, list[str]]  # a line number and its cells
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class Source:
    """The bytes of a file, out of gzip, bzip2, xz, Zstandard or a zip archive of one file."""

    def __init__(self, file: File) -> None:
        self.file = Path(file).expanduser()
        packed = self.file.read_bytes()
        try:
            self.data = _unpack(packed)
        except (
            OSError,
            EOFError,
            RuntimeError,
            ValueError,
            zipfile.BadZipFile,
            lzma.LZMAError,
            zlib.error,
        ) as error:
            raise ValueError(f"{self.file} cannot be unpacked: {error}") from None

    @property
    def format(self) -> Literal["workbook", "parquet", "npy", "text"]:
        if self.data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return "workbook"
        if self.data.startswith(b"PAR1\x15"):
            return "parquet"
        return "npy" if self.data.startswith(b"\x93NUMPY") else "text"

    def open(self) -> io.TextIOWrapper:
        """The text, to be read line by line with its line ends as they are."""
        return io.TextIOWrapper(io.BytesIO(self.data), self._encoding, newline="")

    @cached_property
    def head(self) -> list[str]:
        """The first lines of the text."""
        lines = list(islice(self.open(), 300))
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
    def _encoding(self) -> str:
        # With no threshold every encoding that decodes is a match: odd text is still the user's text.
        matches = charset_normalizer.from_bytes(
            self.data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        if not matches:
            raise ValueError(f"{self.file} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
        encoding = min((match.encoding for match in matches), key=_ENCODINGS.index)
        return "utf_8_sig" if encoding == "utf_8" else encoding


def _unpack(data: bytes) -> bytes:
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    if data.startswith(b"BZh") and data[4:10] == b"1AY&SY":
        return bz2.decompress(data)
    if data.startswith(b"\xfd7zXZ"):
        return lzma.decompress(data)
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        return pa.CompressedInputStream(pa.BufferReader(data), "zstd").read()
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
            names = [name for name in names if not name.startswith("__MACOSX/")]
            if len(names) == 1:
                return archive.read(names[0])
            if not {"[Content_Types].xml", "content.xml"} & set(names):  # which workbooks hold
                raise ValueError(f"it holds {quote_all(names) or 'nothing'}; give one file")
    return data
