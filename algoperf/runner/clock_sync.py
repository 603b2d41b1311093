"""Has all ranks act on one submission time and one request to stop."""

import time

from algoperf.distributed.group import ControlGroup, OutOfStepError

LAG_STEPS = 2
_SLOW_STEP_SEC = 2.0  # With steps this slow a lag would cost more, after a signal, than a wait.
_PATIENCE_SEC = 30


class ClockSync:
    """The time is the largest of the ranks', and one rank's signal stops them all."""

    def __init__(self, group: ControlGroup) -> None:
        self._group = group
        self.seconds = 0.0
        self.stop = False
        self.unix_time = 0.0
        self._step_sec = 0.0
        while group.uncollected:  # From a trial that failed.
            group.collect()

    def after_step(self, seconds: float, stop: bool) -> None:
        """Takes up what was offered a few steps ago, so that no rank waits for another."""
        group = self._group
        if group.size == 1:
            self.seconds, self.stop, self.unix_time = seconds, stop, time.time()
            return
        group.all_gather_async("the end of a step", [seconds, stop, time.time()])
        while group.uncollected > (LAG_STEPS if self._step_sec < _SLOW_STEP_SEC else 0):
            previous_sec = self.seconds
            self._adopt(group.collect())
            self._step_sec = self.seconds - previous_sec

    def synchronize(self, seconds: float, stop: bool) -> None:
        """Waits for all ranks."""
        readings = self._group.gather("a reading of the clock", [seconds, stop, time.time()])
        while self._group.uncollected:
            self._group.collect()
        self._adopt(readings)

    def confirm_completion(self, step: int) -> None:
        """A rank that went on would wait in its next backward pass for ever."""
        try:
            topic = "TrainingCompleteError"
            self._group.gather(topic, patience_sec=_PATIENCE_SEC + 3 * self._step_sec)
        except (TimeoutError, OutOfStepError):
            raise OutOfStepError(
                f"Rank {self._group.rank} raised TrainingCompleteError in step {step}, but not all "
                "ranks did. Decide it on a value that they share."
            ) from None

    def _adopt(self, readings: list[list[float]]) -> None:
        self.seconds, stop, self.unix_time = map(max, zip(*readings, strict=True))
        self.stop = self.stop or bool(stop)
