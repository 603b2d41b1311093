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


def published_files() -> dict[str, Any]:
    """The address, size and checksum of each published file, by data set."""
    return tomllib.loads(Path(__file__).with_name("files.toml").read_text())


def require_room(needs: dict[Path, int]) -> None:
    """Bytes by folder. Folders on one disk share its room."""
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
    """Of the files below it, which an earlier try has written."""
    walk = os.walk(folder)
    return sum(
        os.lstat(os.path.join(top, name)).st_size for top, _, names in walk for name in names
    )


def shard_files(dataset: tfds.TfdsDataset, split: str) -> dict[Path, int]:
    """With the number of records in each."""
    dataset.shards(split)  # Refuses a split that lacks any.
    return {
        Path(str(dataset.folder), name): count
        for name, count in zip(*dataset.splits[split], strict=True)
    }


def parse_shards(shards: Mapping[Path, int], parse: Callable[[tfrecord.Example], T]) -> list[T]:
    """`parse` raises ValueError for an example that is not as it must be."""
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
