"""Plans and executes the runs of `algoperf check`, and collects all the findings."""

import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoperf.compat.source_scan import scan_sources
from algoperf.diagnose.check import memory, run_analysis, static_checks
from algoperf.diagnose.check.findings import Finding, merge_duplicates
from algoperf.diagnose.check.runs import CheckRun, execute
from algoperf.errors import UsageError
from algoperf.records.checkpoints import Checkpoints
from algoperf.records.summary import Status, read_summary
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload_name import name_of
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import read_search
from algoperf.workloads import registry

SMALLEST_WORKLOAD = "mnist"
_STEPS, _RESUME_STEP, _BATCH_SIZE = 8, 4, 8
_POINTS = 5  # How many sets of hyperparameters to try.
_COMPARED_POINTS = 200  # How many to draw, to see which hyperparameters the search varies.
_SUBMISSION_FLAGS = (
    "framework",
    "submission_path",
    "tuning_ruleset",
    "tuning_search_space",
    "hparams",
)


def check(settings: Settings, workloads: Sequence[str]) -> list[Finding]:
    """Returns the findings for a submission on these workloads, with the most severe first.

    Only the settings that choose the submission, its hyperparameters and the rules are used.
    `CheckRun` describes the five kinds of run.
    """
    scan = scan_sources(find_submission(settings))
    findings = list(static_checks.private_members(scan))
    try:
        values = read_search(replace(settings, num_tuning_trials=_COMPARED_POINTS)).values
    except UsageError as error:
        fix = "Write the search space in one of the two forms that docs/submissions.md shows."
        return merge_duplicates([*findings, Finding("error", "search_space", str(error), fix)])

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as threads:
        planner = RunPlanner(settings, scratch := Path(name))
        watch = planner.watched()
        points = planner.run("points", SMALLEST_WORKLOAD, num_tuning_trials=len(values[:_POINTS]))
        steps = [planner.run("steps", workload) for workload in workloads]
        ranks = [planner.run("ranks", SMALLEST_WORKLOAD)] if settings.framework == "pytorch" else []

        def steps_and_resumes() -> list[CheckRun]:
            execute(steps, scratch)
            if resumes := [run for step in steps if (run := planner.resumed(step))]:
                execute(resumes, scratch)
            return resumes

        resumes = threads.submit(steps_and_resumes)
        execute([watch, points], scratch)
        if ranks and run_analysis.succeeded(watch):
            execute(ranks, scratch, ranks=2)
        if run_analysis.succeeded(points):
            large_workloads = [name for name in workloads if name != SMALLEST_WORKLOAD] or workloads
            findings += memory.findings(settings, large_workloads)
        runs = [watch, points, *steps, *resumes.result(), *ranks]
    source_names = scan.union_of("dotted") | scan.union_of("texts")
    findings += run_analysis.analyse(runs, source_names, _tuned_names(values))
    if values[0] and not any(finding.kind == "missing_hyperparameter" for finding in findings):
        findings += static_checks.absent_hyperparameters(scan, values[0])
    return merge_duplicates(findings)


def _tuned_names(values: Sequence[dict[str, Any] | None]) -> set[str]:
    """Returns the hyperparameters whose value is not the same in all points."""
    first, *others = (point or {} for point in values)
    return {name for name in first if any(point[name] != first[name] for point in others)}


class RunPlanner:
    """Makes the flags of each run: a few steps of a tiny model, on fake data and on the CPU."""

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._scratch = scratch
        self._flags = {
            name: getattr(settings, name)
            for name in (*_SUBMISSION_FLAGS, "rules", "jax_convention")
        }
        self._flags |= {"experiment_dir": scratch, "fake_data": True, "rng_seed": 0}
        self._flags |= {"device": "cpu", "input_workers": 0, "global_batch_size": _BATCH_SIZE}

    def run(self, purpose: str, workload: str, **overrides: Any) -> CheckRun:
        """Returns a run that only its step limit ends, and neither its budget nor its target."""
        task = registry.TASKS.get(workload)
        budget_sec = 3600 + (task.max_allowed_runtime_sec if task else 0)
        config = {"tiny": True, "max_allowed_runtime_sec": budget_sec}
        flags = {"workload": workload, "experiment_name": purpose, "max_global_steps": _STEPS}
        flags |= {"workload_config": json.dumps(config), "validation_only": True}
        flags |= {"eval_every_steps": _RESUME_STEP - 1, "checkpoint_every_steps": _RESUME_STEP}
        flags |= {"save_checkpoints": purpose == "steps", "stop_at_target": False}
        if task is None:  # A user's workload may have no fake data, so it reads its own.
            flags["fake_data"] = False
        return CheckRun(purpose=purpose, flags=self._flags | flags | overrides)

    def watched(self) -> CheckRun:
        """Returns the longer run in which host syncs and recompilations are watched for."""
        limits = {"max_global_steps": run_analysis.WATCHED_STEPS.stop, "eval_every_steps": 1000}
        return self.run("watch", SMALLEST_WORKLOAD, **limits)

    def resumed(self, original: CheckRun) -> CheckRun | None:
        """Returns a run that resumes `original` from the middle, or None if `original` failed.

        It first rewinds the trial's folder to look as if a kill had come some steps after a
        checkpoint.
        """
        if not run_analysis.succeeded(original):
            return None
        (trial,) = (self._scratch / "steps").glob(
            f"{name_of(original.workload)}_{self._flags['framework']}/trial_1"
        )
        checkpoints = Checkpoints(trial)
        for step in (step for step in checkpoints.steps() if step > _RESUME_STEP):
            checkpoints.remove(step)
        if summary := read_summary(trial):
            replace(summary, status=Status.RUNNING).write(trial)
        return CheckRun(purpose="resume", flags=original.flags | {"resume_last_run": True})
