"""Holds what all converters share: progress, a lock, a disk space check and TFDS reading."""

import contextlib
import fcntl
import os
import shutil
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from algoperf.data.formats import tfds, tfrecord
from algoperf.errors import UsageError
from algoperf.storage.files import is_open_as

T = TypeVar("T")
# An Advance moves a progress bar on by a count.
Advance: TypeAlias = Callable[[int], None]
# A Meter starts a progress bar from a title, a total and the total's unit.
Meter: TypeAlias = Callable[[str, int | None, str], Advance]

_LOCK_FILE = ".lock"


def published_files() -> dict[str, Any]:
    """Returns the address, size and checksum of each published file, grouped by data set."""
    return tomllib.loads(Path(__file__).with_name("files.toml").read_text())


@contextlib.contextmanager
def locked(folder: Path, path: Path | None = None) -> Iterator[None]:
    """Keeps other commands from preparing a folder, or refuses if one is doing so.

    The lock is on the file `path`, or else on a hidden one in the folder. A kill releases it.
    """
    path = path or folder / _LOCK_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        take_lock(lock, path, folder)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def take_lock(lock: IO[Any], path: Path, output: Path) -> None:
    """Locks the file that is open from `path`, or refuses if another command prepares `output`."""
    is_free = True
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        is_free = False
    except OSError:
        pass  # Some network file systems have no locks.
    # A command deletes or renames the file as it ends, and a lock on that keeps nobody out.
    if not (is_free and is_open_as(lock.fileno(), path)):
        raise UsageError(f"Another command is preparing {output}. Wait for it to end.")


def require_unlocked(folder: Path) -> None:
    """Refuses if a command has locked a folder. A folder that does not exist is not created."""
    if (folder / _LOCK_FILE).exists():
        with locked(folder):
            pass


def require_room(needs: dict[Path, int]) -> None:
    """Refuses to go on unless each folder has room for the number of bytes given for it.

    The needs of folders that are on the same disk are added up.
    """
    disks: dict[int, tuple[Path, int]] = {}
    for folder, size in needs.items():
        ancestor = next(
            path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
        )
        disk = ancestor.stat().st_dev
        disks[disk] = ancestor, size + disks.get(disk, (ancestor, 0))[1]
    for ancestor, size in disks.values():
        if size > (free_bytes := shutil.disk_usage(ancestor).free):
            raise UsageError(
                f"This needs {size / 1e9:,.1f} GB on the disk of {ancestor}, which has "
                f"{free_bytes / 1e9:,.1f} GB free. Make room, or choose another folder."
            )


def size_of(folder: Path) -> int:
    """Returns the bytes in all files below a folder, such as those that an earlier try wrote."""
    walk = os.walk(folder)
    return sum(
        os.lstat(os.path.join(top, name)).st_size for top, _, names in walk for name in names
    )


def shard_files(dataset: tfds.TfdsDataset, split: str) -> dict[Path, int]:
    """Returns the path of each shard of a TFDS split, with the number of records in it."""
    dataset.shards(split)  # This raises an error if a shard is missing.
    return {
        Path(str(dataset.folder), name): count
        for name, count in zip(*dataset.splits[split], strict=True)
    }


def parse_shards(shards: Mapping[Path, int], parse: Callable[[tfrecord.Example], T]) -> list[T]:
    """Returns `parse(example)` for every record of the shards.

    If `parse` raises ValueError, the user is told which record of which shard is wrong.
    """
    examples = []
    for path, count in shards.items():
        place = ""
        try:
            for number, record in enumerate(tfrecord.records(path.read_bytes(), count)):
                place = f", record {number}"
                examples.append(parse(tfrecord.Example(record)))
        except ValueError as error:
            raise UsageError(f"{path}{place}: {error}. Restore it.") from None
    return examples
