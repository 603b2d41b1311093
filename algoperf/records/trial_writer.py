"""Writes the files of one trial."""

import contextlib
import functools
import importlib.util
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from absl import logging

from algoperf.errors import UsageError
from algoperf.records import tensorboard
from algoperf.records.csv_writer import Cell, CsvLog, Mark, Row
from algoperf.records.eval_history import CSV_FILE, EvalHistory
from algoperf.records.folders import HPARAMS_FILE, LAUNCHES_FILE
from algoperf.records.kept_file import KeptFile
from algoperf.records.local_store import RecordsLostError
from algoperf.records.recent_steps import RecentSteps
from algoperf.records.summary import Summary
from algoperf.storage.files import write_json

# The files that a launch finds or writes at its start, and then leaves as they are.
_FIXED_FILES = ("flags_*.json", "meta_data_*.json", HPARAMS_FILE, "source/**/*", "events.out.*")


class Mirror(Protocol):
    """Receives a copy of each row of measurements.csv, as TensorBoard and Weights & Biases do."""

    def append(self, row: Row, step: int) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Says what a trial is run with: its flags, machine, hyperparameters and source files."""

    flags: Mapping[str, Any]
    meta_data: Mapping[str, Any]
    hyperparameters: Mapping[str, Any] | None
    sources: Mapping[str, bytes]  # The content of each file, by its relative path.


def as_cell(value: Any) -> Cell:
    """Returns a scalar of any framework as a Python number. What is not a scalar becomes text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value if value is None or isinstance(value, int | float) else str(value)


class Writer:
    """Takes a trial's records and writes nothing, which suits every rank but 0.

    `TrialWriter` is the one that writes. Either can be the `metrics_logger` that a submission sees.
    """

    preemption_count = 0  # How often the trial has been resumed.

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """Adds a row to measurements.csv.

        `is_eval` changes nothing: eval_measurements.csv is what gets scored, so no row of a
        submission's goes there.
        """
        # Every rank reads the values, because under SPMD that can be a collective operation.
        row = {str(name): as_cell(value) for name, value in metrics.items()}
        row["global_step"] = step = int(global_step)
        if preemption_count is not None:
            row["preemption_count"] = preemption_count
        self._append(row, step)

    @functools.cached_property
    def recent_steps(self) -> RecentSteps:
        """The latest steps of the train step in `algoperf.training`."""
        return RecentSteps()

    def log_steps_before_divergence(self) -> int | None:
        """Adds the last steps' rows, and returns the first step that was not finite, if any."""
        steps = self.recent_steps.last_steps()
        for step in (step for step in steps if not step.is_logged):
            self.append_scalar_metrics(step.read_scalars(), step.number)
        return steps[-1].number if steps and not steps[-1].is_finite() else None

    def append_eval(self, row: Row, global_step: int) -> None:
        """Adds an eval's row to both eval_measurements.csv and measurements.csv."""
        self.append_scalar_metrics(row, global_step)

    def write_summary(self, summary: Summary, *, is_last: bool = False) -> None:
        return

    def write_launches(self, launches: Sequence[Mapping[str, Any]]) -> None:
        return

    def marks(self) -> dict[str, Any]:
        """Returns where the logs end now. A checkpoint stores that, for a writer that resumes."""
        return {}

    def close(self) -> None:
        return

    def _append(self, row: Row, step: int) -> None:
        return


class TrialWriter(Writer):
    """Writes the files in one trial's folder, other than its checkpoints and the ranks' logs.

    Before each summary and checkpoint, it restores whatever someone else has changed or removed.
    """

    def __init__(
        self,
        folder: Path,
        provenance: Provenance,
        marks: Mapping[str, Any] | None = None,
        renew_lock: Callable[[], bool] = lambda: False,
    ) -> None:
        """Claims the folder, and writes this launch's flags and meta data.

        A resume passes the `marks` of its checkpoint, and the rows that came after those are
        dropped. `renew_lock` is the method of the store that has locked the trial.
        """
        self.folder, self._renew_lock = folder, renew_lock
        self._lock = threading.RLock()
        self._has_last_summary = self._is_taken_over = False
        self._launch_times: list[float] = []  # When each launch of this trial began.
        while marks and (folder / f"flags_{self.preemption_count}.json").exists():
            self.preemption_count += 1
        self._claim_folder()
        write_json(folder / f"flags_{self.preemption_count}.json", provenance.flags)
        write_json(folder / f"meta_data_{self.preemption_count}.json", provenance.meta_data)
        self._measurements = CsvLog(folder / "measurements.csv", self.mend)
        self._evals = CsvLog(folder / CSV_FILE, self.mend)
        self._history = EvalHistory(folder, marks["evals"] if marks else ())
        if marks:
            self._evals.replace_rows(marks["evals"])
            self._measurements.rewind(Mark(*marks["measurements"]))
            tensorboard.rewind(folder, marks["events"])
        else:
            self._write_inputs(provenance)
        self._files = [self._evals.file, self._measurements.file, self._history.file]
        self._files += _adopt_fixed_files(folder)
        self.mirrors: list[Mirror] = []
        if importlib.util.find_spec("google_crc32c"):
            self.mirrors.append(events := tensorboard.EventLog(folder, self.preemption_count))
            self._files.append(events.file)
        else:
            logging.warning("No TensorBoard file is written: `pip install google-crc32c` for one.")

    def append_eval(self, row: Row, global_step: int) -> None:
        self._evals.append(row)
        self._history.add(row)
        super().append_eval(row, global_step)

    def write_summary(self, summary: Summary, *, is_last: bool = False) -> None:
        """Writes summary.json, unless the last one has been written. Any thread may call it."""
        with self._lock:
            if self._has_last_summary:
                return
            if is_last and not summary.status.is_result:
                # A failure is recorded even if the disk has no room to mend the other files.
                with contextlib.suppress(OSError):
                    self.mend(is_thorough=True)
                self._hold_folder()
            else:
                self.mend(is_thorough=is_last)
            if is_last:
                self._evals.mark()  # A result must not reach the disk before its evals.
            summary.write(self.folder)
            self._has_last_summary = is_last

    def write_launches(self, launches: Sequence[Mapping[str, Any]]) -> None:
        with self._lock:
            self._launch_times = [launch["began"] for launch in launches]
            if not self.folder.is_dir():
                self.mend()
            self._hold_folder()
            write_json(self.folder / LAUNCHES_FILE, {"format_version": 1, "launches": launches})

    def mend(self, *, is_thorough: bool = False) -> None:
        """Writes again each file that has been changed or removed, and warns of those."""
        with self._lock:
            was_removed = self._hold_folder()
            paths = [file.path for file in self._files if file.mend(is_thorough=is_thorough)]
        if was_removed:
            logging.warning(
                "%s was removed or renamed while its trial ran. The trial goes on, and its records "
                "are restored, apart from its earlier checkpoints.",
                self.folder,
            )
        for path in () if was_removed else paths:
            logging.warning("%s was changed or removed while its trial ran, and is restored.", path)

    def marks(self) -> dict[str, Any]:
        return {
            "evals": self._history.mark(),
            "measurements": self._measurements.mark(),
            "events": tensorboard.sizes(self.folder),
        }

    def close(self) -> None:
        for file in self._files:
            file.close()
        for mirror in self.mirrors:
            mirror.close()

    def _append(self, row: Row, step: int) -> None:
        self._measurements.append(row)
        for mirror in self.mirrors:
            mirror.append(row, step)

    def _hold_folder(self) -> bool:
        """Makes sure that the folder exists and is locked, and returns whether it was missing.

        It raises an error if another launch has taken the trial over.
        """
        with self._lock:
            if not self._is_taken_over and self._renew_lock():
                # Another launch may have come and gone while the lock was missing.
                stored_times = {launch["began"] for launch in read_launches(self.folder)}
                self._is_taken_over = not stored_times.issubset(self._launch_times)
            if self._is_taken_over:
                raise RecordsLostError.taken_over(self.folder)
            was_missing = not self.folder.is_dir()
            self.folder.mkdir(parents=True, exist_ok=True)
            return was_missing

    def _write_inputs(self, provenance: Provenance) -> None:
        """Writes hparams.json, and copies the user's source files."""
        if provenance.hyperparameters is not None:
            write_json(self.folder / HPARAMS_FILE, provenance.hyperparameters)
        for name, content in provenance.sources.items():
            copy = self.folder / "source" / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)

    def _claim_folder(self) -> None:
        """Creates this launch's flags file, and refuses the folder if another launch just has."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            (self.folder / f"flags_{self.preemption_count}.json").touch(exist_ok=False)
        except FileExistsError:
            raise UsageError(
                f"Another launch has started to write {self.folder}. Give each launch its own "
                "--experiment_name, or its own --hparam_start_index and --hparam_end_index."
            ) from None


def _adopt_fixed_files(folder: Path) -> list[KeptFile]:
    paths = (path for pattern in _FIXED_FILES for path in folder.glob(pattern))
    files = [KeptFile(path) for path in paths if path.is_file()]
    for file in files:
        file.adopt()
    return files


def read_launches(folder: Path) -> list[dict[str, Any]]:
    """Returns the times of the launches that have worked on a trial so far.

    They bear only on goodput, so a damaged file gets a warning and stops nothing.
    """
    try:
        launches = json.loads((folder / LAUNCHES_FILE).read_bytes())["launches"]
        return [
            {
                "began": float(launch["began"]),
                "seconds": {name: float(sec) for name, sec in launch["seconds"].items()},
            }
            for launch in launches
        ]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        logging.warning("%s is damaged, so goodput counts from now.", folder / LAUNCHES_FILE)
        return []
