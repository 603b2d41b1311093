"""Reads and writes a trial's checkpoint_<step> folders. docs/resume.md describes the format."""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.errors import require_format
from algoperf.records import eval_history
from algoperf.records.csv_writer import Row
from algoperf.storage.files import draft_of, sync

FORMAT_VERSION = 2  # In version 1, each manifest held all the eval rows so far.
MANIFEST = "checkpoint.json"


class DamagedError(Exception):
    """Says that a checkpoint is incomplete or corrupt, so that an older one has to be used."""

    pass


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Returns the content of a .npz file of the arrays. The same arrays give the same bytes."""
    file = io.BytesIO()
    np.savez(file, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def unpack(content: bytes) -> dict[str, np.ndarray]:
    """Returns the arrays of a .npz file. It refuses pickles, which could run code."""
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def file_name(part: str, rank: int) -> str:
    """Returns the name of a rank's file of one part, such as "model" or "state".

    A rank has a file of its own only if its content differs from rank 0's.
    """
    return f"{part}.rank_{rank}.npz" if rank else f"{part}.npz"


@dataclass(frozen=True)
class Checkpoint:
    """Describes a stored checkpoint, as its manifest does."""

    folder: Path
    files: dict[str, str]  # The SHA-256 of each file, by its name.
    progress: dict[str, Any]  # The plain data, such as the step and the clock's accounts.

    def read(self, part: str, rank: int) -> bytes:
        """Returns a rank's file of one part, or rank 0's if the rank has none of its own."""
        name = file_name(part, rank)
        return (self.folder / (name if name in self.files else file_name(part, 0))).read_bytes()

    def verify(self, fetch: Callable[[Path], None]) -> None:
        """Raises `DamagedError` unless every file is there, and has its checksum.

        `fetch` is called on each file first, to download it if it is in a bucket.
        """
        for name, checksum in self.files.items():
            path = self.folder / Path(name).name
            fetch(path)
            if not path.is_file():
                raise DamagedError(f"{name} is missing")
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                    raise DamagedError(f"{name} has the wrong checksum")


class Draft:
    """Collects the files and the progress of a checkpoint that is being written."""

    def __init__(self, folder: Path) -> None:
        self.progress: dict[str, Any] = {}
        self.files: dict[str, str] = {}
        self._folder = folder

    def add(self, name: str, content: bytes, checksum: str) -> None:
        self.files[name] = checksum
        _write(self._folder / name, content)


class Checkpoints:
    """Lists, writes, opens and removes the checkpoints in one trial's folder.

    `before_writing` is called before each new checkpoint, to see that the folder is still there.
    """

    def __init__(
        self, trial_folder: Path, before_writing: Callable[[], None] = lambda: None
    ) -> None:
        self._trial_folder = trial_folder
        self._before_writing = before_writing

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, the newest first."""
        names = os.listdir(self._trial_folder) if self._trial_folder.is_dir() else []
        matches = (re.fullmatch(r"checkpoint_([1-9]\d{0,17})", name) for name in names)
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def folder(self, step: int) -> Path:
        return self._trial_folder / f"checkpoint_{step}"

    @contextlib.contextmanager
    def writing(self, step: int) -> Iterator[Draft]:
        """Yields a draft, which becomes the step's checkpoint if the block ends without an error.

        The folder gets its name only when all of it is on the disk, so a kill leaves no half of
        one.
        """
        self._before_writing()
        folder = draft_of(self.folder(step))
        folder.mkdir()
        try:
            yield (draft := Draft(folder))
            fields = {"files": draft.files, "progress": draft.progress}
            manifest = {"format_version": FORMAT_VERSION, "sha256": _checksum(fields), **fields}
            _write(folder / MANIFEST, json.dumps(manifest).encode())
            sync(folder)
            folder.rename(self.folder(step))
            sync(self._trial_folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def open(self, step: int) -> Checkpoint:
        """Reads a checkpoint's manifest and evals, but no array. It may raise `DamagedError`."""
        path = self.folder(step) / MANIFEST
        try:
            manifest = json.loads(path.read_bytes())
            fields = {name: manifest[name] for name in ("files", "progress") if name in manifest}
            require_format(path, manifest["format_version"], FORMAT_VERSION)
            if manifest["sha256"] != _checksum(fields):
                raise ValueError("its checksum is wrong")
            if manifest["format_version"] > 1 and (logs := fields["progress"].get("logs")):
                logs["evals"] = self._eval_rows(logs["evals"])
            return Checkpoint(path.parent, **fields)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError(f"{MANIFEST} is missing") from None
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(f"{MANIFEST} cannot be read: {error}") from None

    def remove(self, step: int) -> None:
        """Deletes a checkpoint. It is renamed first, so that a kill leaves no half of one."""
        shutil.rmtree(self.folder(step).rename(draft_of(self.folder(step))))

    def set_aside(self, step: int) -> None:
        """Renames a damaged checkpoint, so that it is kept but never resumed from."""
        shutil.rmtree(
            new_path := self._trial_folder / f"unusable_checkpoint_{step}", ignore_errors=True
        )
        self.folder(step).rename(new_path)

    def _eval_rows(self, mark: Mapping[str, Any]) -> list[Row]:
        if (rows := eval_history.read_rows(self._trial_folder, mark)) is None:
            raise DamagedError(
                f"neither {eval_history.FILE_NAME} nor {eval_history.CSV_FILE} has its evals whole"
            )
        return rows


def _checksum(fields: Mapping[str, Any]) -> str:
    return sha256(json.dumps(fields).encode())


def _write(path: Path, content: bytes) -> None:
    """Writes a file, and waits until it is on the disk."""
    path.write_bytes(content)
    sync(path)
