"""Refuses a suite before its first job, where a job would refuse hours later."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoperf import rules
from algoperf.compat.survey import survey
from algoperf.errors import UsageError
from algoperf.launch import layers
from algoperf.launch.plan import Job
from algoperf.launch.results import Result
from algoperf.records.summary import Status
from algoperf.runner import modules, sameness
from algoperf.runner.submission import find_submission
from algoperf.runner.tuning import Search
from algoperf.runner.workload_choice import WORKLOAD_FILE, WorkloadChoice
from algoperf.workloads import registry

# The flags that say which data a job reads, and as what.
_DATA_FLAGS = ("workload", "workload_config", "data_dir", "imagenet_v2_data_dir", "fake_data")


def not_built(jobs: Sequence[Job]) -> list[str]:
    """The benchmark's workloads that can be planned and scored, but not run."""
    names = dict.fromkeys(job.flags["workload"] for job in jobs)
    return [name for name in names if name in rules.load().workloads and name not in registry.TASKS]


def check_workloads(jobs: Sequence[Job], *, data_is_here: bool) -> dict[str, dict[str, str]]:
    """Returns, by job, what identifies each split of its data, where that is known."""
    identities: dict[object, dict[str, str]] = {}
    found, absent = {}, not_built(jobs)
    for job in (job for job in jobs if job.workload not in absent):
        key = tuple(map(job.flags.get, (*_DATA_FLAGS, "validation_only", "preset")))
        try:
            if key not in identities:
                identities[key] = _open(job, data_is_here)
            _check_expectations(job)
        except UsageError as error:
            raise UsageError(f"{job.workload}: {error}") from None
        found[job.name] = identities[key]
    return found


def _open(job: Job, data_is_here: bool) -> dict[str, str]:
    settings = job.settings
    if not data_is_here:  # Noise stands in for it, so that the other settings are checked.
        WorkloadChoice(replace(settings, fake_data=True, cache_dir=None))
        return {}
    choice = WorkloadChoice(settings)
    return dict(choice.dataset().identity()) if settings.workload in registry.TASKS else {}


def _check_expectations(job: Job) -> None:
    if not (task := registry.TASKS.get(job.flags["workload"])):
        return
    metric = task.target_metric_name
    if "target_metric_name" in job.flags.get("workload_config", ""):
        return
    for name in job.expect.keys() - {metric, *layers.SWITCHES, *layers.SHARES}:
        raise UsageError(
            f"it is judged by {metric}, so {name} cannot be expected of it. Put that expectation "
            "in the entry of the workload that it is for."
        )


def require_same_trials(
    jobs: Sequence[Job], results: Mapping[str, Result], data: Mapping[str, Mapping[str, str]]
) -> None:
    """A finished job is never launched again, so no runner would see that it is out of date."""
    sources: dict[object, dict[str, Any]] = {}
    for job in (job for job in jobs if results[job.name].launch):
        key = job.flags["submission_path"], job.flags["workload"], job.framework
        if key not in sources:
            sources[key] = _sources(job)
        facts = sources[key] | {"data": data.get(job.name, {})}
        if changes := _changes(job, results[job.name], facts):
            raise UsageError(
                f"{job.settings.experiment_dir}/{job.name} holds another trial than this suite's: "
                f"{', and '.join(changes)}. Undo the change, choose another --experiment_dir, or "
                "delete the trials that it affects."
            )


def _sources(job: Job) -> dict[str, Any]:
    path = find_submission(job.settings)
    files = [source.path for source in survey(path).sources]
    if match := WORKLOAD_FILE.fullmatch(job.flags["workload"]):
        files += [source.path for source in survey(Path(match[1])).sources]
    contents = modules.read_sources([path, *(f for f in files if modules.is_users_file(str(f)))])
    return {
        "submission_sha256": hashlib.sha256(path.read_bytes()).hexdigest(),
        "helpers_sha256": {name: hashlib.sha256(its).hexdigest() for name, its in contents.items()},
    }


def _changes(job: Job, result: Result, facts: Mapping[str, Any]) -> list[str]:
    settings, summary = job.settings, result.summary
    values = None if job.point is None else dict(job.point)
    (point,) = Search([values] * job.trial, range(job.trial, job.trial + 1)).points(0)
    # With no workload loaded, --workload_config has to speak for its settings.
    earlier = {name: value for name, value in result.launch.items() if name != "workload_settings"}
    changes = sameness.changes(earlier, settings, facts, point, summary)
    if summary and summary.status.is_result:
        limit, steps = settings.max_global_steps, summary.global_step
        is_short = summary.status is Status.STEP_LIMIT and limit != steps
        if (limit and limit < steps) or (is_short and not earlier.get("save_checkpoints")):
            changes.append(f"it ended at step {steps}, and max_global_steps is {limit}")
    return changes
