"""Decides when a trial saves a checkpoint and which ones it keeps, and restores it from one."""

from collections.abc import Callable
from typing import Any

from absl import logging

from algoperf import spec
from algoperf.backends.input_queue import InputQueue
from algoperf.runner import clock
from algoperf.runner.fairness.compile_bill import CompileBill
from algoperf.runner.loading.context import RunContext
from algoperf.runner.queues import CountedQueue
from algoperf.runner.resume.fingerprint import Fingerprint, checkpoint_stamp
from algoperf.runner.resume.recorder import TrialRecorder
from algoperf.runner.resume.state_saver import StateSaver
from algoperf.runner.resume.trial_files import TrialFiles
from algoperf.runner.state import TrialState
from algoperf.runner.telemetry import disk_space
from algoperf.runner.tuning import Point


class CheckpointManager:
    """Saves, prunes and restores the checkpoints of one trial. Every rank makes the same calls.

    A checkpoint has two halves. `StateSaver` handles the arrays and objects. The `progress` is the
    plain data beside them, such as the step, the clock's accounts and the position in the data.
    """

    def __init__(
        self,
        context: RunContext,
        point: Point,
        state: TrialState,
        trial_clock: clock.Clock,
        files: TrialFiles,
        recorder: TrialRecorder,
        compile_bill: CompileBill,
    ) -> None:
        self._context, self._point, self._state, self._clock = context, point, state, trial_clock
        self._files, self._recorder, self._compile_bill = files, recorder, compile_bill
        self._saver: StateSaver | None = None
        self._saved_step, self._saved_sec = state.global_step, state.submission_sec
        self._incomplete_step: int | None = None  # The latest checkpoint's, if it cannot resume.

    def start_position(self) -> int:
        """Returns how many training batches this rank had drawn by the checkpoint, or else 0."""
        if not (progress := self._files.resume.progress):
            return 0
        positions = progress["positions"]
        return positions[self._context.backend.group.rank % len(positions)]

    def begin(
        self,
        queue: InputQueue | CountedQueue,
        hyperparameters: spec.Hyperparameters,
        compute_loss: Callable[[], spec.Tensor],
    ) -> None:
        """Takes note of the fresh model and optimizer state, and fills them from any checkpoint."""
        context, files, progress = self._context, self._files, self._files.resume.progress
        if not (progress or context.settings.save_checkpoints):
            return
        # The harness makes these anew, so a checkpoint refers to them by these names.
        externals = {
            "the workload": context.workload,
            "the hyperparameters": hyperparameters,
            "the input queue": queue,
            "the metrics logger": files.writer,
            "the eval results": self._state.eval_results,
        }
        self._saver = saver = StateSaver(context.backend, self._state, externals)
        if context.settings.save_checkpoints and context.backend.group.is_rank_zero:
            disk_space.warn_if_short(context, files.folder, self._point.number, saver.model_bytes())
        if progress:
            self._clock.switch_to(clock.RESTORE)
            if progress["hardware"] == context.hardware:
                self._match_cpu_threads(progress["cpu_threads"])
            checkpoint = files.resume.checkpoint
            saver.restore(checkpoint, progress, compute_loss, self._recorder.note_unofficial)
            has_just_evaluated = self._state.last_eval_step == self._state.global_step
            self._recorder.train_mode.after_restore(self._state.params, has_just_evaluated)
            context.backend.wait()

    def warn_of_unsaved_state(self) -> None:
        """Warns of whatever a checkpoint of the present state would lack, without writing one."""
        if self._saver and self._context.settings.save_checkpoints:
            self._clock.switch_to(clock.CHECKPOINT)
            self._saver.warn_of_unsaved_state()

    def is_due(self, has_evaluated: bool) -> bool:
        """Returns whether to save now: by the step, after an eval, or after long without one."""
        settings, state = self._context.settings, self._state
        if not settings.save_checkpoints or state.global_step == self._saved_step:
            return False
        if period := settings.checkpoint_every_steps:
            return state.global_step % period == 0
        unsaved_sec = state.submission_sec - self._saved_sec
        return has_evaluated or unsaved_sec >= settings.checkpoint_period_sec

    def save(self, position: int) -> None:
        """Writes a checkpoint of the present step, at which `position` batches have been drawn."""
        settings, state = self._context.settings, self._state
        # A step gets only one checkpoint, so that none is ever overwritten.
        if not (self._saver and settings.save_checkpoints and state.global_step > self._saved_step):
            return
        self._clock.switch_to(clock.CHECKPOINT)
        is_complete = self._saver.save(self._files.checkpoints, lambda: self._progress(position))
        self._saved_step, self._saved_sec = state.global_step, state.submission_sec
        if self._context.backend.group.is_rank_zero and not settings.save_intermediate_checkpoints:
            self._prune(is_complete)
        self._incomplete_step = None if is_complete else state.global_step
        self._recorder.write_summary()
        self._files.sync()

    def _prune(self, is_newest_complete: bool) -> None:
        """Removes older checkpoints, but never a resumable one for the sake of one that is not."""
        checkpoints = self._files.checkpoints
        for step in checkpoints.steps()[1:]:
            if is_newest_complete or step == self._incomplete_step:
                checkpoints.remove(step)

    def _progress(self, position: int) -> dict[str, Any]:
        """Returns the plain data of a checkpoint. Its keys are part of the stored format."""
        context, backend = self._context, self._context.backend
        fingerprint = Fingerprint.from_settings(context.settings, context.sources)
        earlier_helpers = (self._files.resume.progress or {}).get("late_helpers_sha256", {})
        return {
            "trial": checkpoint_stamp(self._point),
            "launch": fingerprint.with_context(context).with_point(self._point).as_record(),
            "late_helpers_sha256": earlier_helpers | context.late_helpers_sha256(),
            "frameworks": context.framework_versions,
            "state": self._state.plain_fields(),
            "positions": backend.group.gather("the position in the data", position),
            "seconds": self._clock.seconds(),
            "logs": self._files.writer.marks(),
            "hardware": context.hardware,
            "cpu_threads": backend.match_cpu_threads(None),
            "compiled_programs": self._compile_bill.record(),
            "late_bytes": self._files.late_bytes(),
            "unofficial": self._recorder.unofficial,
            "unread_hyperparameters": self._recorder.unread_hyperparameters(),
            **self._recorder.train_mode.progress(),
        }

    def _match_cpu_threads(self, saved_threads: int | None) -> None:
        """Goes back to the checkpoint's number of CPU threads, or warns that it cannot."""
        threads = self._context.backend.match_cpu_threads(saved_threads)
        if saved_threads and threads and threads != saved_threads:
            logging.warning(
                "The trial began on %d CPU threads and goes on with %d, so its sums may round "
                "otherwise than in an unbroken run.",
                *(saved_threads, threads),
            )
