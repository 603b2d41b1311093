"""Keeps the records of one trial: its summary and its checkpoints, and picks it up from one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from absl import logging

from algoperf import hyperparameters, spec
from algoperf.backends.input_queue import InputQueue
from algoperf.records.checkpoints import Checkpoint, Checkpoints
from algoperf.records.folders import WorkloadFolder
from algoperf.records.summary import Status, Summary
from algoperf.records.trial_writer import Writer
from algoperf.runner import clock
from algoperf.runner.loading.context import RunContext
from algoperf.runner.queues import CountedQueue
from algoperf.runner.resume.fingerprint import checkpoint_stamp
from algoperf.runner.resume.state_saver import StateSaver
from algoperf.runner.state import TrialState
from algoperf.runner.telemetry import disk_space
from algoperf.runner.telemetry.goodput import GoodputTracker
from algoperf.runner.tuning import Point


@dataclass(frozen=True, kw_only=True)
class ResumeInfo:
    """Where a trial's records go, and what it starts from."""

    point: Point
    folder: WorkloadFolder
    writer: Writer
    sync: Callable[[], None]
    progress: Mapping[str, Any] | None  # From the checkpoint, if there is one.
    checkpoint: Checkpoint | None  # Only rank 0 has these two.
    earlier_summary: Summary | None


class TrialRecorder:
    def __init__(
        self, context: RunContext, start: ResumeInfo, timer: clock.Clock, ledger: GoodputTracker
    ) -> None:
        self.point, self.writer, self.clock = start.point, start.writer, timer
        self.folder = start.folder.trial(start.point.number)
        self.traces = start.folder.step_traces(start.point.number)
        self.state = TrialState()
        self.position = 0
        self.params_sha256: str | None = None
        values = start.point.values
        self.hyperparameters = (
            None if values is None else hyperparameters.make_hyperparameters(values)
        )
        self._context, self._start, self._ledger = context, start, ledger
        self._checkpoints = Checkpoints(self.folder)
        self._saver: StateSaver | None = None
        self._incomplete_step: int | None = None
        self._unofficial = context.unofficial_now()
        self._was_unread = list(values or ())
        if start.progress:
            self._pick_up(start.progress)
        self._saved_step, self._saved_sec = self.state.global_step, self.state.submission_sec

    def begin(self, queue: InputQueue | CountedQueue, any_loss: Callable[[], spec.Tensor]) -> None:
        """For a fresh model and optimizer state. Fills them from any checkpoint."""
        context, progress = self._context, self._start.progress
        if not (progress or context.settings.save_checkpoints):
            return
        given = {
            "the workload": context.workload,
            "the hyperparameters": self.hyperparameters,
            "the input queue": queue,
            "the metrics logger": self.writer,
            "the eval results": self.state.eval_results,
        }
        self._saver = StateSaver(context.backend, self.state, given)
        if context.settings.save_checkpoints and context.backend.group.is_rank_zero:
            disk_space.warn_if_short(
                context, self.folder, self.point.number, self._saver.model_bytes()
            )
        if progress:
            self.clock.switch_to(clock.RESTORE)
            self._match_threads(progress["cpu_threads"])
            self._saver.restore(self._start.checkpoint, progress, any_loss)
            context.backend.wait()

    def inspect(self) -> None:
        if self._saver and self._context.settings.save_checkpoints:
            self.clock.switch_to(clock.CHECKPOINT)
            self._saver.inspect()

    def is_due(self, has_evaluated: bool) -> bool:
        settings, state = self._context.settings, self.state
        if not settings.save_checkpoints or state.global_step == self._saved_step:
            return False
        if period := settings.checkpoint_every_steps:
            return state.global_step % period == 0
        return (
            has_evaluated
            or state.submission_sec - self._saved_sec >= settings.checkpoint_period_sec
        )

    def save(self, position: int) -> None:
        settings, state = self._context.settings, self.state
        # A step gets one checkpoint, so that none is ever written over.
        if not (self._saver and settings.save_checkpoints and state.global_step > self._saved_step):
            return
        self.clock.switch_to(clock.CHECKPOINT)
        is_whole = self._saver.save(self._checkpoints, lambda: self._progress(position))
        self._saved_step, self._saved_sec = state.global_step, state.submission_sec
        if self._context.backend.group.is_rank_zero and not settings.save_intermediate_checkpoints:
            # One that could be resumed is not given up for one that cannot.
            older = self._checkpoints.steps()[1:]
            for step in older if is_whole else set(older) & {self._incomplete_step}:
                self._checkpoints.remove(step)
        self._incomplete_step = None if is_whole else state.global_step
        self.write_summary()
        self.sync()

    def sync(self) -> None:
        self._start.sync()

    def write_launches(self) -> None:
        self.writer.write_launches(self._ledger.launches())

    def write_summary(self, status: Status = Status.RUNNING, error: str | None = None) -> Summary:
        summary = self._summary(status, error)
        self.writer.write_summary(summary, is_last=status is not Status.RUNNING)
        self.write_launches()
        return summary

    def put_back_earlier_summary(self) -> bool:
        """For a resume that is refused late, if no row of that summary's has been dropped."""
        earlier = self._start.earlier_summary
        if earlier is None or earlier.global_step != self.state.global_step:
            return False
        self.writer.write_summary(earlier, is_last=True)
        return True

    def note_unofficial(self, reason: str) -> None:
        self._unofficial = list(dict.fromkeys([*self._unofficial, reason]))
        logging.warning("The trial is unofficial: %s.", reason)

    def unread_hyperparameters(self) -> list[str]:
        point = self.hyperparameters
        unread = [] if point is None else hyperparameters.unread_names(point)
        return [name for name in unread if name in self._was_unread]

    def _progress(self, position: int) -> dict[str, Any]:
        backend = self._context.backend
        return {
            "trial": checkpoint_stamp(self.point),
            "state": self.state.plain_fields(),
            "positions": backend.group.gather("the position in the data", position),
            "seconds": self.clock.seconds(),
            "logs": self.writer.marks(),
            "hardware": self._context.hardware,
            "cpu_threads": backend.match_cpu_threads(None),
            "unofficial": self._unofficial,
            "unread_hyperparameters": self.unread_hyperparameters(),
        }

    def _pick_up(self, progress: Mapping[str, Any]) -> None:
        context, positions = self._context, progress["positions"]
        self.state = state = TrialState(**progress["state"])
        state.eval_results += [(row["global_step"], dict(row)) for row in progress["logs"]["evals"]]
        at_limit = state.global_step == context.settings.max_global_steps
        state.training_complete = state.submission_stopped or at_limit
        self.position = positions[context.backend.group.rank % len(positions)]
        self.clock.carry(progress["seconds"])
        self._was_unread = progress["unread_hyperparameters"]
        self._unofficial = list(dict.fromkeys([*progress["unofficial"], *context.unofficial]))
        step, before = state.global_step, progress["hardware"]
        if progress["state"]["training_complete"] and not state.training_complete:
            self.note_unofficial(f"it was reopened after its closing eval at step {step}")
        if before != context.hardware:
            self.note_unofficial(f"it moved from {before} to {context.hardware} at step {step}")

    def _match_threads(self, before: int | None) -> None:
        context = self._context
        if self._start.progress and self._start.progress["hardware"] == context.hardware:
            now = context.backend.match_cpu_threads(before)
            if before and now and now != before:
                logging.warning(
                    "The trial began on %d CPU threads and goes on with %d, so its sums may round "
                    "otherwise than in an unbroken run.",
                    *(before, now),
                )

    def _summary(self, status: Status, error: str | None) -> Summary:
        context, state, seconds = self._context, self.state, self.clock.seconds()
        peak_bytes = context.backend.monitor.peak_memory_bytes()
        return Summary(
            workload=context.workload_name,
            framework=context.settings.framework,
            rules=context.settings.rules,
            tuning_ruleset=context.settings.tuning_ruleset,
            trial=self.point.number,
            seed=self.point.seed,
            hyperparameters=self.point.values,
            status=status,
            global_step=state.global_step,
            target_metric_name=context.workload.target_metric_name,
            validation_target_value=context.workload.validation_target_value,
            higher_is_better=state.higher_is_better,
            best_validation_value=state.best_validation_value,
            time_to_target_sec=state.time_to_target_sec,
            steps_to_target=state.steps_to_target,
            budget_sec=context.budget_sec,
            submission_sec=max(self.clock.submission_sec(), state.submission_sec),
            seconds=seconds,
            wall_sec=sum(seconds.values()),
            params_sha256=self.params_sha256,
            diverged_at_step=state.diverged_at_step,
            unread_hyperparameters=self.unread_hyperparameters() if state.global_step else [],
            error=error,
            unofficial=self._unofficial,
            process_count=context.backend.group.size,
            goodput=self._ledger.goodput(),
            peak_device_memory_gib=peak_bytes and peak_bytes / 2**30,
            **context.backend.monitor.compile_counts(),
        )
