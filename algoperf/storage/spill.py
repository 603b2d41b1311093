"""Keeps large downloads in temporary files, so that reading ahead takes disk and not memory."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import psutil
from absl import logging

from algoperf.storage.disk_cache import KEEP_FREE_BYTES

_BLOCK_BYTES = 8 << 20
_IN_MEMORY = ("tmpfs", "ramfs")


class SpillFile:
    """A download's content in a file, which can be sliced as `bytes` can.

    The file has no name. It goes when the last reference to it does, and even a process that is
    killed leaves nothing behind. A disk that is nearly full raises `OSError`.
    """

    def __init__(self, folder: Path, size: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder, self._size = folder, size
        self._require_room(size)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        starts = range(start, stop, 1 << 30)  # One read gives at most 2 GiB.
        return b"".join(os.pread(self.fileno(), min(stop - at, 1 << 30), at) for at in starts)

    def fileno(self) -> int:
        return self._file.fileno()

    def blocks(self) -> Iterator[bytes]:
        return (self[start : start + _BLOCK_BYTES] for start in range(0, len(self), _BLOCK_BYTES))

    def write_at(self, offset: int, content: bytes) -> None:
        self._require_room(len(content))
        if os.pwrite(self.fileno(), content, offset) < len(content):
            raise OSError("the disk is full")

    def _require_room(self, size: int) -> None:
        if shutil.disk_usage(self._folder).free < size + KEEP_FREE_BYTES:
            raise OSError("the disk is nearly full")


def warn_if_in_memory(folder: Path) -> None:
    """Warns if files in this folder take memory, which defeats the purpose of spilling to it."""
    mounts = psutil.disk_partitions(all=True)
    kinds = {Path(mount.mountpoint): mount.fstype for mount in mounts}
    folder = folder.resolve()
    if next((kinds[p] for p in (folder, *folder.parents) if p in kinds), None) in _IN_MEMORY:
        logging.warning(
            "%s is a RAM disk, so the files that are read ahead from the bucket take memory: up to "
            "20 GB for ImageNet. To avoid that, give a --cache_dir on a local disk.",
            folder,
        )
