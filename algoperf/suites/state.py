"""_suite/suite.json: what was asked for, and where each job was sent."""

import contextlib
import errno
import fcntl
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError, did_you_mean_path, require_format
from algoperf.storage import client
from algoperf.storage.files import replacing, to_json
from algoperf.storage.objects import Objects
from algoperf.suites.executors import make_executor
from algoperf.suites.executors.base import Executor, JobState
from algoperf.suites.options import SuiteOptions

FORMAT_VERSION = 1
FOLDER = "_suite"

_FILE, _CANCELLED = "suite.json", "cancelled"


@dataclass(kw_only=True)
class JobRecord:
    """About one job."""

    flags: dict[str, Any]  # As resolved, with the seed.
    command: str
    setup: dict[str, Any]  # Its devices, cores and environment variables.
    handle: str | None = None  # The executor's name for it, from its start until it is seen to end.
    launches: int = 0
    log: str | None = None
    failure: str | None = None


@dataclass(kw_only=True)
class SuiteState:
    experiment_dir: Path | str
    suite: str = ""
    options: SuiteOptions = field(default_factory=SuiteOptions)
    notes: dict[str, JobRecord] = field(default_factory=dict)

    @classmethod
    def read(cls, experiment_dir: Path | str, *, must_exist: bool = False) -> "SuiteState":
        journal = cls(experiment_dir=experiment_dir)
        if (content := journal._read(_FILE)) is None:
            if must_exist:
                hint = (
                    "" if client.is_url(experiment_dir) else did_you_mean_path(Path(experiment_dir))
                )
                raise UsageError(f"No suite has been started in {experiment_dir}.{hint}")
            return journal
        path = f"{experiment_dir}/{FOLDER}/{_FILE}"
        try:
            fields = json.loads(content)
            require_format(path, fields["format_version"], FORMAT_VERSION)
            journal.suite, journal.options = fields["suite"], SuiteOptions(**fields["options"])
            journal.notes = {name: JobRecord(**note) for name, note in fields["jobs"].items()}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(
                f"{path} is damaged ({error!r}). Once no job runs, delete it: no result is in it."
            ) from None
        return journal

    @property
    def handles(self) -> dict[str, str]:
        return {name: note.handle for name, note in self.notes.items() if note.handle}

    def states(self, executor: Executor | None = None) -> dict[str, JobState]:
        """Of the jobs that have a handle. By default it asks where they were sent."""
        if not (handles := self.handles):
            return {}
        found = (executor or make_executor(self.options, Path())).states([*handles.values()])
        return {name: found[handle] for name, handle in handles.items()}

    def write(self) -> None:
        fields = {
            "format_version": FORMAT_VERSION,
            "suite": self.suite,
            "options": self.options,
            "jobs": self.notes,
        }
        self._write(_FILE, to_json(fields))

    @property
    def is_cancelled(self) -> bool:
        """A file of its own, since another process sets it."""
        return bool(self._read(_CANCELLED))

    @is_cancelled.setter
    def is_cancelled(self, value: bool) -> None:
        self._write(_CANCELLED, "`algoperf suite run` takes this back.\n" * value)

    def _read(self, name: str) -> bytes | None:
        if client.is_url(self.experiment_dir):
            return Objects(f"{self.experiment_dir}/{FOLDER}").read(name)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return Path(self.experiment_dir, FOLDER, name).read_bytes()
        return None

    def _write(self, name: str, text: str) -> None:
        if client.is_url(self.experiment_dir):
            Objects(f"{self.experiment_dir}/{FOLDER}").write(name, text.encode())
            return
        path = Path(self.experiment_dir, FOLDER, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(text)


@contextlib.contextmanager
def sole_driver(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Some file systems have no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UsageError(
                    f"Another `algoperf suite run` is at work in {folder}. Let it end, or see "
                    "`algoperf suite status` and `algoperf suite cancel`."
                ) from None
        yield
