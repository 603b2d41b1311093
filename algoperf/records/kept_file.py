"""Keeps a private copy of each file of a running trial, from which the file can be written again.

Editors and `sed -i` replace a file with a new one, after which appended rows would go nowhere.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from algoperf.storage.files import is_open_as, replacing_bytes

_MAX_BYTES_IN_MEMORY = 64 << 20
_BLOCK_BYTES = 1 << 20


class KeptFile:
    """Writes a file and a private copy of it, and restores the file if anyone else changes it.

    It does nothing until `adopt` or `start` is called. Any thread may call its methods.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._copy: IO[bytes] | None = None
        self._file: IO[bytes] | None = None  # It is open only if the file can be appended to.
        self._lock = threading.RLock()

    @property
    def is_started(self) -> bool:
        return self._file is not None

    def adopt(self) -> None:
        """Keeps the file as it is on the disk now. It cannot be appended to."""
        with self._lock, self.path.open("rb") as file:
            self._set_copy(iter(lambda: file.read(_BLOCK_BYTES), b""))

    def start(self, content: Iterable[bytes]) -> None:
        """Replaces the file in one step, and opens it for appending."""
        with self._lock:
            self._set_copy(content)
            self._write_out(reopens=True)

    def append(self, content: bytes) -> None:
        with self._lock:
            assert self._file is not None
            assert self._copy is not None
            self._file.write(content)
            self._file.flush()
            self.size += self._copy.write(content)

    def lines(self) -> Iterator[bytes]:
        """Yields the lines of the private copy, from which `start` can be given new content."""
        if self._copy is not None:
            self._copy.seek(0)
            yield from self._copy

    def sync(self) -> None:
        """Waits until all that was appended is on the disk."""
        with self._lock:
            if self._file is not None:
                os.fsync(self._file.fileno())

    def mend(self, *, is_thorough: bool) -> bool:
        """Writes the file again unless it is as it was written, and returns whether it had to.

        Unless `is_thorough`, only the first MiB is compared, so that a long log costs no more.
        """
        with self._lock:
            if self._copy is None:
                return False
            try:
                if self._is_intact(self._copy, self.size if is_thorough else 1):
                    return False
                self._write_out(reopens=self.is_started)
                return True
            finally:
                self._copy.seek(0, os.SEEK_END)

    def close(self) -> None:
        with self._lock:
            _close(self._file)
            _close(self._copy)
            self._file = self._copy = None

    def _is_intact(self, copy: IO[bytes], compared_bytes: int) -> bool:
        if self._file is not None and not is_open_as(self._file.fileno(), self.path):
            return False
        if not self.path.is_file() or self.path.stat().st_size != self.size:
            return False
        copy.seek(0)
        with self.path.open("rb") as file:
            blocks = range(0, compared_bytes, _BLOCK_BYTES)
            return all(file.read(_BLOCK_BYTES) == copy.read(_BLOCK_BYTES) for _ in blocks)

    def _set_copy(self, content: Iterable[bytes]) -> None:
        copy = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        size = sum(map(copy.write, content))
        _close(self._copy)
        self._copy, self.size = copy, size

    def _write_out(self, *, reopens: bool) -> None:
        assert self._copy is not None
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing_bytes(self.path) as draft:
            self._copy.seek(0)
            shutil.copyfileobj(self._copy, draft)
        if reopens:
            old_file, self._file = self._file, self.path.open("ab")
            _close(old_file)


def _close(file: IO[bytes] | None) -> None:
    if file is not None:
        with contextlib.suppress(OSError):  # A full disk was reported by the write.
            file.close()
