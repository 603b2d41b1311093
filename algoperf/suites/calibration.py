"""Sets targets and budgets as AlgoPerf did (Dahl et al., 2023, arXiv:2306.07179, section 5).

Standard algorithms are tuned for a fixed number of steps, and the best trial is rerun with new
seeds. The reruns' median result is the target, and their median time, plus a third, is the budget.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from algoperf.errors import UsageError
from algoperf.records.summary import Summary
from algoperf.runner.loading.workload import WORKLOAD_FILE
from algoperf.suites.options import DEVICE_OPTIONS, SuiteOptions
from algoperf.suites.overrides import Overrides
from algoperf.suites.plan import NO_BUDGET_SEC, Job, plan_jobs
from algoperf.suites.results import JobResult
from algoperf.suites.run import SuiteRun
from algoperf.suites.suite import FORMAT_VERSION, Entry, Suite

STANDARD_ALGORITHMS = "adamw,nadamw,momentum,nesterov"
TRIALS, SEEDS = 10, 5
ALLOWANCE = 4 / 3  # A submission gets this multiple of the time and steps that set the target.

_EVALS_IN_TUNING, _EVALS_IN_A_RERUN, _EVALS_IN_A_BUDGET = 4, 10, 20


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The new targets and budget of one workload, and the measurements behind them."""

    workload: str
    metric: str
    steps: int
    algorithm: str  # The algorithm that won the tuning.
    point: Mapping[str, Any] | None  # The winning hyperparameters.
    best_values: list[float]  # Each rerun's best validation value.
    seconds: dict[str, float]  # The reruns' median submission time in each framework.
    settings: dict[str, Any]  # The new figures, in the form that --workload_config takes.


def tuning_suite(suite: Suite, experiment_dir: Path | str) -> Suite:
    """Returns the suite that tunes each algorithm once, in each workload's first framework."""
    jobs, workloads, forced_overrides = plan_jobs(suite, experiment_dir), [], {}
    if any(job.flags.get("stop_beaten_trials") for job in jobs):
        raise UsageError(
            "A calibration compares whole trials. Drop stop_beaten_trials and score_only."
        )
    for workload in suite.workloads:
        first_job = next((job for job in jobs if job.workload == workload.name), None)
        if first_job is None:
            raise UsageError(
                f"{workload.name} does not run in {' or '.join(suite.frameworks)}. Pass other "
                "--frameworks."
            )
        workloads.append(replace(workload, frameworks=[first_job.framework]))
        fixed_steps = _fixed_steps(_steps(suite, first_job), _EVALS_IN_TUNING)
        forced_overrides[workload.name] = fixed_steps | Overrides(flags={"validation_only": True})
    options = replace(suite.options, studies=1, baseline=None)
    return replace(suite, options=options, workloads=workloads, forced_overrides=forced_overrides)


def rerun_suite(suite: Suite, tuning: SuiteRun) -> Suite:
    """Returns the suite that reruns each workload's best trial in every framework.

    The reruns use new seeds.
    """
    winners = {workload.name: _best_job(tuning, workload.name) for workload in suite.workloads}
    forced_overrides = {
        name: _fixed_steps(job.flags["max_global_steps"], _EVALS_IN_A_RERUN)
        | Overrides(flags={} if job.point is None else {"hparams": dict(job.point)})
        for name, job in winners.items()
    }
    submissions = []
    for entry in suite.submissions:
        if workloads_won := [name for name, job in winners.items() if job.submission == entry.name]:
            submissions.append(replace(entry, workloads=workloads_won))
    options = replace(suite.options, seed=suite.options.seed + 1, trials=1, baseline=None)
    return replace(
        suite, options=options, submissions=submissions, forced_overrides=forced_overrides
    )


def conclude(reruns: SuiteRun) -> list[Calibration]:
    """Returns each workload's calibration, from its finished reruns."""
    names = [workload.name for workload in reruns.suite.workloads]
    return [
        _calibration([j for j in reruns.jobs if j.workload == n], reruns.results) for n in names
    ]


def _steps(suite: Suite, job: Job) -> int:
    """Returns the steps to train for: --max_global_steps, or else 3/4 of the step hint."""
    if steps := suite.command_line.flags.get("max_global_steps"):
        return int(steps)
    if hint := job.workload_setting("step_hint"):
        return max(1, round(hint / ALLOWANCE))
    raise UsageError(
        f"{job.workload} has no known step hint. Give the number of steps to train it for in "
        "--max_global_steps."
    )


def _fixed_steps(steps: int, evals: int) -> Overrides:
    """Returns flags that make a trial train for exactly `steps`, whatever its target and budget."""
    flags = {
        "max_global_steps": steps,
        "eval_every_steps": math.ceil(steps / evals),
        "workload_config": {"step_hint": steps, "max_allowed_runtime_sec": NO_BUDGET_SEC},
        "stop_at_target": False,
        "skip_evals": False,
    }
    return Overrides(flags=flags)


def _best_job(tuning: SuiteRun, workload: str) -> Job:
    """Returns the tuning job with the best validation value on a workload.

    A job that crashed or diverged is left out, and does not stop the calibration.
    """
    unfinished = {job.name for job in tuning.unfinished_jobs}
    scores = {
        job.name: _signed(summary, summary.best_validation_value)
        for job in tuning.jobs
        if job.workload == workload and job.name not in unfinished
        if (summary := tuning.results[job.name].summary) and summary.diverged_at_step is None
        if summary.best_validation_value is not None
    }
    if not scores:
        raise OSError(
            f"No tuning trial of {workload} ran to its end without diverging. Check the jobs' "
            "logs, or tune with more --trials."
        )
    return max((job for job in tuning.jobs if job.name in scores), key=lambda job: scores[job.name])


def _signed(summary: Summary, value: float) -> float:
    """Returns `value`, negated if lower is better, so that a higher result is always better."""
    return value if summary.higher_is_better else -value


def _calibration(jobs: Sequence[Job], results: Mapping[str, JobResult]) -> Calibration:
    """Derives one workload's targets and budget from its reruns."""
    runs = [
        (job, summary, results[job.name].curve)
        for job in jobs
        if (summary := results[job.name].summary)
    ]
    job, first_summary, _ = runs[0]
    sign, steps = _signed(first_summary, 1), job.flags["max_global_steps"]
    # A rerun with no finite eval counts as the worst result. Dropping it would inflate the median.
    values = [
        -sign * math.inf if (value := summary.best_validation_value) is None else value
        for _, summary, _ in runs
    ]
    if not math.isfinite(target := statistics.median(values)):
        raise OSError(f"Most reruns of {job.workload} diverged. Tune with more --trials.")
    seconds = {
        framework: statistics.median(
            summary.submission_sec for j, summary, _ in runs if j.framework == framework
        )
        for framework in dict.fromkeys(j.framework for j in jobs)
    }
    budget_sec = ALLOWANCE * max(seconds.values())
    settings = {
        "validation_target_value": target,
        "step_hint": round(ALLOWANCE * steps),
        "max_allowed_runtime_sec": float(f"{budget_sec:.3g}"),
        "eval_period_time_sec": float(f"{budget_sec / _EVALS_IN_A_BUDGET:.2g}"),
    }
    # The test target is the worst test result among the reruns that met the validation target.
    tests = [
        float(np.max(sign * finite))
        for (_, _, curve), value in zip(runs, values, strict=True)
        if curve and sign * value >= sign * target
        if len(finite := curve.test[np.isfinite(curve.test)])
    ]
    if tests:
        settings["test_target_value"] = sign * min(tests)
    return Calibration(
        workload=job.workload,
        metric=first_summary.target_metric_name,
        steps=steps,
        algorithm=job.submission,
        point=job.point,
        best_values=values,
        seconds=seconds,
        settings=settings,
    )


def calibrated_yaml(suite: Suite, calibrations: Sequence[Calibration]) -> str:
    """Returns a suite file with the new figures, and the flags and hardware that they came from."""
    measured_flags = {k: v for k, v in suite.command_line.flags.items() if k != "max_global_steps"}
    workloads = []
    for entry, calibration in zip(suite.workloads, calibrations, strict=True):
        overrides = entry.overrides | Overrides(flags=measured_flags)
        flags: dict[str, Any] = {"workload_config": calibration.settings}
        if "max_global_steps" in (suite.overrides | entry.overrides).flags:
            flags["max_global_steps"] = calibration.settings["step_hint"]
        workloads.append(_as_table(replace(entry, overrides=overrides | Overrides(flags=flags))))
    machine = {
        name: getattr(suite.options, name) for name in (*DEVICE_OPTIONS, "cores", "memory_gib")
    }
    machine_options = {k: v for k, v in machine.items() if v != getattr(SuiteOptions(), k)}
    other_options = {k: v for k, v in suite.file_options.items() if k not in (*machine, "hardware")}
    table = {
        "format_version": FORMAT_VERSION,
        **_with_absolute_paths(other_options | machine_options | {"frameworks": suite.frameworks}),
        **_tables_of(suite.overrides),
        "submissions": [_as_table(entry) for entry in suite.submissions],
        "workloads": workloads,
    }
    return yaml.safe_dump(table, sort_keys=False, allow_unicode=True)


def _as_table(entry: Entry) -> dict[str, Any]:
    """Returns an entry as a suite file would write it."""
    is_file = WORKLOAD_FILE.fullmatch(entry.path)
    table = {
        "name": entry.name,
        "path": str(Path(entry.path).absolute()) if is_file else entry.path,
    }
    limits = {"frameworks": entry.frameworks, "workloads": entry.workloads}
    return (
        table | {key: names for key, names in limits.items() if names} | _tables_of(entry.overrides)
    )


def _tables_of(overrides: Overrides) -> dict[str, Any]:
    """Returns those of the `flags`, `env` and `expect` tables that are not empty."""
    return {key: _with_absolute_paths(table) for key, table in vars(overrides).items() if table}


def _with_absolute_paths(table: Mapping[str, Any]) -> dict[str, Any]:
    return {k: str(v.absolute()) if isinstance(v, Path) else v for k, v in table.items()}
