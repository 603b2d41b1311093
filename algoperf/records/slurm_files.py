"""The files through which a suite hands its jobs to Slurm, and the code that writes them.

    <output_dir>/logs/slurm/
        <token>.sh               the batch script of one call of sbatch
        <token>.json             the command of each job of that call
        unconfirmed              the token of a call whose jobs are not yet in suite.json
        <job id>_0_log.{out,err} what the ranks of a job print

A token is a random name, by which the jobs can be found in Slurm's queue if sbatch gives no answer.
"""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf.errors import require_format
from algoperf.storage.files import replacing, write_json

FORMAT_VERSION = 1

_UNCONFIRMED_FILE = "unconfirmed"


@dataclass(frozen=True)
class BatchFiles:
    """The files of one call of sbatch."""

    folder: Path
    token: str

    @classmethod
    def new(cls, folder: Path) -> "BatchFiles":
        return cls(folder, uuid.uuid4().hex)

    @classmethod
    def unconfirmed(cls, folder: Path) -> "BatchFiles | None":
        """Returns the files of the call whose outcome is still unknown, if there is one."""
        marker = folder / _UNCONFIRMED_FILE
        return cls(folder, marker.read_text()) if marker.exists() else None

    @property
    def script(self) -> Path:
        return self.folder / f"{self.token}.sh"

    @property
    def task_file(self) -> Path:
        return self.folder / f"{self.token}.json"

    def write(self, script: str, tasks: Sequence[Mapping[str, Any]]) -> None:
        """Writes the files, and marks the call as unconfirmed. Do this before calling sbatch."""
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.task_file, {"format_version": FORMAT_VERSION, "tasks": tasks})
        for path, text in ((self.script, script), (self.folder / _UNCONFIRMED_FILE, self.token)):
            with replacing(path) as file:
                file.write(text)

    def confirm(self) -> None:
        """Notes that the call's outcome is known and recorded."""
        (self.folder / _UNCONFIRMED_FILE).unlink(missing_ok=True)

    def withdraw(self) -> None:
        """Deletes the files, so that the jobs have nothing to run if Slurm starts them anyway."""
        self.confirm()
        self.task_file.unlink(missing_ok=True)
        self.script.unlink(missing_ok=True)


def read_tasks(task_file: Path) -> list[dict[str, Any]]:
    """Returns what each job of a call is to run, in the order of the array's indices."""
    content = json.loads(task_file.read_bytes())
    require_format(task_file, content["format_version"], FORMAT_VERSION)
    return list(content["tasks"])
