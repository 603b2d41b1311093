"""Keeps a bucket's objects on local disk, up to a limit that all processes share."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from absl import logging

from algoperf.storage.files import remove_abandoned

KEEP_FREE_BYTES = 1 << 30

_BLOCK_BYTES = 8 << 20
_CHECKSUM_BYTES = 4
_DRAFT_PREFIX = "tmp"


class DiskCache:
    """A folder of downloaded objects, each in a file that is named by a hash of its key.

    Beside each file lies its checksum, which is compared whenever the object is asked for. A small
    object is then handed out as the bytes that were checked, and a large one as its path.

    Once it is full, it adds nothing more. Every epoch reads all the data in a new order, so
    evicting old files would not raise the hit rate.
    """

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._folder = folder
        self._limit_bytes = limit_bytes

    def find(self, key: str, size: int) -> bytes | Path | None:
        """Returns the cached object for a key, or None if there is none or it is damaged."""
        path = self._path(key)
        with contextlib.suppress(OSError), path.open("rb") as file:
            expected_checksum = _checksum_file(path).read_bytes()
            crc, content = zlib.crc32(os.fsencode(key)), b""
            while block := file.read(min(size + 1, _BLOCK_BYTES)):
                crc, content = zlib.crc32(block, crc), block
            if file.tell() == size and crc.to_bytes(_CHECKSUM_BYTES) == expected_checksum:
                return content if len(content) == size else path
            message = "Damaged objects in the disk cache in %s are downloaded again, such as %s."
            logging.log_first_n(logging.WARNING, message, 1, self._folder, key)
        return None

    def add(self, key: str, blocks: Iterable[bytes], size: int) -> Path | None:
        """Stores an object if there is room, over any damaged copy.

        Returns its path if it was stored and is large, so that the caller can drop its own copy.
        """
        path, crc = self._path(key), zlib.crc32(os.fsencode(key))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned(self._folder, f"{_DRAFT_PREFIX}*")
            if not (path.exists() or self._reserve(size + _CHECKSUM_BYTES)):
                return None
            with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=self._folder) as drafts:
                with (draft := Path(drafts, "draft")).open("wb") as file:
                    for block in blocks:
                        crc = zlib.crc32(block, crc)
                        file.write(block)
                draft.replace(path)
                draft.write_bytes(crc.to_bytes(_CHECKSUM_BYTES))
                draft.replace(_checksum_file(path))
        except OSError as error:
            message = (
                "An object cannot be added to the disk cache in %s (%s), so it will be downloaded "
                "again when it is next needed. --cache_dir chooses another folder."
            )
            logging.log_first_n(logging.WARNING, message, 1, self._folder, error)
            return None
        return path if size > _BLOCK_BYTES else None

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


def _checksum_file(path: Path) -> Path:
    return path.with_suffix(".crc32")
