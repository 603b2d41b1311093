"""The files that a suite keeps beside its trials, and the code that writes them.

    <experiment_dir>/_suite/
        suite.json     each job's flags, command and handle
        cancelled      not empty after `algoperf suite cancel`
        .lock          held while an `algoperf suite run` is running
        junit.xml      the results of the checks
        logs/          the output of each job
        report/        the leaderboard and the report, which scoring writes

The first two are always in the experiment folder, also in a bucket. The last three are the suite's
output, which needs a local disk, and which --output_dir can move.
"""

import contextlib
import errno
import fcntl
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from algoperf.errors import UsageError
from algoperf.records import bucket_store
from algoperf.storage import client
from algoperf.storage.files import replacing, write_json
from algoperf.storage.paths import BucketPath

FOLDER = "_suite"

_STATE_FILE, _CANCELLED_FILE, _LOCK_FILE = "suite.json", "cancelled", ".lock"
_OUTPUT_DIR_FOR_A_BUCKET = Path("suite_results")


@dataclass(frozen=True)
class SuiteFolder:
    """The `_suite/` folder of an experiment, on a disk or in a bucket."""

    experiment_dir: Path | str

    @property
    def state_path(self) -> str:
        """Returns the path or URL of suite.json, for messages."""
        return f"{self.experiment_dir}/{FOLDER}/{_STATE_FILE}"

    @property
    def default_output_dir(self) -> Path:
        """Returns where the suite's output goes if --output_dir is not given."""
        return _OUTPUT_DIR_FOR_A_BUCKET if self._is_in_bucket else self._path

    @property
    def pathways_scratch(self) -> str:
        """Returns the URL that Pathways gets as its scratch space by default."""
        return f"{str(self.experiment_dir).rstrip('/')}/{FOLDER}/pathways"

    def read_state(self) -> bytes | None:
        """Returns the content of suite.json, or None if no suite has been started here."""
        return self._read(_STATE_FILE)

    def write_state(self, text: str) -> None:
        self._write(_STATE_FILE, text)

    def is_cancelled(self) -> bool:
        """Returns whether `algoperf suite cancel` has been run since the suite last started.

        This is not kept in suite.json, because another process than the driver sets it.
        """
        return bool(self._read(_CANCELLED_FILE))

    def set_cancelled(self, is_cancelled: bool) -> None:
        text = "This suite was cancelled. `algoperf suite run` resumes it.\n"
        self._write(_CANCELLED_FILE, text if is_cancelled else "")

    @contextlib.contextmanager
    def locked(self, output_dir: Path) -> Iterator[None]:
        """Keeps any other `algoperf suite run` out, or raises UsageError if one is running.

        A bucket has no locks, so for a bucket the lock is in `output_dir`.
        """
        folder = output_dir if self._is_in_bucket else self._path
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _LOCK_FILE).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Any other error means that this file system has no locks.
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise UsageError(
                        f"Another `algoperf suite run` is using {folder}. Wait for it to end, or "
                        "stop it with `algoperf suite cancel`. `algoperf suite status` shows its "
                        "jobs."
                    ) from None
            yield

    @property
    def _is_in_bucket(self) -> bool:
        return client.is_url(self.experiment_dir)

    @property
    def _path(self) -> Path:
        return Path(self.experiment_dir, FOLDER)

    def _read(self, name: str) -> bytes | None:
        if self._is_in_bucket:
            return BucketPath.from_url(f"{self.experiment_dir}/{FOLDER}").read(name)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (self._path / name).read_bytes()
        return None

    def _write(self, name: str, text: str) -> None:
        if self._is_in_bucket:
            BucketPath.from_url(f"{self.experiment_dir}/{FOLDER}").write(name, text.encode())
        else:
            self._path.mkdir(parents=True, exist_ok=True)
            _write_text(self._path / name, text)


@dataclass(frozen=True)
class SuiteOutput:
    """The local folder that gets a suite's job logs, report and junit.xml."""

    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def report(self) -> Path:
        return self.path / "report"

    @property
    def junit(self) -> Path:
        return self.path / "junit.xml"

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def write_junit(self, xml: str) -> None:
        _write_text(self.junit, xml)

    def remove_junit(self) -> None:
        if self.path.is_dir():
            self.junit.unlink(missing_ok=True)

    def remove_report_page(self) -> None:
        (self.report / "report.html").unlink(missing_ok=True)


@dataclass(frozen=True)
class CalibrationOutput:
    """The local folder that gets the results of `algoperf calibrate`."""

    path: Path

    @classmethod
    def default_for(cls, experiment_dir: Path | str) -> "CalibrationOutput":
        is_in_bucket = client.is_url(experiment_dir)
        return cls(_OUTPUT_DIR_FOR_A_BUCKET if is_in_bucket else Path(experiment_dir))

    @property
    def suite_file(self) -> Path:
        return self.path / "calibrated.yaml"

    def workload_config_file(self, workload: str) -> Path:
        return self.path / f"{workload}.json"

    def of_phase(self, phase: str) -> SuiteOutput:
        """Returns the output folder of the tuning or of the reruns, each of which is a suite."""
        return SuiteOutput(self.path / phase / FOLDER)

    def write_suite(self, text: str) -> None:
        _write_text(self.suite_file, text)

    def write_workload_config(self, workload: str, settings: Mapping[str, Any]) -> None:
        write_json(self.workload_config_file(workload), settings)


def job_log(logs: Path, job_name: str) -> Path:
    """Returns the path of the log of a job that runs on this machine."""
    return logs / f"{job_name.replace('/', '.')}.log"


def open_job_log(log: Path) -> BinaryIO:
    """Opens an empty log for a new launch, after appending the old one to `*.earlier.log`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    if log.exists():
        with log.with_suffix(".earlier.log").open("ab") as earlier_logs:
            earlier_logs.write(log.read_bytes())
    return log.open("wb")


@contextlib.contextmanager
def linked_trials(experiment_dir: Path | str, job_names: Iterable[str]) -> Iterator[Path]:
    """Yields a temporary folder with links to the trials of these jobs, and to no others.

    Scoring that folder leaves out the trials that other suites have put in the same experiment.
    """
    with bucket_store.on_disk(experiment_dir) as root, tempfile.TemporaryDirectory() as links:
        for name in job_names:
            if (root / name).is_dir():
                Path(links, name).parent.mkdir(parents=True, exist_ok=True)
                Path(links, name).symlink_to((root / name).absolute())
        yield Path(links)


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)
