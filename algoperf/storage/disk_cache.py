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
    """A folder of downloaded objects, each in a file that is named by a hash of its key.

    Once it is full, it adds nothing more. Every epoch reads all the data in a new order, so
    evicting old files would not raise the hit rate.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def find(self, key: str, size: int) -> Path | None:
        """Returns the cached file for a key, or None if there is none of the right size."""
        with contextlib.suppress(OSError):
            if (path := self._path(key)).stat().st_size == size:
                return path
        return None

    def add(self, key: str, content: bytes) -> Path | None:
        """Writes `content` to the cache and returns its file, or None if it cannot be stored."""
        path = self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self._reserve(len(content)):
                return None
            with tempfile.TemporaryDirectory(dir=self._folder) as drafts:
                Path(drafts, "draft").write_bytes(content)
                Path(drafts, "draft").replace(path)
        except OSError as error:
            message = (
                "An object cannot be added to the disk cache in %s (%s), so it will be downloaded "
                "again when it is next needed. --cache_dir chooses another folder."
            )
            logging.log_first_n(logging.WARNING, message, 1, self._folder, error)
            return None
        return path

    def _path(self, key: str) -> Path:
        digest = hashlib.sha256(os.fsencode(key)).hexdigest()
        return self._folder / digest[:2] / digest[2:40]

    def _reserve(self, size: int) -> bool:
        """Counts `size` more bytes as used, and returns False if there is no room for them.

        The total is kept in a locked file, so that no process has to measure a million files.
        """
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
