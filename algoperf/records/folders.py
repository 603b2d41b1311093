"""Knows the layout of an experiment folder, and which files in it are the harness's.

A trial lies in <experiment_dir>/<experiment_name>/<workload>_<framework>/trial_<n>.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from algoperf.records.checkpoints import Checkpoints
from algoperf.storage.files import is_open_as, remove

HPARAMS_FILE = "hparams.json"
FIRST_FILE = "flags_0.json"  # A new trial writes this file before any other.
LAUNCHES_FILE = "launches.json"
LOGS_FOLDER = "logs"

_SIGNS_OF_A_TRIAL = re.compile(r"(flags|meta_data)_\d+\.json|(eval_)?measurements\.csv")
_FLAGS_FILE = re.compile(r"flags_(\d+)\.json")
_KEPT_ACROSS_ATTEMPTS = re.compile(r"(hparams|launches)\.json|attempt_\d+|logs")
_HARNESS_FILES = re.compile(
    rf"{_SIGNS_OF_A_TRIAL.pattern}|{_KEPT_ACROSS_ATTEMPTS.pattern}|summary\.json|source|wandb|(unusable_)?checkpoint_\d+"
    r"|evals\.jsonl|unusable_measurements\.csv|events\.out\.tfevents\..*|\..*\.draft"
)


@dataclass(frozen=True)
class WorkloadFolder:
    """Stands for the folder of one workload's trials in one experiment. Trials count from 1."""

    path: Path

    def trial(self, number: int) -> Path:
        return self.path / f"trial_{number}"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    def step_traces(self, number: int) -> Path:
        """Returns the folder for the profiler's traces of one trial's steps."""
        return self.traces / f"of_{self.trial(number).name}"

    def checkpoints(self, number: int) -> Checkpoints:
        return Checkpoints(self.trial(number))

    def hparams_file(self, number: int) -> Path:
        return self.trial(number) / HPARAMS_FILE

    def has_csv_files(self, number: int) -> bool:
        return any(self.trial(number).glob("*.csv"))

    def trial_numbers(self) -> list[int]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(r"trial_(\d+)", name)))

    def has_records(self, number: int) -> bool:
        """Returns whether a trial has begun. A folder with only hparams.json is merely prepared."""
        return any(_SIGNS_OF_A_TRIAL.fullmatch(name) for name in self._names(number))

    def foreign_files(self, number: int) -> list[str]:
        """Returns the names in a trial's folder that no harness is known to have written."""
        names = [name for name in self._names(number) if name[0] != "." and name != HPARAMS_FILE]
        if self.has_records(number) or LAUNCHES_FILE in names:
            return [name for name in names if not _HARNESS_FILES.fullmatch(name)]
        return names

    def read_first_launch(self, number: int) -> dict[str, Any]:
        """Returns the flags and meta data of a trial's first launch whose two files are whole.

        If there is no such launch, the result is empty. One file alone would mislead, since the
        meta data's `global_batch_size` is the size in use, and the flag's is usually None.
        """
        matches = map(_FLAGS_FILE.fullmatch, self._names(number))
        for launch in sorted(int(match[1]) for match in matches if match):
            with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                meta_data, flags = (
                    json.loads((self.trial(number) / f"{name}_{launch}.json").read_bytes())
                    for name in ("meta_data", "flags")
                )
                if "rng_seed" in meta_data and "framework" in flags:
                    return meta_data | flags
        return {}

    def remove_trial(self, number: int) -> None:
        """Deletes a trial's records, and leaves what someone else has put beside them.

        A link is removed, and never followed.
        """
        folder = self.trial(number)
        for entry in [folder] if folder.is_symlink() else self._records(number):
            if entry.name == LOGS_FOLDER and entry.is_dir() and not entry.is_symlink():
                for log in entry.glob("rank_*.log"):
                    log.unlink()
            else:
                remove(entry)
        for empty_folder in (folder / LOGS_FOLDER, folder):
            with contextlib.suppress(OSError):
                empty_folder.rmdir()

    def remove_drafts(self, number: int) -> None:
        """Deletes the files that kills have left half written. The trial must be locked."""
        for entry in self._records(number):
            if entry.suffix == ".draft":
                remove(entry)

    def set_aside(self, number: int) -> Path:
        """Moves an unfinished trial's records into a new subfolder, so that it can start again.

        Returns that subfolder.
        """
        folder = self.trial(number)
        attempt = next(
            path for k in itertools.count(1) if not (path := folder / f"attempt_{k}").exists()
        )
        attempt.mkdir(parents=True)
        for entry in self._records(number):
            if not _KEPT_ACROSS_ATTEMPTS.fullmatch(entry.name):
                entry.rename(attempt / entry.name)
        return attempt

    def _names(self, number: int) -> list[str]:
        return sorted(os.listdir(folder)) if (folder := self.trial(number)).is_dir() else []

    def _records(self, number: int) -> list[Path]:
        """Returns the harness's files in a trial's folder, in the order in which to remove them.

        With this order, a kill half way through leaves a trial that simply starts again.
        """
        names = sorted(
            filter(_HARNESS_FILES.fullmatch, self._names(number)),
            key=lambda n: (n == FIRST_FILE, not n.startswith("checkpoint_"), n != "summary.json"),
        )
        return [self.trial(number) / name for name in names]


def open_rank_log(trial_folder: Path, rank: int) -> TextIO:
    """Opens a rank's log file in a trial's folder, to be appended to a line at a time."""
    return _open_log(trial_folder / LOGS_FOLDER / f"rank_{rank}.log")


def reopened_log(log: TextIO) -> TextIO:
    """Returns an open log, or a new one with all its text if its file was replaced or removed."""
    path = Path(log.name)
    if is_open_as(log.fileno(), path):
        return log
    path.unlink(missing_ok=True)
    new_log = _open_log(path)
    log.seek(0)
    shutil.copyfileobj(log, new_log)
    log.close()
    return new_log


def _open_log(path: Path) -> TextIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("a+", buffering=1, encoding="utf-8", errors="backslashreplace")
