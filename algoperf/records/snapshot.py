"""Captures a working folder at one moment, so that it can be uploaded while training changes it."""

import contextlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, TypeAlias

from algoperf.records import checkpoints, summary
from algoperf.records.folders import FIRST_FILE

Stamp: TypeAlias = tuple[int, int]  # A file's size and modification time.

_MAX_COPIED_BYTES = 1 << 20
_CHECKPOINT_STEP = re.compile(r"checkpoint_(\d+)/")
# Of W&B's folder, only the run's id and the data of offline runs exist nowhere else.
_LOCAL_ONLY = re.compile(r"(^|/)(\.|wandb/(?!run_id$|offline-run-[^/]+/(files/|[^/]+$)))")


class Snapshot:
    """The names in a folder, and the content of each file whose stamp is not in `uploaded`.

    Small files are copied, and large ones are held open. The harness only appends to a file,
    replaces it or deletes it, and none of those changes the bytes that were captured.
    """

    def __init__(self, root: Path, uploaded: Mapping[str, Stamp | None]) -> None:
        self.names: set[str] = set()  # Of files and of folders.
        self.changed: dict[str, tuple[Stamp, BinaryIO]] = {}  # In the order in which to upload.
        paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
        for name in sorted(paths, key=upload_order):
            self.names.add(name)
            if _LOCAL_ONLY.search(name) or not paths[name].is_file():
                continue
            with contextlib.suppress(FileNotFoundError):  # An upload may just have deleted it.
                if stamp_of(paths[name]) != uploaded.get(name):
                    self.changed[name] = capture(paths[name])

    def close(self) -> None:
        for _, file in self.changed.values():
            file.close()


def capture(path: Path) -> tuple[Stamp, BinaryIO]:
    """Returns a file's stamp and content, which match even if another thread replaces the file."""
    file = path.open("rb")
    status = os.fstat(file.fileno())
    stamp = status.st_size, status.st_mtime_ns
    if status.st_size > _MAX_COPIED_BYTES:
        return stamp, file
    with file:
        return stamp, io.BytesIO(file.read())


def stamp_of(path: Path) -> Stamp | None:
    """Returns a file's size and modification time, or None if it is missing."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def upload_order(name: str) -> tuple[bool, bool, bool, int, bool]:
    """Returns a sort key that puts manifests and summaries after the files they describe.

    So a kill in the middle of an upload never leaves a claim that missing files are complete. Of
    several checkpoints the newest goes first, since a resume would use that one.
    """
    file_name, step = name.rpartition("/")[2], _CHECKPOINT_STEP.search(name)
    return (
        file_name != FIRST_FILE,
        file_name == summary.FILE_NAME,
        step is not None,
        -int(step[1]) if step else 0,
        file_name == checkpoints.MANIFEST,
    )
