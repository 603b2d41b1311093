"""One go at a suite: the plan, the checks, the jobs and the verdicts."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError, require_writable
from algoperf.records.suite_folder import SuiteFolder, SuiteOutput
from algoperf.storage import client
from algoperf.suites import expectations, preflight
from algoperf.suites.driver import Driver
from algoperf.suites.executors import make_executor
from algoperf.suites.executors.base import JobState
from algoperf.suites.options import DEVICES
from algoperf.suites.plan import Job, plan_jobs
from algoperf.suites.results import JobResult, read_results
from algoperf.suites.state import JobRecord, SuiteState
from algoperf.suites.suite import Suite


class SuiteRun:
    """Making one writes nothing. A dry run needs no data, no cluster and no bucket."""

    def __init__(
        self, suite: Suite, experiment_dir: Path | str, output: SuiteOutput, *, dry_run: bool
    ) -> None:
        self.suite, self.experiment_dir, self.output = suite, experiment_dir, output
        self.jobs = plan_jobs(suite, experiment_dir)
        self.executor = make_executor(suite.options, output.logs)
        self.placement = self.executor.describe(self.jobs)
        path = suite.options.baseline
        self._baseline = expectations.read_baseline(path) if path else None
        if not dry_run:
            self._require_runnable()
        is_here = self.executor.sees_our_files and not dry_run
        self._data = preflight.check_workloads(self.jobs, data_is_here=is_here)
        self.results: dict[str, JobResult] = {}
        if not (dry_run and client.is_url(experiment_dir)):
            self._read_results()
            notes, missing = SuiteState.read(experiment_dir).notes, {j.name for j in self.missing}
            for job in (j for j in self.jobs if j.name in notes and j.name not in missing):
                preflight.require_same_setup(job, notes[job.name].setup, self._setup(job))

    @property
    def missing(self) -> list[Job]:
        def is_complete(job: Job) -> bool:
            result = self.results.get(job.name)
            return bool(result and result.is_complete(job.flags.get("max_global_steps")))

        return [job for job in self.jobs if not is_complete(job)]

    def worst_case_hours(self) -> tuple[float | None, float | None]:
        """Machine hours of the missing jobs: by their budgets, and by the time limit."""
        options, budgets = self.suite.options, [job.budget_sec for job in self.missing]
        limit, per_sec = options.time_limit_sec, options.nodes * options.num_slices / 3600
        capped = [min(budget, limit or budget) for budget in budgets if budget is not None]
        by_budgets = per_sec * sum(capped) if len(capped) == len(budgets) else None
        return by_budgets, limit and per_sec * limit * len(budgets)

    def run(self, should_stop: Callable[[], bool]) -> list[expectations.Verdict] | None:
        """None if it was stopped or cancelled."""
        with SuiteFolder(self.experiment_dir).locked(self.output.path):
            self.output.create()
            self._read_results()
            journal = self._take_up_journal()
            if not Driver(self.jobs, self.results, self.executor, journal).run(should_stop):
                return None
        self._read_results()
        return expectations.judge(self.jobs, self.results, journal, self._baseline)

    def _require_runnable(self) -> None:
        if not client.is_url(self.experiment_dir):
            require_writable(Path(self.experiment_dir), "--experiment_dir")
        require_writable(self.output.path, "--output_dir")
        self.executor.check(self.jobs)

    def _read_results(self) -> None:
        self.results = read_results(self.experiment_dir, (job.name for job in self.jobs))
        preflight.require_same_trials(self.jobs, self.results, self._data)

    def _take_up_journal(self) -> SuiteState:
        """A job that an earlier go has left running is waited for, and not started twice."""
        journal, options = SuiteState.read(self.experiment_dir), self.suite.options
        before = journal.options
        for name in (name for name, state in journal.states().items() if state is JobState.ENDED):
            journal.notes[name].handle = None
        has_moved = (before.executor, before.cluster) != (options.executor, options.cluster)
        if journal.handles and has_moved:
            raise UsageError(
                f"{self.experiment_dir} still has jobs on {before.cluster or before.executor}. "
                "Wait for them, or run `algoperf suite cancel`."
            )
        notes, missing = {}, {job.name for job in self.missing}
        for job in self.jobs:
            new = JobRecord(
                flags=dict(job.flags), command=self.executor.command(job), setup=self._setup(job)
            )
            old = journal.notes.get(job.name, new)
            if old.handle:
                preflight.require_same_launch(job, old, new)
            is_to_start = job.name in missing and not old.handle
            notes[job.name] = (
                replace(new, launches=old.launches, log=old.log) if is_to_start else old
            )
        others = {
            name: its for name, its in journal.notes.items() if its.launches and name not in notes
        }
        journal.suite, journal.options, journal.notes = self.suite.name, options, notes | others
        journal.folder.set_cancelled(False)
        journal.write()
        return journal

    def _setup(self, job: Job) -> dict[str, Any]:
        ours = {name: getattr(self.suite.options, name) for name in (*DEVICES, "cores")}
        return ours | {"env": dict(job.env)}
