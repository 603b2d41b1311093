"""Checks a suite's results against the expectations in its `expect` tables."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from algoperf.conformance import verdicts as conformance
from algoperf.errors import UsageError
from algoperf.records.summary import Summary
from algoperf.rules.target import Target
from algoperf.storage.files import write_json
from algoperf.suites import overrides
from algoperf.suites.driver import time_limit_failure
from algoperf.suites.plan import Job
from algoperf.suites.results import JobResult
from algoperf.suites.state import SuiteState
from algoperf.user_files import as_number, read_json

BASELINE_VERSION = 1

# Two throughputs compare only if their jobs agree on all of these.
_SETUP_KEYS = (
    "device_kind",
    "device_count",
    "batch_size",
    "workload_config",
    "fake_data",
    "precision",
)

CheckOutcome = Literal["passed", "failed", "skipped"]
Baseline = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Verdict:
    """The result of one check on one job or study."""

    subject: str  # The folder of a job, or of a study's trials.
    check: str
    outcome: CheckOutcome
    message: str
    seconds: float = 0.0


def judge(
    jobs: Sequence[Job],
    results: Mapping[str, JobResult],
    suite_state: SuiteState,
    baseline: Baseline | None,
) -> list[Verdict]:
    """Returns the verdict of every check, first on each job and then on each study."""
    verdicts: list[Verdict] = []
    studies = collections.defaultdict(list)
    for job in jobs:
        verdicts += _check_job(job, results[job.name], suite_state, baseline)
        studies[job.study_folder].append(job)
    for study_jobs in studies.values():
        complete = (job for job in study_jobs if results[job.name].is_complete(job.flags))
        verdicts += _check_study(study_jobs[0], [results[job.name] for job in complete])
    return verdicts


def _outcome(passed: object) -> CheckOutcome:
    return "passed" if passed else "failed"


def _check_job(
    job: Job, result: JobResult, suite_state: SuiteState, baseline: Baseline | None
) -> Iterator[Verdict]:
    """Checks that a job finished in time, and if it did, its own expectations."""
    name, summary, expect = job.name, result.summary, job.expect
    failure, limit = suite_state.jobs[name].failure, suite_state.options.time_limit_sec
    if failure == time_limit_failure(suite_state) or (limit and result.wall_sec > limit):
        yield Verdict(
            name, "time_limit", "failed", time_limit_failure(suite_state), result.wall_sec
        )
        return
    if result.has_lost_its_winner:
        failure = failure or "the trial that beat it is gone; run the suite again to resume it"
    if not (summary and result.is_complete(job.flags)):
        yield Verdict(
            name, "finishes", "failed", failure or "the job has no result", result.wall_sec
        )
        return
    ending = f"the trial ended at step {summary.global_step:,} with the status {summary.status}"
    yield Verdict(name, "finishes", "passed", ending, result.wall_sec)
    if expect.get("finite"):
        step = summary.diverged_at_step
        ending = "did not diverge" if step is None else f"had diverged by step {step:,}"
        message = f"the trial {ending}"
        yield Verdict(name, "finite", _outcome(step is None), message)
    if expect.get("conformance"):
        yield Verdict(name, "conformance", *_check_conformance(suite_state.experiment_dir, name))
    if "goodput" in expect:
        share = (summary.goodput or {}).get("fraction", 0.0)
        message = f"goodput is {share:.3f}, and at least {expect['goodput']:g} is expected"
        outcome = _outcome(share >= expect["goodput"])
        yield Verdict(name, "goodput", *_unless_cut_short(outcome, message, [result]))
    if "throughput" in expect:
        outcome, message = _check_throughput(job, result, baseline)
        yield Verdict(name, "throughput", *_unless_cut_short(outcome, message, [result]))


def _check_conformance(experiment_dir: Path | str, name: str) -> tuple[CheckOutcome, str]:
    """Holds a job against the published runs. It is skipped if the verdict is `unknown`."""
    standings, _ = conformance.check_trials(f"{experiment_dir}/{name}")
    (standing,) = standings.values()
    message = " ".join([standing.reason, *standing.notes]).removesuffix(".")
    if standing.verdict is conformance.Verdict.UNKNOWN:
        return "skipped", message
    return _outcome(standing.verdict is conformance.Verdict.INSIDE), message


def _unless_cut_short(
    outcome: CheckOutcome, message: str, results: Sequence[JobResult]
) -> tuple[CheckOutcome, str]:
    """Turns a failed check into a skipped one if a beaten trial might have passed it by its end."""
    if outcome == "failed" and any(result.was_beaten for result in results):
        return "skipped", f"{message}, but a trial was stopped early as beaten"
    return outcome, message


def _check_throughput(
    job: Job, result: JobResult, baseline: Baseline | None
) -> tuple[CheckOutcome, str]:
    """Compares a job's examples per second with those of the same job in the baseline."""
    if baseline is None:
        return "skipped", "there is no --baseline to compare with"
    if (baseline_job := baseline.get(job.name)) is None:
        return "failed", "the --baseline file has no entry for this job; save a new baseline"
    for key in _SETUP_KEYS:
        if key in baseline_job and baseline_job[key] != result.launch.get(key):
            return "failed", (
                f"{key} is {result.launch.get(key)}, but was {baseline_job[key]} in the baseline, "
                "so their throughputs do not compare"
            )
    rate, baseline_rate = result.examples_per_sec or 0.0, float(baseline_job["examples_per_sec"])
    return _outcome(rate >= job.expect["throughput"] * baseline_rate), (
        f"{rate:,.1f} examples/s is {rate / baseline_rate:.3f} of the baseline's "
        f"{baseline_rate:,.1f}, and at "
        f"least {job.expect['throughput']:g} is expected"
    )


def _check_study(job: Job, results: Sequence[JobResult]) -> Iterator[Verdict]:
    """Checks the expected target and metrics. As in a score, one good trial is enough."""
    summaries = [result.summary for result in results if result.summary]
    if job.expect.get("target"):
        hits = sum(summary.time_to_target_sec is not None for summary in summaries)
        yield Verdict(
            job.study_folder,
            "target",
            _outcome(hits),
            f"{hits} trial(s) of this study reached the target, and at least 1 is expected",
        )
    for metric in job.expect:
        if metric in (*overrides.BOOLEAN_EXPECTATIONS, *overrides.FRACTION_EXPECTATIONS):
            continue
        outcome, message = _check_final_value(metric, job.expect[metric], results)
        yield Verdict(job.study_folder, metric, *_unless_cut_short(outcome, message, results))


def _check_final_value(
    metric: str, bound: float, results: Sequence[JobResult]
) -> tuple[CheckOutcome, str]:
    """Checks whether any trial's last validation value is at least as good as `bound`."""
    finals: list[tuple[float, Summary]] = [
        (float(result.curve.validation[-1]), result.summary)
        for result in results
        if result.summary and result.curve and result.curve.metric == metric
        if len(result.curve.validation) and math.isfinite(result.curve.validation[-1])
    ]
    if not finals:
        return (
            "failed",
            f"no trial of this study ended with a finite validation {metric}, or {metric} is not "
            "the workload's target metric",
        )
    higher_is_better = bool(finals[0][1].higher_is_better)
    target = Target(metric=metric, value=bound, higher_is_better=higher_is_better)
    best = target.best(value for value, _ in finals)
    return _outcome(target.is_hit(best)), (
        f"the best final validation {metric} in this study is {best:.6g}, and at "
        f"{'least' if higher_is_better else 'most'} "
        f"{bound:g} is expected"
    )


def write_baseline(path: Path, results: Mapping[str, JobResult]) -> None:
    """Saves each finished job's throughput, and the setup that it was measured with."""
    jobs = {
        name: {"examples_per_sec": rate, **{key: result.launch.get(key) for key in _SETUP_KEYS}}
        for name, result in results.items()
        if result.summary and result.summary.status.is_result and (rate := result.examples_per_sec)
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"format_version": BASELINE_VERSION, "jobs": jobs})


def read_baseline(path: Path) -> Baseline:
    """Returns each job's throughput and setup from a file that `write_baseline` wrote."""
    content = read_json(path, "--baseline")
    jobs = content.get("jobs") if isinstance(content, dict) else None
    if isinstance(jobs, dict) and content.get("format_version") == BASELINE_VERSION:
        rates = (
            isinstance(j, dict) and as_number(j.get("examples_per_sec")) for j in jobs.values()
        )
        if all(rate and rate > 0 for rate in rates):
            return jobs
    raise UsageError(
        f"--baseline {path} is not a file that --save_baseline of this version wrote. Save the "
        "baseline again."
    )
