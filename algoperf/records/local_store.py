"""Keeps a launch's trials in a folder on a disk, and keeps other launches out of them."""

import errno
import fcntl
import os
import time
from pathlib import Path

from absl import logging

from algoperf.errors import UsageError, require_writable
from algoperf.records.folders import WorkloadFolder
from algoperf.storage.files import is_open_as

_LOCK_FILE = ".lock"
_LOCK_WAIT_SEC = 2  # A process that has just been killed may hold its locks a moment longer.


class RecordsLostError(OSError):
    """Says that records were removed during a launch, and that it cannot write them again."""

    @classmethod
    def taken_over(cls, place: object) -> "RecordsLostError":
        return cls(
            f"{place} was removed or renamed while this launch ran, and another launch has since "
            "taken it over. This one stops, and writes no more."
        )


class LocalStore:
    """Locks and looks after a workload's folder on a disk. `BucketStore` does so for a bucket.

    `trials` are the numbers of the trials that this launch runs.
    """

    def __init__(self, path: Path, trials: range) -> None:
        self.folder = WorkloadFolder(path)
        self.place = str(path)  # The path or URL that messages show.
        self._trials = trials
        self._lock: int | None = None

    @property
    def late_bytes(self) -> int:
        """Counts the bytes that were uploaded beside training. On a disk there are none."""
        return 0

    def name_of(self, number: int) -> str:
        """Returns the path or URL by which messages call a trial."""
        return f"{self.place}/trial_{number}"

    def validate(self) -> None:
        """Refuses a folder that cannot be written, or whose trials another launch has locked.

        Afterwards `folder` can be read. Nothing in it is changed.
        """
        require_writable(self.folder.path, "--experiment_dir")
        if (self.folder.path / _LOCK_FILE).exists():
            self.lock()
            self.close()

    def lock(self) -> None:
        """Locks this launch's trials until `close` is called or the process dies."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.folder.path / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_WAIT_SEC
        while not self._try_lock(self._lock):
            if time.monotonic() > deadline:
                self.close()
                raise self._already_locked_error()
            time.sleep(0.1)

    def renew_lock(self) -> bool:
        """Takes the lock again if it has gone with its folder, and returns whether it had.

        Another launch may have run in the meantime. If one still does, this raises an error.
        """
        if self._lock is not None and is_open_as(self._lock, self.folder.path / _LOCK_FILE):
            return False
        self.close()
        try:
            self.lock()
        except UsageError:
            raise RecordsLostError.taken_over(self.place) from None
        return True

    def fetch(self, path: Path) -> None:
        """Does nothing, since a checkpoint's file is on the disk already. A bucket downloads it."""

    def sync(self, *, must: bool = False) -> None:
        """Does nothing, since the files are where they belong already. A bucket uploads them.

        With `must`, a failure to do so is an error, and otherwise only a warning.
        """

    def sync_in_a_hurry(self) -> None:
        """Does nothing. A bucket uploads what it can, for a launch that is ending with an error."""

    def close(self) -> None:
        """Releases the lock, if it is held."""
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _try_lock(self, file: int) -> bool:
        """Returns whether the trials are ours now. Without file locks, it warns and says yes."""
        try:  # Byte i stands for trial i, so that slices of a search can run side by side.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, len(self._trials), self._trials[0])
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            message = (
                "%s has no file locks (%s): do not resume or overwrite a trial that is running."
            )
            logging.log_first_n(logging.WARNING, message, 1, self.place, error.strerror)
        return True

    def _already_locked_error(self) -> UsageError:
        """Returns the error for trials that another launch has locked."""
        return UsageError(
            f"Another launch is running some of the same trials in {self.place}. Let it end, or "
            "give this one its own --experiment_name, or its own --hparam_start_index and "
            "--hparam_end_index."
        )
