"""Makes the local folder through which a launch writes to a bucket, and limits its size."""

import contextlib
import fcntl
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from absl import logging

from algoperf.records.checkpoints import MANIFEST, Checkpoints
from algoperf.records.snapshot import stamp_of

IN_USE_FILE = ".in_use"
# So many checkpoints may await their upload. The newest always may, whatever its size.
_MAX_UNSENT_COUNT, _MAX_UNSENT_BYTES = 8, 2 << 30


def drop_backlog(checkpoints: Checkpoints, is_uploaded: Callable[[Path], bool]) -> None:
    """Deletes the older checkpoints that await their upload, so that they cannot fill the disk."""
    count = total_bytes = 0
    for step in checkpoints.steps():
        folder = checkpoints.folder(step)
        if is_uploaded(folder / MANIFEST) or not (folder / MANIFEST).exists():
            continue
        count += 1
        total_bytes += sum(size for size, _ in filter(None, map(stamp_of, folder.iterdir())))
        if count > _MAX_UNSENT_COUNT or (count > 1 and total_bytes > _MAX_UNSENT_BYTES):
            checkpoints.remove(step)
            message = "The bucket is behind, so older checkpoints such as %s are dropped unsent."
            logging.log_every_n_seconds(logging.WARNING, message, 60, folder.name)


def create(scratch: Path) -> tuple[Path, contextlib.ExitStack]:
    """Makes a working folder, and returns it with a lock that marks it as in use.

    It first deletes every unlocked working folder, since those were left by killed launches.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    for folder in scratch.glob("launch_*"):
        with contextlib.suppress(OSError), _locked(folder):
            shutil.rmtree(folder)
    folder = Path(tempfile.mkdtemp(prefix=".", dir=scratch))
    lock = mark_in_use(folder)
    return folder.rename(scratch / f"launch_{folder.name[1:]}"), lock


def mark_in_use(folder: Path) -> contextlib.ExitStack:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / IN_USE_FILE).touch()
    return _locked(folder)


def _locked(folder: Path) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((folder / IN_USE_FILE).open("r+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return stack.pop_all()
