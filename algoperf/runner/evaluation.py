"""Evaluates a trial's model, and records the result."""

import gc
import math
import time

from absl import logging

from algoperf.data.pipeline import global_generators
from algoperf.hyperparameters import unread_warning
from algoperf.runner import clock, targets
from algoperf.runner.loading.context import RunContext
from algoperf.runner.resume.recorder import TrialRecorder
from algoperf.runner.rng import TrialKeys
from algoperf.runner.signals import StopRequest
from algoperf.runner.state import TrialState
from algoperf.runner.telemetry import input_bound
from algoperf.workloads.base import Workload

# After so much submission time, the warning about slow input does not wait for the trial's end.
_INPUT_WARNING_AFTER_SEC = 60
# After a signal, an eval has so long to finish. torchrun kills its ranks 30 s after the signal.
_GRACE_SEC = 5
# Before each batch of an eval, and after the last, each rank can tell the others one of these.
_BATCH_TOPIC, _SIGNALLED, _OUT_OF_MEMORY = "an eval batch", "signalled", "out of memory"


class EvalAbandonedError(Exception):
    """Ends an eval early after a signal, to leave time for a checkpoint. A resume repeats it."""


class _AnotherRankOutOfMemoryError(Exception):
    """Says that another rank has run out of memory, so that all ranks begin the eval again."""


class Evaluator:
    """Runs the evals of one trial, logs their rows, and notes in the state what they achieve."""

    def __init__(
        self,
        context: RunContext,
        state: TrialState,
        trial_clock: clock.Clock,
        recorder: TrialRecorder,
        keys: TrialKeys,
        stop: StopRequest,
    ) -> None:
        self._context, self._recorder, self._keys, self._stop = context, recorder, keys, stop
        self._state, self._clock = state, trial_clock
        self._has_warned_of_input = False
        self._batch_size = context.eval_batch_size
        self.batches = 0  # The watchdog reads this count to see that an eval is moving.

    def evaluate(self) -> dict[str, float]:
        """Evaluates the present parameters, and returns the new row of eval_measurements.csv."""
        state = self._state
        row = {
            name: value if type(value) is int else float(value)
            for name, value in self._metrics().items()
        }
        self._clock.switch_to(clock.LOG)
        seconds = self._clock.seconds()
        row |= {
            "score": state.submission_sec,
            "total_duration": sum(seconds.values()) - seconds["setup"] - seconds.get("restore", 0),
            "accumulated_submission_time": state.submission_sec,
            "accumulated_eval_time": seconds["eval"],
            "accumulated_logging_time": seconds["logging"],
            "global_step": state.global_step,
            "preemption_count": self._recorder.writer.preemption_count,
        }
        # All ranks take rank 0's row, so that the harness and the submission decide alike on each.
        rows_and_times = self._context.backend.group.gather(
            "the end of an eval", [row, time.time()]
        )
        row, state.last_eval_unix_time = rows_and_times[0]
        state.eval_sec = row["accumulated_eval_time"]
        state.logging_sec = row["accumulated_logging_time"]
        self._record(row)
        return row

    def warn_if_input_bound(self) -> None:
        """Warns, at most once, if the steps spend much of their time waiting for input."""
        if self._has_warned_of_input:
            return
        if warning := input_bound.input_bound_warning(self._context, self._clock.seconds()):
            self._has_warned_of_input = True
            logging.warning("%s", warning)

    def note_divergence(self, subject: str) -> None:
        """Records the first step at which something was seen to be NaN, and logs the last steps.

        `subject` begins the warning, as in "The eval is".
        """
        if self._state.diverged_at_step is not None:
            return
        self._state.diverged_at_step = step = self._state.global_step
        logging.warning("%s NaN or infinite at step %d: the trial has diverged.", subject, step)
        if (first_step := self._recorder.writer.log_steps_before_divergence()) is not None:
            message = "That began in step %d. measurements.csv has the steps before it."
            logging.warning(message, first_step)

    def _metrics(self) -> dict[str, float]:
        """Evaluates, and begins again with half the batch size whenever memory runs out."""
        backend = self._context.backend
        while True:
            half_size = self._batch_size // 2 // backend.device_count * backend.device_count
            try:
                return self._evaluate_splits()
            except _AnotherRankOutOfMemoryError:
                pass
            except Exception as error:
                if not (half_size and backend.monitor.is_out_of_memory(error)):
                    raise
                backend.group.gather(_BATCH_TOPIC, _OUT_OF_MEMORY)
            gc.collect()  # The error's frames have kept the failed attempt's arrays alive.
            self._batch_size = half_size
            self._recorder.note_unofficial(
                f"an eval ran out of memory, so the eval batch size is {half_size}, "
                f"not {self._context.eval_batch_size}"
            )

    def _evaluate_splits(self) -> dict[str, float]:
        context, state, settings = self._context, self._state, self._context.settings
        self._set_observer(self)
        context.backend.broadcast_buffers(state.params)
        try:
            with context.backend.isolated_randomness(), global_generators.untouched():
                return context.workload.eval_model(
                    self._batch_size,
                    *context.backend.unreplicate((state.params, state.model_state)),
                    self._keys.for_purpose("eval", state.global_step),
                    str(settings.data_dir),
                    str(settings.imagenet_v2_data_dir) if settings.imagenet_v2_data_dir else None,
                    state.global_step,
                    **({"validation_only": True} if settings.validation_only else {}),
                )
        finally:
            self._set_observer(None)

    def _set_observer(self, observer: "Evaluator | None") -> None:
        """Has the workload's eval loop call `between_batches` on the observer, or on no one."""
        if isinstance(self._context.workload, Workload):  # Any other has its own eval loop.
            self._context.workload.eval_observer = observer

    def between_batches(self) -> None:
        """Ends the eval on all ranks, if one has run out of memory or was told to stop."""
        self.batches += 1
        is_past_grace = self._stop.age_sec() > _GRACE_SEC
        reports = self._context.backend.group.gather(
            _BATCH_TOPIC, _SIGNALLED if is_past_grace else None
        )
        if _OUT_OF_MEMORY in reports:
            raise _AnotherRankOutOfMemoryError
        if _SIGNALLED in reports:
            raise EvalAbandonedError

    def _record(self, row: dict[str, float]) -> None:
        """Logs an eval's row, checks it against the targets, and updates the state and summary."""
        state, recorder = self._state, self._recorder
        recorder.writer.append_eval(row, state.global_step)
        targets.check_targets(row, self._context.workload, state)
        if not all(map(math.isfinite, row.values())):
            self.note_divergence("The eval is")
        if state.last_eval_sec is None and (unread := recorder.unread_hyperparameters()):
            logging.warning("%s", unread_warning(unread))
        state.add_eval(row)
        state.last_eval_sec, state.last_eval_step = state.submission_sec, state.global_step
        recorder.write_summary()
        if state.submission_sec > _INPUT_WARNING_AFTER_SEC:
            self.warn_if_input_bound()
