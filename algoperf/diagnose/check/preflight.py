"""Plans the runs of a check, and has them carried out."""

import json
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoperf.compat.source_scan import scan_sources
from algoperf.diagnose.check import memory, reading, run_analysis
from algoperf.diagnose.check.findings import Finding, merge_duplicates
from algoperf.diagnose.check.runs import CheckRun, execute
from algoperf.errors import UsageError
from algoperf.records.checkpoints import Checkpoints
from algoperf.records.summary import Status, read_summary
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import read_search
from algoperf.workloads import registry

_SMALLEST_WORKLOAD = "mnist"
_STEPS, _RESUME_STEP, _BATCH_SIZE = 8, 4, 8
_POINTS = 5
_SUBMISSION_FLAGS = (
    "framework",
    "submission_path",
    "tuning_ruleset",
    "tuning_search_space",
    "hparams",
)


def check(settings: Settings, workloads: Sequence[str]) -> list[Finding]:
    """Of `settings`, only what says which submission, which points and which rules is used."""
    found = scan_sources(find_submission(settings))
    findings = list(reading.private_members(found))
    try:
        values = read_search(replace(settings, num_tuning_trials=_POINTS)).values
    except UsageError as error:
        fix = "docs/submissions.md shows the two forms of a search space."
        return merge_duplicates([*findings, Finding("error", "search_space", str(error), fix)])

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as threads:
        plan = _RunPlanner(settings, scratch := Path(name))
        first = [
            plan.watched(),
            plan.run("points", _SMALLEST_WORKLOAD, num_tuning_trials=len(values)),
        ]
        steps = [plan.run("steps", workload) for workload in workloads]
        ranks = [plan.run("ranks", _SMALLEST_WORKLOAD)] * (settings.framework == "pytorch")

        def steps_and_resumes() -> list[CheckRun]:
            execute(steps, scratch)
            if resumes := [run for step in steps if (run := plan.resumed(step))]:
                execute(resumes, scratch)
            return resumes

        resumes = threads.submit(steps_and_resumes)
        execute(first, scratch)
        if ranks and run_analysis.succeeded(first[0]):
            execute(ranks, scratch, ranks=2)
        if run_analysis.succeeded(first[1]):
            large = [name for name in workloads if name != _SMALLEST_WORKLOAD] or workloads
            findings += memory.findings(settings, large)
        runs = [*first, *steps, *resumes.result(), *ranks]
    findings += run_analysis.analyse(runs, found.all_of("dotted") | found.all_of("texts"))
    if values[0] and not any(finding.kind == "missing_hyperparameter" for finding in findings):
        findings += reading.absent_hyperparameters(found, values[0])
    return merge_duplicates(findings)


class _RunPlanner:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._scratch = scratch
        self._flags = {
            name: getattr(settings, name)
            for name in (*_SUBMISSION_FLAGS, "rules", "jax_convention")
        }
        self._flags |= {"experiment_dir": scratch, "fake_data": True, "rng_seed": 0}
        self._flags |= {"device": "cpu", "input_workers": 0, "global_batch_size": _BATCH_SIZE}

    def run(self, purpose: str, workload: str, **more: Any) -> CheckRun:
        config = {
            "tiny": True,
            "max_allowed_runtime_sec": registry.TASKS[workload].max_allowed_runtime_sec + 3600,
        }
        flags = {"workload": workload, "experiment_name": purpose, "max_global_steps": _STEPS}
        flags |= {"workload_config": json.dumps(config), "validation_only": True}
        flags |= {"eval_every_steps": _RESUME_STEP - 1, "checkpoint_every_steps": _RESUME_STEP}
        flags |= {"save_checkpoints": purpose == "steps"}
        return CheckRun(purpose=purpose, flags=self._flags | flags | more)

    def watched(self) -> CheckRun:
        limits = {"max_global_steps": run_analysis.WATCHED_STEPS.stop, "eval_every_steps": 1000}
        return self.run("watch", _SMALLEST_WORKLOAD, **limits)

    def resumed(self, unbroken: CheckRun) -> CheckRun | None:
        """Leaves its folder as a kill would have, some steps after a checkpoint."""
        if not run_analysis.succeeded(unbroken):
            return None
        (trial,) = (self._scratch / "steps").glob(
            f"{unbroken.workload}_{self._flags['framework']}/trial_1"
        )
        checkpoints = Checkpoints(trial)
        for step in (step for step in checkpoints.steps() if step > _RESUME_STEP):
            checkpoints.remove(step)
        if summary := read_summary(trial):
            replace(summary, status=Status.RUNNING).write(trial)
        return CheckRun(purpose="resume", flags=unbroken.flags | {"resume_last_run": True})
