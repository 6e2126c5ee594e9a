"""A frozen model's vectors on disk, so that no text is embedded twice."""

import os
import sqlite3
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import blake2b
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

# The times have a table of their own, so that noting a use does not write the vector again.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB);
CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_time ON uses (time);
"""
_SIZE = """
SELECT page_size * (page_count - freelist_count)
FROM pragma_page_size, pragma_page_count, pragma_freelist_count
"""
_OLDEST = "SELECT key FROM uses ORDER BY time LIMIT 256"


class VectorCache:
    """Vectors by a hash of their model and their input, in one SQLite file that runs can share.

    Past its size, the vectors that have gone unused the longest are dropped. If the file cannot be used,
    there is one warning and the run goes on without it.

    Args:
        folder: Where the file is; by default HIERLOSS_CACHE or else the user's cache folder.
        gigabytes: The most that it may take.
        model: A digest of the model whose vectors are read and written.
    """

    def __init__(self, folder: str | PathLike[str] | None, gigabytes: float, model: bytes) -> None:
        folder = folder or os.environ.get("HIERLOSS_CACHE") or user_cache_path("hierloss", appauthor=False)
        self.file = Path(folder).expanduser() / "vectors.sqlite"
        self.size, self._model, self._usable = int(gigabytes * 1e9), model, True

    def read(self, inputs: Sequence[bytes], vectors: Tensor) -> Tensor:
        """Fill in the rows of `vectors` whose input is known, and return the mask of those."""
        found, values, now = np.zeros(len(inputs), bool), vectors.numpy(), time.time()
        keys = self._keys(inputs)
        if self._usable:
            with self._optional(), self._transaction() as database:
                for row, key in enumerate(keys):
                    hit = database.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone()
                    if hit and isinstance(hit[0], bytes) and hit[0] == _sealed(key, vector := hit[0][:-4]):
                        values[row], found[row] = np.frombuffer(vector, "<f4"), True
                used = ((now, keys[row]) for row in np.flatnonzero(found))
                database.executemany("UPDATE uses SET time = ? WHERE key = ?", used)
        return torch.from_numpy(found)

    def write(self, inputs: Sequence[bytes], vectors: Tensor) -> None:
        keys, now = self._keys(inputs), time.time()
        if self._usable:
            with self._optional(), self._transaction() as database:
                rows = zip(keys, map(_sealed, keys, map(bytes, vectors.numpy().astype("<f4"))), strict=True)
                database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
                database.executemany("REPLACE INTO uses VALUES (?, ?)", ((key, now) for key in keys))
                while database.execute(_SIZE).fetchone()[0] > self.size and (
                    old := list(database.execute(_OLDEST))
                ):
                    for table in ("vectors", "uses"):
                        database.executemany(f"DELETE FROM {table} WHERE key = ?", old)

    def _keys(self, inputs: Sequence[bytes]) -> list[bytes]:
        return [blake2b(row, key=self._model, digest_size=16).digest() for row in inputs]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self.file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.file.touch(0o600)  # a vector tells much of its text
        with closing(sqlite3.connect(self.file, timeout=60)) as database, database:
            database.executescript(_SCHEMA)
            yield database

    @contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._usable = False
            warnings.warn(
                f"going on without the cache {self.file} ({error}); delete it or set another cache_dir",
                stacklevel=1,
            )


def _sealed(key: bytes, vector: bytes) -> bytes:
    """With a checksum, so that a vector that was damaged on disk is embedded again."""
    return vector + zlib.crc32(key + vector).to_bytes(4)
