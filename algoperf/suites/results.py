"""Reads what each job has written to its trial's folder.

A job is judged by those files, and never by its exit status.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoperf.records import bucket_store, evals, study_reader
from algoperf.records.folders import WorkloadFolder
from algoperf.records.summary import Status, Summary, read_summary
from algoperf.records.training_curves import read_training_curves
from algoperf.rules.beaten import Hit
from algoperf.runner.rivals import first_hit, is_beaten
from algoperf.suites.plan import Job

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

    def completes(self, job: Job) -> bool:
        """Returns whether the job has nothing left to run, under its present flags."""
        if self.was_beaten:
            return bool(job.flags.get("stop_beaten_trials")) and not self.has_lost_its_winner
        return self.is_complete(job.flags.get("max_global_steps"))

    def is_complete(self, step_limit: int | None) -> bool:
        return self.summary is not None and self.summary.is_complete(step_limit)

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
    """Returns the jobs' results by name, and holds each beaten one against its study's hits."""
    with bucket_store.on_disk(experiment_dir) as root:
        results, hits_in = {name: _read(root / name) for name in names}, functools.cache(_hits_in)
        for name, result in results.items():
            if result.summary and result.was_beaten:
                study_hits = hits_in((root / name).parent)
                if not (result.curve and is_beaten(result.summary, result.curve, study_hits)):
                    results[name] = replace(result, has_lost_its_winner=True)
    return results


def _hits_in(study: Path) -> list[Hit]:
    summaries = study_reader.read_summaries(study, study_reader.trial_numbers(study))
    trials = (
        study_reader.read_trial(study, number, summary) for number, summary in summaries.items()
    )
    return [hit for t in trials if t and (hit := first_hit(t.summary, t.curve))]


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
    losses = read_training_curves(str(folder), last_bytes=_TAIL_BYTES).get("loss")
    latest_loss = float(losses.values[-1]) if losses else None
    return JobResult(summary=summary, launch=launch, curve=curve, latest_loss=latest_loss)
