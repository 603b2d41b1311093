"""Starts, watches and restarts a suite's jobs, until each has a result or has failed."""

import collections
import contextlib
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from absl import logging

from algoperf.errors import OutageError
from algoperf.records.summary import Summary
from algoperf.runner.resume.source_check import require_same_sources
from algoperf.runner.run_order import Wins
from algoperf.suites.executors.base import Executor, JobState, TransientError
from algoperf.suites.failures import JobFailure, read_failure
from algoperf.suites.plan import Job
from algoperf.suites.results import JobResult, read_result
from algoperf.suites.state import SuiteState

T = TypeVar("T")

_GRACE_SEC = 60  # A job that is told to stop gets this long to write its checkpoint.
_MAX_FAILED_POLLS = 20
_MAX_FAILED_SUBMITS = 10
_MAX_OUTAGES = 20  # In a row. Each has lasted until the deadline of a request to the bucket.
_MAX_SUBMIT_DELAY_SEC = 60


def time_limit_failure(suite_state: SuiteState) -> str:
    """Returns the failure that is recorded for a job that ran past the time limit."""
    return f"the job exceeded its time limit of {suite_state.options.time_limit}"


class Driver:
    """Polls an executor in a loop, and keeps the suite's state file up to date.

    It submits waiting jobs, restarts those that end with no result, and enforces the time limit.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        results: Mapping[str, JobResult],
        executor: Executor,
        suite_state: SuiteState,
        should_stop: Callable[[], bool],
    ) -> None:
        self._jobs, self._executor, self._state = {j.name: j for j in jobs}, executor, suite_state
        self._options, self._records = suite_state.options, suite_state.jobs
        self._should_stop = should_stop
        self._spent_sec = {name: results[name].wall_sec for name in self._jobs}
        self._summaries = {name: results[name].summary for name in self._jobs}
        # The failures after which each job was restarted.
        self._failures: dict[str, list[JobFailure]] = {name: [] for name in self._jobs}
        self._seen_running_at: dict[str, float] = {}  # For the jobs that ran at the last poll.
        self._stopped_at: dict[str, float] = {}
        self._failed_polls = self._failed_submits = 0
        self._next_submit_at = 0.0
        self._waiting: list[Job] = []
        for job in jobs:
            record = self._records[job.name]
            record.failure = None
            if not record.handle and not results[job.name].is_complete(job.flags):
                self._queue(job)
        self._put_likely_winners_first()

    def run(self) -> bool:
        """Runs the jobs to their end and returns True, or False if it is stopped or cancelled.

        Raises UsageError as soon as a job has found that its code or search space was edited, and
        OutageError if the bucket stays out of reach.
        """
        try:
            return self._run()
        finally:
            self._wind_down()
            self._state.write()

    def _run(self) -> bool:
        while self._waiting or self._state.handles.keys() & self._jobs.keys():
            states, polled_at = self._poll(), time.monotonic()
            # Check this after the poll, so that a job that `cancel` ended is not taken for a crash.
            if self._must_end():
                return False
            for name, state in states.items():
                self._handle_state(name, state, polled_at)
            self._submit()
            next_poll_at = time.monotonic() + self._executor.poll_sec
            deadline = next_poll_at if self._state.handles else self._next_submit_at
            while time.monotonic() < min(deadline, next_poll_at) and not self._should_stop():
                time.sleep(0.1)
        return True

    def _must_end(self) -> bool:
        return self._should_stop() or self._despite_outages(self._state.folder.is_cancelled)

    def _despite_outages(self, use_experiment_dir: Callable[[], T]) -> T:
        """Calls a function that uses --experiment_dir, and repeats it while the bucket is out.

        No job can be judged or recorded without the bucket, so the driver does nothing meanwhile.
        """
        for _ in range(_MAX_OUTAGES):
            try:
                return use_experiment_dir()
            except OutageError as error:
                if self._should_stop():
                    raise
                logging.warning("%s The jobs go on, and the suite waits for the bucket.", error)
        return use_experiment_dir()

    def _queue(self, job: Job) -> None:
        """Puts a job in line to be started, or fails it if its time is already used up."""
        if self._is_over_time_limit(job.name):
            self._fail(job.name, time_limit_failure(self._state))
        else:
            self._waiting.append(job)

    def _put_likely_winners_first(self) -> None:
        """Reorders the waiting jobs of each study that stops beaten trials, by the wins so far.

        A study keeps its places in the line, so the order of the studies stays as planned.
        """
        studies = collections.defaultdict(list)
        for job in self._jobs.values():
            if summary := self._summaries[job.name]:
                studies[job.entry, job.study_folder].append(summary)
        wins: dict[str, Wins] = collections.defaultdict(Wins)
        for (entry, _), summaries in studies.items():
            wins[entry].add_study(summaries)
        places = collections.defaultdict(list)
        for place, job in enumerate(self._waiting):
            if job.flags.get("stop_beaten_trials"):
                places[job.study_folder].append(place)
        for study_places in places.values():
            jobs = [self._waiting[place] for place in study_places]
            jobs.sort(key=lambda job: (wins[job.entry].rank(job.workload, job.point), job.trial))
            for place, job in zip(study_places, jobs, strict=True):
                self._waiting[place] = job

    def _is_over_time_limit(self, name: str) -> bool:
        limit = self._options.time_limit_sec
        return limit is not None and self._spent_sec[name] > limit

    def _poll(self) -> dict[str, JobState]:
        """Returns the state of each started job, or nothing if the executor does not answer."""
        try:
            states = self._state.states(self._executor)
        except OSError as error:  # A scheduler that is silent for a while has not lost the jobs.
            self._failed_polls += 1
            if self._failed_polls > _MAX_FAILED_POLLS:
                raise
            logging.warning("Could not read the jobs' states, and will try again: %s", error)
            return {}
        self._failed_polls = 0
        return states

    def _submit(self) -> None:
        """Starts waiting jobs. After a transient failure, it sets a time for the next attempt."""
        if not self._waiting or self._failed_polls or time.monotonic() < self._next_submit_at:
            return
        try:
            self._start_jobs()
        except TransientError as error:
            delay_sec = min(2**self._failed_submits, _MAX_SUBMIT_DELAY_SEC)
            self._failed_submits += 1
            # While the suite has jobs in the queue, the end of one may make room for the next.
            if self._failed_submits >= _MAX_FAILED_SUBMITS and not self._state.handles:
                raise OSError(
                    f"{self._failed_submits} attempts to submit the jobs have failed. Run the same "
                    f"command again once this is resolved: {error}"
                ) from None
            self._next_submit_at = time.monotonic() + delay_sec
            logging.warning("Could not submit, and will try again in %d s: %s", delay_sec, error)

    def _start_jobs(self) -> None:
        """Starts as many waiting jobs as the executor has room for, and records their handles."""
        handles = list(self._state.handles.values())
        for batch in self._executor.submit(list(self._waiting), handles):
            for job, handle in batch:
                record = self._records[job.name]
                record.handle, record.log = handle, self._executor.log_of(job, handle)
                record.launches += 1
                self._waiting.remove(job)
                logging.info("Started %s", job.name)
            if batch:
                self._despite_outages(self._state.write)
                self._failed_submits = 0
            self._executor.confirm()
            if self._must_end():
                return

    def _handle_state(self, name: str, state: JobState, polled_at: float) -> None:
        """Acts on one job's polled state: handles its end, or holds it to the time limit.

        A job is charged only from the first poll that saw it run. The poll before that may be long
        ago, if a submission was slow or the bucket was out.
        """
        record, seen_running_at = self._records[name], self._seen_running_at.pop(name, polled_at)
        assert record.handle
        if state in (JobState.ENDED, JobState.REFUSED):
            record.handle = None
            if name in self._jobs:  # Any other job was left running by an earlier suite.
                self._handle_end(self._jobs[name], may_restart=state is JobState.ENDED)
            self._despite_outages(self._state.write)
        elif state is JobState.RUNNING and name in self._jobs:
            self._spent_sec[name] += polled_at - seen_running_at
            self._seen_running_at[name] = polled_at
            if self._is_over_time_limit(name):
                self._stop_for_time_limit(name, record.handle)

    def _stop_for_time_limit(self, name: str, handle: str) -> None:
        """Tells a job to stop, or kills it if it was told so long ago and is still running."""
        try:
            if name not in self._stopped_at:
                self._executor.stop([handle])
                self._stopped_at[name] = time.monotonic()
            elif time.monotonic() - self._stopped_at[name] > _GRACE_SEC:
                self._executor.stop([handle], at_once=True)
        except TransientError as error:
            logging.warning("Could not stop %s, and will try again: %s", name, error)

    def _handle_end(self, job: Job, *, may_restart: bool) -> None:
        """Decides whether a job that has ended is finished, is restarted or has failed."""
        name = job.name
        result = self._despite_outages(lambda: read_result(self._state.experiment_dir, name))
        if name in self._stopped_at:
            self._fail(name, time_limit_failure(self._state))
        elif result.summary and result.is_complete(job.flags):
            remaining = len(self._waiting) + len(self._state.handles)
            message = "Finished %s with the status %s. %d job(s) are left."
            logging.info(message, name, result.summary.status, remaining)
            self._summaries[name] = result.summary
            self._put_likely_winners_first()
        else:
            # If the job has found its files changed, the whole suite ends here.
            self._despite_outages(lambda: require_same_sources(job.settings))
            # The polls miss the time between a job's start or end and the nearest of them.
            self._spent_sec[name] = max(self._spent_sec[name], result.wall_sec)
            self._restart_or_fail(job, result.summary, may_restart=may_restart)

    def _restart_or_fail(self, job: Job, summary: Summary | None, *, may_restart: bool) -> None:
        """Restarts a job that has no result, unless it would only fail in the same way again."""
        name, earlier_failures = job.name, self._failures[job.name]
        # A launch that ended before its trial began has left the summary of the one before it.
        is_new_summary, self._summaries[name] = summary != self._summaries[name], summary
        failure = read_failure(summary if is_new_summary else None, self._records[name].log)
        if not may_restart or len(earlier_failures) >= self._options.max_restarts:
            self._fail(name, failure.reason)
        elif failure.is_own_error and failure in earlier_failures:
            self._fail(
                name, f"{failure.reason}. It failed in this way twice, so it is not restarted"
            )
        else:
            earlier_failures.append(failure)
            counts = len(earlier_failures), self._options.max_restarts
            logging.warning("%s: %s. Restart %d of %d.", name, failure.reason, *counts)
            self._queue(job)

    def _fail(self, name: str, reason: str) -> None:
        self._records[name].failure = reason
        logging.error("%s failed: %s.", name, reason)

    def _wind_down(self) -> None:
        """Stops the jobs that are still running, if they are local or the suite was cancelled.

        Otherwise a cluster's jobs keep running, and the next `suite run` picks them up.
        """
        handles = [handle for name, handle in self._state.handles.items() if name in self._jobs]
        if not handles:
            return
        keeps_jobs = self._executor.jobs_outlive_driver
        with contextlib.suppress(OutageError):  # `suite cancel` stops the jobs itself too.
            keeps_jobs = keeps_jobs and not self._state.folder.is_cancelled()
        if keeps_jobs:
            message = "The jobs keep running on the cluster. `algoperf suite cancel %s` stops them."
            logging.warning(message, shlex.quote(str(self._state.experiment_dir)))
        else:
            logging.warning("Stopping %d job(s). Each writes a checkpoint first.", len(handles))
            stop_and_wait(self._executor, handles)


def stop_and_wait(executor: Executor, handles: Sequence[str]) -> None:
    """Tells jobs to stop. Local jobs are waited for, and killed if they take too long."""
    deadline = time.monotonic() + _GRACE_SEC
    executor.stop(handles)
    if executor.jobs_outlive_driver:
        return
    while JobState.RUNNING in executor.states(handles).values():
        if time.monotonic() > deadline:
            executor.stop(handles, at_once=True)
        time.sleep(executor.poll_sec)
