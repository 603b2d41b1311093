"""Refuses a suite before its first job starts, if a job would be refused hours later."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from absl import logging

from algoperf.errors import UsageError
from algoperf.records.summary import Status
from algoperf.runner.loading.sources import SourceFiles
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload import WORKLOAD_FILE, WorkloadChoice
from algoperf.runner.resume.fingerprint import SPEED_FLAGS, Fingerprint
from algoperf.runner.resume.source_check import require_code_of_other_trials
from algoperf.runner.tuning import Point
from algoperf.storage.files import to_json
from algoperf.suites import overrides
from algoperf.suites.options import DEVICE_OPTIONS
from algoperf.suites.plan import Job
from algoperf.suites.results import JobResult
from algoperf.suites.state import JobRecord
from algoperf.workloads import registry

# The flags that say which data a job reads, and as what.
_DATA_FLAGS = ("workload", "workload_config", "data_dir", "imagenet_v2_data_dir", "fake_data")


def check_workloads(jobs: Sequence[Job], *, data_is_here: bool) -> dict[str, dict[str, str]]:
    """Checks each job's workload, data and expectations.

    Returns, by the job's name, what identifies each split of its data, where that is known.
    """
    identities: dict[object, dict[str, str]] = {}
    identities_by_job = {}
    for job in jobs:
        key = tuple(map(job.flags.get, (*_DATA_FLAGS, "validation_only", "preset")))
        try:
            if key not in identities:
                identities[key] = _open_workload(job, data_is_here)
            _check_expectations(job)
        except UsageError as error:
            raise UsageError(f"{job.workload}: {error}") from None
        identities_by_job[job.name] = identities[key]
    return identities_by_job


def _open_workload(job: Job, data_is_here: bool) -> dict[str, str]:
    """Checks a job's workload as a run would, and returns what identifies its data's splits."""
    settings = job.settings
    if not data_is_here:  # Fake data stands in for it, so that the other settings are checked.
        WorkloadChoice(replace(settings, fake_data=True, cache_dir=None))
        return {}
    choice = WorkloadChoice(settings)
    return dict(choice.dataset().identity()) if settings.workload in registry.TASKS else {}


def _check_expectations(job: Job) -> None:
    """Refuses an expectation that the job's evals could never be checked against."""
    if job.flags.get("skip_evals") and job.expect.keys() - {
        *("finite", "conformance"),
        *overrides.FRACTION_EXPECTATIONS,
    }:
        raise UsageError("with skip_evals, neither a metric nor the target can be expected.")
    if not (task := registry.TASKS.get(job.flags["workload"])):
        return
    metric = task.target_metric_name
    if "target_metric_name" in job.flags.get("workload_config", ""):
        return
    if other_metrics := job.expect.keys() - {
        metric,
        *overrides.BOOLEAN_EXPECTATIONS,
        *overrides.FRACTION_EXPECTATIONS,
    }:
        name = min(other_metrics)
        raise UsageError(
            f"it is judged by {metric}, so {name} cannot be expected of it. Put that expectation "
            "in the entry of the workload that it is for."
        )


def require_same_trials(
    jobs: Sequence[Job], results: Mapping[str, JobResult], data: Mapping[str, Mapping[str, str]]
) -> None:
    """Refuses the suite if a job's folder holds a trial of other flags, code or data.

    A finished job is never launched again, so no run would notice that it is out of date.
    """
    read_sources = functools.cache(SourceFiles.without_import)
    for job in jobs:
        result = results[job.name]
        if not result.launch:
            continue
        match = WORKLOAD_FILE.fullmatch(job.flags["workload"])
        workload_file = Path(os.path.expanduser(match[1])) if match else None
        recorded_helpers = tuple(result.launch.get("helpers_sha256", ()))
        sources = read_sources(find_submission(job.settings), workload_file, recorded_helpers)
        fingerprint = Fingerprint.from_settings(job.settings, sources).with_point(_point(job))
        fingerprint = replace(fingerprint, data=data.get(job.name, {}))
        if changes := _changes(job, result, fingerprint):
            raise _refusal(job, changes)
        stored_dir, data_dir = result.launch.get("data_dir"), job.settings.data_dir
        if not fingerprint.data and "data_dir" in job.flags and stored_dir != str(data_dir):
            message = "Some trials of %s read %s, and not %s."
            logging.warning(message, job.workload, stored_dir, data_dir)


def require_one_code_per_entry(jobs: Sequence[Job]) -> None:
    """Refuses jobs whose submission has trials of other code, even ones that the suite omits."""
    for job in {
        (job.entry, job.flags["submission_path"], job.framework): job for job in jobs
    }.values():
        require_code_of_other_trials(job.settings)


def require_same_setup(job: Job, stored_setup: Mapping[str, Any], setup: Mapping[str, Any]) -> None:
    """Refuses a finished job that ran on other devices, and warns of other changes to its setup.

    Times from different devices must not share a leaderboard.
    """
    changes = {
        name: f"{name} was {stored_setup.get(name)}, not {value}"
        for name, value in setup.items()
        if stored_setup.get(name) != value
    }
    if device_changes := [change for name, change in changes.items() if name in DEVICE_OPTIONS]:
        raise _refusal(job, device_changes)
    for change in changes.values():
        logging.warning("For some finished jobs %s, so their times may not compare.", change)


def require_same_launch(job: Job, running_record: JobRecord, new_record: JobRecord) -> None:
    """Refuses to change the flags or the setup of a job that is already queued or running."""
    old, new = (
        {**json.loads(to_json(record.flags)), **record.setup}
        for record in (running_record, new_record)
    )
    if old.pop("source_hash", new["source_hash"]) != new.pop("source_hash"):
        raise UsageError(
            f"The code or the search space of {job.name} has changed since that job was "
            "submitted. Undo the change, or run `algoperf suite cancel` first."
        )
    if changed_names := [name for name in old | new if old.get(name) != new.get(name)]:
        name = changed_names[0]
        raise UsageError(
            f"{job.name} is under way with {name} as {old.get(name)}, not {new.get(name)}. Undo "
            "the change, or run `algoperf suite cancel` first."
        )


def _refusal(job: Job, changes: Sequence[str]) -> UsageError:
    return UsageError(
        f"{job.settings.experiment_dir}/{job.name} holds another trial than this suite's: "
        f"{', and '.join(changes)}. Undo the change, choose another --experiment_dir, or delete "
        "the trials that it affects."
    )


def _point(job: Job) -> Point:
    """Returns the job's hyperparameters as a point of a search. Its seed means nothing."""
    values = None if job.point is None else dict(job.point)
    return Point(number=job.trial, search_size=job.trial, seed=0, values=values, drawn=values)


def _changes(job: Job, result: JobResult, fingerprint: Fingerprint) -> list[str]:
    """Returns, in words, each way in which the trial in the job's folder is not the job's."""
    settings, summary = job.settings, result.summary
    # No workload is loaded here, so --workload_config is compared in place of its settings.
    stored = replace(Fingerprint.from_records(result.launch, summary), workload_settings=None)
    is_finished = summary is not None and summary.status.is_result
    changes = fingerprint.changes_since(stored, SPEED_FLAGS if is_finished else ())
    stored_workload = result.launch.get("workload", settings.workload)
    if (stored_workload in registry.TASKS) != (settings.workload in registry.TASKS):
        changes.append(f"the workload was {stored_workload}, not {settings.workload}")
    if summary and is_finished:
        limit, steps = settings.max_global_steps, summary.global_step
        is_too_long = limit and limit < steps
        is_too_short = summary.status is Status.STEP_LIMIT and limit != steps
        if is_too_long or (is_too_short and not result.launch.get("save_checkpoints")):
            changes.append(f"it ended at step {steps}, and max_global_steps is {limit}")
    return changes
