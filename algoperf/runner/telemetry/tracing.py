"""Runs the framework's profiler over the steps that --trace_steps names."""

import contextlib
from pathlib import Path

from absl import logging

from algoperf.runner import clock
from algoperf.runner.loading.context import RunContext


class StepTrace:
    """Starts and stops the profiler. Both happen off the submission's clock."""

    def __init__(
        self,
        context: RunContext,
        folder: Path,
        trial_clock: clock.Clock,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._steps = context.settings.traced_steps
        self.boundaries = (self._steps.start, self._steps.stop) if self._steps else ()
        self._backend, self._folder, self._clock = context.backend, folder, trial_clock
        self._profiler = cleanup.enter_context(contextlib.ExitStack())

    def start_or_stop(self, next_step: int) -> None:
        """Starts the profiler or has it write its file, given that `next_step` is a boundary."""
        self._clock.switch_to(clock.LOG)
        if next_step == self._steps.start:
            self._profiler.callback(logging.info, "The trace is in %s.", self._folder)
            self._profiler.enter_context(self._backend.monitor.trace(self._folder))
        else:
            self._profiler.close()
