"""Where a launch keeps its trials, and how it keeps other launches out of them."""

import errno
import fcntl
import os
import time
from pathlib import Path

from absl import logging

from algoperf.errors import UsageError, require_writable
from algoperf.records.folders import WorkloadFolder

_LOCK_FILE = ".lock"
_LOCK_WAIT_SEC = 2  # A process that has just been killed may hold its locks a moment longer.


class LocalStore:
    """A folder on a disk. `trials` are the numbers that the launch runs."""

    def __init__(self, path: Path, trials: range) -> None:
        self.folder = WorkloadFolder(path)
        self.place = str(path)  # As the user knows it.
        self._trials = trials
        self._lock: int | None = None

    def name_of(self, number: int) -> str:
        return f"{self.place}/trial_{number}"

    def validate(self) -> None:
        """Makes `folder` fit to read, and changes nothing."""
        require_writable(self.folder.path, "--experiment_dir")
        if (self.folder.path / _LOCK_FILE).exists():
            self.lock()
            self.close()

    def lock(self) -> None:
        """Until `close`, or the death of this process."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(self.folder.path / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_WAIT_SEC
        while not self._try_lock(self._lock):
            if time.monotonic() > deadline:
                self.close()
                raise self._taken()
            time.sleep(0.1)

    def fetch(self, path: Path) -> None:
        """Makes a checkpoint's file fit to read."""

    def sync(self, *, must: bool = False) -> None:
        """Makes what has been written outlast this machine, where that takes more."""

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _try_lock(self, file: int) -> bool:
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

    def _taken(self) -> UsageError:
        return UsageError(
            f"Another launch is running some of the same trials in {self.place}. Let it end, or "
            "give this one its own --experiment_name, or its own --hparam_start_index and "
            "--hparam_end_index."
        )
