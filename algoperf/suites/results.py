"""Reads what each job has written to its trial's folder.

A job is judged by those files, and never by its exit status.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf.records import bucket_store, evals
from algoperf.records.folders import WorkloadFolder
from algoperf.records.summary import Summary, read_summary


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """What a job's trial folder holds so far."""

    summary: Summary | None
    launch: dict[str, Any]  # The flags and meta data. Empty for a job that has not begun.
    curve: evals.Curve | None

    def is_complete(self, step_limit: int | None) -> bool:
        return self.summary is not None and self.summary.is_complete(step_limit)

    @property
    def wall_sec(self) -> float:
        """Returns the job's wall time over all its launches, without the waits between them."""
        if not (self.summary and (goodput := self.summary.goodput)):
            return self.summary.wall_sec if self.summary else 0.0
        return goodput["wall_sec"] - goodput["seconds"]["infrastructure_recovery"]

    @property
    def examples_per_sec(self) -> float | None:
        """Returns the training throughput, leaving out the first step, which compiles."""
        if not self.summary or self.summary.global_step < 2 or "batch_size" not in self.launch:
            return None
        seconds = self.summary.seconds["update"] + self.summary.seconds["input_wait"]
        return self.launch["batch_size"] * (self.summary.global_step - 1) / seconds


def read_results(experiment_dir: Path | str, names: Iterable[str]) -> dict[str, JobResult]:
    with bucket_store.on_disk(experiment_dir) as root:
        return {name: _read(root / name) for name in names}


def read_result(experiment_dir: Path | str, name: str) -> JobResult:
    with bucket_store.on_disk(f"{experiment_dir}/{name}") as folder:
        return _read(folder)


def _read(folder: Path) -> JobResult:
    summary, curve = read_summary(folder), None
    if summary and summary.status.is_result and (folder / evals.FILE_NAME).exists():
        curve = evals.read_curve(str(folder), summary.target_metric_name)
    launch = WorkloadFolder(folder.parent).read_first_launch(
        int(folder.name.removeprefix("trial_"))
    )
    return JobResult(summary=summary, launch=launch, curve=curve)
