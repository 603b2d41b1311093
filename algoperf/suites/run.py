"""Runs one invocation of a suite: it plans, checks, runs the jobs and returns the verdicts."""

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
from algoperf.suites.options import DEVICE_OPTIONS
from algoperf.suites.plan import Job, plan_jobs
from algoperf.suites.quote import Quote, quote_for
from algoperf.suites.results import JobResult, read_results
from algoperf.suites.state import JobRecord, SuiteState
from algoperf.suites.suite import Suite

# If one of these options changes, an executor no longer sees the jobs that are under way.
_PLACE_OPTIONS = ("executor", "cluster", "project", "zone", "namespace")


class SuiteRun:
    """One invocation of a suite in an experiment folder.

    Constructing it plans and checks the jobs, and writes nothing. `run` then starts them. A dry run
    needs no data, no cluster and no bucket.
    """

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
        data_is_here = self.executor.shares_file_system and not dry_run
        self._data = preflight.check_workloads(self.jobs, data_is_here=data_is_here)
        self.results: dict[str, JobResult] = {}
        if not (dry_run and client.is_url(experiment_dir)):
            self._read_results()
            preflight.require_one_code_per_entry(self.unfinished_jobs)
            records = SuiteState.read(experiment_dir).jobs
            unfinished = {job.name for job in self.unfinished_jobs}
            for job in self.jobs:
                if job.name in records and job.name not in unfinished:
                    preflight.require_same_setup(job, records[job.name].setup, self._setup(job))

    @property
    def unfinished_jobs(self) -> list[Job]:
        def is_complete(job: Job) -> bool:
            result = self.results.get(job.name)
            return bool(result and result.is_complete(job.flags))

        return [job for job in self.jobs if not is_complete(job)]

    def quote(self) -> Quote:
        """Returns the price of the unfinished jobs."""
        return quote_for(self.unfinished_jobs, self.suite.options)

    def run(self, should_stop: Callable[[], bool]) -> list[expectations.Verdict] | None:
        """Runs the unfinished jobs and returns all verdicts, or None if stopped or cancelled."""
        with SuiteFolder(self.experiment_dir).locked(self.output.path):
            self.output.create()
            suite_state = self._update_state()
            if not Driver(self.jobs, self.results, self.executor, suite_state, should_stop).run():
                return None
        self._read_results()
        return expectations.judge(self.jobs, self.results, suite_state, self._baseline)

    def _require_runnable(self) -> None:
        if not client.is_url(self.experiment_dir):
            require_writable(Path(self.experiment_dir), "--experiment_dir")
        require_writable(self.output.path, "--output_dir")
        self.executor.check(self.jobs)

    def _read_results(self) -> None:
        """Reads the jobs' results, and refuses any that came from different settings."""
        self.results = read_results(self.experiment_dir, (job.name for job in self.jobs))
        preflight.require_same_trials(self.jobs, self.results, self._data)

    def _update_state(self) -> SuiteState:
        """Merges this invocation's jobs into suite.json, and returns the new state.

        A job that an earlier invocation left running keeps its handle, so that it is waited for and
        not started twice.
        """
        suite_state, options = SuiteState.read(self.experiment_dir), self.suite.options
        for name, job_state in suite_state.states().items():
            if job_state is JobState.ENDED:
                suite_state.jobs[name].handle = None
        self._read_results()  # Only now, or a job that has just finished would seem to have died.
        old_options = suite_state.options
        for name in _PLACE_OPTIONS if suite_state.handles else ():
            if (old_value := getattr(old_options, name)) != getattr(options, name):
                raise UsageError(
                    f"{self.experiment_dir} still has jobs on "
                    f"{old_options.cluster or old_options.executor}, for which {name} was "
                    f"{old_value or 'unset'}. Wait for them, or run `algoperf suite cancel`."
                )
        if suite_state.handles and old_options.parallel != options.parallel:
            self.executor.apply_parallel(list(suite_state.handles.values()))
        records, unfinished = {}, {job.name for job in self.unfinished_jobs}
        for job in self.jobs:
            new_record = JobRecord(
                flags=dict(job.flags), command=self.executor.command(job), setup=self._setup(job)
            )
            old_record = suite_state.jobs.get(job.name, new_record)
            if old_record.handle:
                preflight.require_same_launch(job, old_record, new_record)
            needs_launch = job.name in unfinished and not old_record.handle
            records[job.name] = (
                replace(new_record, launches=old_record.launches, log=old_record.log)
                if needs_launch
                else old_record
            )
        unlisted_records = {
            name: record
            for name, record in suite_state.jobs.items()
            if record.launches and name not in records
        }
        suite_state.suite, suite_state.options, suite_state.jobs = (
            self.suite.name,
            options,
            records | unlisted_records,
        )
        suite_state.folder.set_cancelled(False)
        suite_state.write()
        return suite_state

    def _setup(self, job: Job) -> dict[str, Any]:
        """Returns what affects a job's speed but is not among its flags."""
        resources = {name: getattr(self.suite.options, name) for name in (*DEVICE_OPTIONS, "cores")}
        return resources | {"env": dict(job.env)}
