"""What long jobs share: progress, a check for room, and files that appear only when whole."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from algoperf.errors import UsageError

Advance: TypeAlias = Callable[[int], None]
Meter: TypeAlias = Callable[[str, int | None, str], Advance]  # From a title, a total and its unit.


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[BinaryIO]:
    """The draft has a fixed name, so that one left by a kill is used again, and not left behind."""
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
