"""Reads what each job has written to its trial's folder.

A job is judged by those files, and never by its exit status.
"""

import collections
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoperf.records import bucket_store, evals, study_reader
from algoperf.records.folders import WorkloadFolder
from algoperf.records.summary import Status, Summary, read_summary
from algoperf.records.training_curves import read_training_curves
from algoperf.rules.beaten import Hit
from algoperf.runner.rivals import first_hit, is_beaten

_TAIL_BYTES = 1 << 15


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """What a job's trial folder holds so far."""

    summary: Summary | None
    launch: dict[str, Any]  # The flags and meta data. Empty for a job that has not begun.
    curve: evals.Curve | None
    latest_loss: float | None = None  # The last training loss that the submission has logged.
    has_lost_its_winner: bool = False  # It was stopped as beaten, but no trial beats it any more.

    @property
    def was_beaten(self) -> bool:
        return self.summary is not None and self.summary.status is Status.BEATEN

    def is_complete(self, flags: Mapping[str, Any]) -> bool:
        """Returns whether a job with these flags has nothing left to run."""
        if self.was_beaten:
            return bool(flags.get("stop_beaten_trials")) and not self.has_lost_its_winner
        return self.summary is not None and self.summary.is_complete(flags.get("max_global_steps"))

    def progress(self, step_limit: int | None) -> float | None:
        """Returns the share of its budget or its step limit that the job has used, if any."""
        if not (summary := self.summary):
            return None
        by_time = summary.submission_sec / (summary.budget_sec or math.inf)
        return min(1.0, max(by_time, summary.global_step / self._step_limit(step_limit)))

    def seconds_left(self, step_limit: int | None) -> float | None:
        """Returns the wall time until the budget or the step limit, at the pace since step 1.

        A trial that reaches its targets ends sooner. The result is None until there is a pace.
        """
        if not (summary := self.summary) or summary.global_step < 2:
            return None
        seconds, steps = summary.seconds, summary.global_step - 1
        steady_sec = summary.submission_sec - seconds["first_step"]
        off_the_clock_sec = seconds["eval"] + seconds["logging"] + seconds["checkpoint"]
        steps_left = (self._step_limit(step_limit) - summary.global_step) / steps
        budget_left = ((summary.budget_sec or math.inf) - summary.submission_sec) / max(
            steady_sec, 1e-9
        )
        return max(0.0, min(steps_left, budget_left)) * (steady_sec + off_the_clock_sec)

    def _step_limit(self, flag: int | None) -> float:
        """Returns --max_global_steps, or else the step hint if there is no budget of time."""
        has_budget = self.summary and self.summary.budget_sec
        return flag or (None if has_budget else self.launch.get("workload.step_hint")) or math.inf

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
    """Returns the jobs' results by name, and holds each beaten one against the others' hits.

    A trial that is not among these jobs beats none of them, since it is not scored with them.
    """
    with bucket_store.on_disk(experiment_dir) as root:
        results = {name: _read(root / name) for name in names}
        beaten_results = {name: result for name, result in results.items() if result.was_beaten}
        studies = {(root / name).parent for name in beaten_results}
        hits = collections.defaultdict(list)
        for name, result in results.items():
            if (study := (root / name).parent) in studies and (hit := _hit(root / name, result)):
                hits[study].append(hit)
    for name, result in beaten_results.items():
        summary, curve = result.summary, result.curve
        if not (summary and curve and is_beaten(summary, curve, hits[(root / name).parent])):
            results[name] = replace(result, has_lost_its_winner=True)
    return results


def _hit(folder: Path, result: JobResult) -> Hit | None:
    """Returns a job's hit, also if the job is still running."""
    if not (summary := result.summary):
        return None
    trial = study_reader.read_trial(folder.parent, _number_of(folder), summary)
    return first_hit(summary, trial.curve) if trial else None


def _number_of(folder: Path) -> int:
    return int(folder.name.removeprefix("trial_"))


def read_result(experiment_dir: Path | str, name: str) -> JobResult:
    with bucket_store.on_disk(f"{experiment_dir}/{name}") as folder:
        return _read(folder)


def _read(folder: Path) -> JobResult:
    summary, curve = read_summary(folder), None
    if summary and summary.status.is_result and (folder / evals.FILE_NAME).exists():
        curve = evals.read_curve(str(folder), summary.target_metric_name)
    launch = WorkloadFolder(folder.parent).read_first_launch(_number_of(folder))
    losses = read_training_curves(str(folder), last_bytes=_TAIL_BYTES).get("loss")
    latest_loss = float(losses.values[-1]) if losses else None
    return JobResult(summary=summary, launch=launch, curve=curve, latest_loss=latest_loss)
