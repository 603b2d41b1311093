"""What long jobs share: progress, a check for room, and reading records."""

import os
import shutil
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from algoperf.data.formats import tfds, tfrecord
from algoperf.errors import UsageError

T = TypeVar("T")
Advance: TypeAlias = Callable[[int], None]
Meter: TypeAlias = Callable[[str, int | None, str], Advance]  # From a title, a total and its unit.


def published() -> dict[str, Any]:
    """The address, size and checksum of each published file, by data set."""
    return tomllib.loads(Path(__file__).with_name("files.toml").read_text())


def require_room(needs: dict[Path, int]) -> None:
    """Bytes by folder. Folders on one disk share its room."""
    disks: dict[int, tuple[Path, int]] = {}
    for folder, size in needs.items():
        existing = next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())
        disk = existing.stat().st_dev
        disks[disk] = existing, size + disks.get(disk, (existing, 0))[1]
    for existing, size in disks.values():
        if size > (free := shutil.disk_usage(existing).free):
            raise UsageError(
                f"This needs {size / 1e9:,.1f} GB on the disk of {existing}, which has "
                f"{free / 1e9:,.1f} GB free. Make room, or choose another folder."
            )


def size_of(folder: Path) -> int:
    """Of the files below it, which an earlier try has written."""
    walk = os.walk(folder)
    return sum(
        os.lstat(os.path.join(top, name)).st_size for top, _, names in walk for name in names
    )


def shard_files(dataset: tfds.TfdsDataset, split: str) -> dict[Path, int]:
    """With the number of records in each."""
    dataset.shards(split)  # Refuses a split that lacks any.
    return {Path(str(dataset.folder), n): c for n, c in zip(*dataset.splits[split], strict=True)}


def parsed(shards: Mapping[Path, int], parse: Callable[[tfrecord.Example], T]) -> list[T]:
    """`parse` raises ValueError for an example that is not as it must be."""
    found = []
    for path, count in shards.items():
        place = ""
        try:
            for number, record in enumerate(tfrecord.records(path.read_bytes(), count)):
                place = f", record {number}"
                found.append(parse(tfrecord.Example(record)))
        except ValueError as error:
            raise UsageError(f"{path}{place}: {error}. Restore it.") from None
    return found
