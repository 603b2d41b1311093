"""Runs one trial, and makes sure that its summary says how it ended, however it ends."""

import contextlib
import hashlib
from typing import Protocol

import numpy as np
from absl import logging

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.conformance.live import LiveCheck
from algoperf.distributed.failure_monitor import Failure
from algoperf.errors import STOPPED, UsageError
from algoperf.records.summary import Status, Summary
from algoperf.runner import clock, failures
from algoperf.runner.telemetry import watchdog
from algoperf.runner.trial import Trial


class Display(Protocol):
    """Follows the trials of a launch, to show them to the user or to measure them."""

    def showing(self, trial: Trial) -> contextlib.AbstractContextManager[None]:
        """Returns a context within which the trial runs.

        A display reads the trial from a thread of its own, so that a step pays nothing for it.
        """

    def evaluated(self, row: dict[str, float]) -> None:
        """Takes each new row of eval_measurements.csv."""

    def ended(self, trial: Trial, summary: Summary) -> None:
        """Takes a trial's last summary, once that has been written."""


def supervise(trial: Trial, display: Display) -> Summary:
    """Runs a trial under the display and the watchdog, and returns its last summary."""
    recorder, backend, settings = trial.recorder, trial.context.backend, trial.context.settings

    def activity() -> str:
        phase = trial.clock.phase
        batch = f", eval batch {trial.evaluator.batches}" if phase is clock.EVALUATE else ""
        return f"'{phase.title}' at step {trial.state.global_step}{batch}"

    def record_failure(failure: Failure) -> None:
        """Writes the last summary when a failure among the ranks is about to end this process."""
        recorder.write_summary(_status_after(failure), f"Rank {failure.rank}: {failure.headline}")
        trial.files.sync_in_a_hurry()

    with contextlib.ExitStack() as stack:
        backend.group.failure_hooks.append(record_failure)
        stack.callback(backend.group.failure_hooks.remove, record_failure)
        with (
            display.showing(trial),
            watchdog.watching(activity, settings.watchdog_sec, recorder.write_launches),
        ):
            summary = _run(trial, display)
    if settings.xla_metrics_report and (report := backend.monitor.metrics_report()):
        logging.info("XLA's metrics on rank %d:\n%s", backend.group.rank, report)
    display.ended(trial, summary)
    return summary


def _run(trial: Trial, display: Display) -> Summary:
    """Runs the training loop, checks the parameters that it ends with, and writes the summary."""
    recorder, state, backend = trial.recorder, trial.state, trial.context.backend
    conformance = LiveCheck(trial.files.folder)

    def on_eval(row: dict[str, float]) -> None:
        display.evaluated(row)
        if backend.group.is_rank_zero:
            conformance.report()

    try:
        recorder.write_summary()
        trial.files.sync()
        status = trial.run(on_eval)
        trial.evaluator.warn_if_input_bound()
        params, _ = backend.unreplicate((state.params, state.model_state))
        recorder.params_sha256, is_finite = hash_params(backend, params)
        if len(set(backend.group.gather("the parameters' hash", recorder.params_sha256))) > 1:
            recorder.note_unofficial(
                "the ranks' parameters differ, so the evals are of no one model"
            )
        if not is_finite:
            trial.evaluator.note_divergence("The parameters are")
        row, count = {"score": state.submission_sec}, recorder.writer.preemption_count
        recorder.writer.append_scalar_metrics(row, state.global_step, preemption_count=count)
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        return _after_error(trial, error)
    return recorder.write_summary(status)


def hash_params(backend: Backend, params: spec.ParameterContainer) -> tuple[str, bool]:
    """Returns the SHA-256 of the parameters, and whether all of them are finite."""
    digest, is_finite = hashlib.sha256(), True
    for name, array in backend.named_arrays(params):
        digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
        digest.update(array.tobytes())
        is_finite = is_finite and bool(np.isfinite(array).all())
    return digest.hexdigest(), is_finite


def _after_error(trial: Trial, error: BaseException) -> Summary:
    """Reports and records an error, and returns the summary, so that the next trial can run.

    An error that would fail every trial alike is raised again.
    """
    backend, step = trial.context.backend, trial.state.global_step
    in_eval = trial.clock.phase == clock.EVALUATE
    is_refusal = trial.clock.phase == clock.RESTORE and isinstance(error, UsageError)
    advice = backend.monitor.advice_on(error, in_eval) if isinstance(error, Exception) else None
    advice = advice or (None if step else trial.context.shims.advice)
    failure = failures.describe(error, backend.group.rank, step, advice)
    trial.clock.switch_to(clock.LOG, wait=False)  # A broken device would only raise again.
    backend.group.report(failure)
    if failure.details:
        ranks = f" on rank {failure.rank}, as on all" if backend.group.size > 1 else ""
        message = "Trial %d failed after %d steps%s.\n%s"
        logging.error(message, trial.point.number, step, ranks, failure.details)
    status = _status_after(failure)
    reason = failure.headline if status is Status.FAILED else None
    if not failures.ends_the_launch(error):
        return trial.recorder.write_summary(status, reason)
    with contextlib.suppress(OSError):
        if not (is_refusal and trial.recorder.restore_earlier_summary()):
            trial.recorder.write_summary(status, reason)
    raise error


def _status_after(failure: Failure) -> Status:
    return Status.INTERRUPTED if failure.exit_status == STOPPED else Status.FAILED
