"""Where trials lie: <experiment_dir>/<experiment_name>/<workload>_<framework>/trial_<n>."""

import contextlib
import itertools
import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HPARAMS_FILE = "hparams.json"


@dataclass(frozen=True)
class WorkloadFolder:
    """The trials of one workload in one experiment. Trials count from 1."""

    path: Path

    def trial(self, number: int) -> Path:
        return self.path / f"trial_{number}"

    @property
    def traces(self) -> Path:
        return self.path / "traces"

    def trial_numbers(self) -> list[int]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(r"trial_(\d+)", name)))

    def has_records(self, number: int) -> bool:
        """A folder that holds only hparams.json was prepared for a trial, and is not one yet."""
        folder = self.trial(number)
        return folder.is_dir() and any(name != HPARAMS_FILE for name in os.listdir(folder))

    def launch_of(self, number: int) -> dict[str, Any]:
        """A trial's flags and meta data, as far as a kill left them readable."""
        facts: dict[str, Any] = {}
        for name in ("meta_data_0.json", "flags_0.json"):
            with contextlib.suppress(FileNotFoundError, ValueError, TypeError, RecursionError):
                facts |= json.loads((self.trial(number) / name).read_bytes())
        return facts

    def remove_trial(self, number: int) -> None:
        folder = self.trial(number)
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)

    def set_aside(self, number: int) -> Path:
        """Moves the records of an unfinished trial into a subfolder, so that it can start again."""
        folder = self.trial(number)
        attempt = next(
            path for k in itertools.count(1) if not (path := folder / f"attempt_{k}").exists()
        )
        attempt.mkdir()
        for entry in list(folder.iterdir()):
            if entry.name != HPARAMS_FILE and not entry.name.startswith("attempt_"):
                entry.rename(attempt / entry.name)
        return attempt
