"""Keeps a bucket's objects on local disk, up to a limit that all processes share."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from absl import logging

KEEP_FREE_BYTES = 1 << 30


class DiskCache:
    """When it is full it stops adding: on shuffled passes, evicting would gain nothing."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def find(self, key: str, size: int) -> Path | None:
        with contextlib.suppress(OSError):
            if (path := self._path(key)).stat().st_size == size:
                return path
        return None

    def add(self, key: str, content: bytes) -> Path | None:
        path = self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self._reserve(len(content)):
                return None
            with tempfile.TemporaryDirectory(dir=self._folder) as drafts:
                Path(drafts, "draft").write_bytes(content)
                Path(drafts, "draft").replace(path)
        except OSError as error:
            logging.log_first_n(logging.WARNING, "The disk cache takes no more: %s", 1, error)
            return None
        return path

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(os.fsencode(key)).hexdigest()
        return self._folder / digest[:2] / digest[2:40]

    def _reserve(self, size: int) -> bool:
        """A running count, under a lock, spares each process a walk over a million files."""
        with open(
            os.open(self._folder / "bytes_used", os.O_RDWR | os.O_CREAT, 0o666), "r+"
        ) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            text = file.read().strip()
            used = size + (int(text) if text.isdecimal() else self._measure_used_bytes())
            if (
                used > self._limit_bytes
                or shutil.disk_usage(self._folder).free < size + KEEP_FREE_BYTES
            ):
                return False
            file.seek(0)
            file.write(f"{used:20}")
            return True

    def _measure_used_bytes(self) -> int:
        return sum(path.stat().st_size for path in self._folder.glob("??/*"))
