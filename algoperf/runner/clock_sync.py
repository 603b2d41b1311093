"""Makes all ranks act on the same submission time, and on the same request to stop."""

import time

from algoperf.distributed.group import ControlGroup, OutOfStepError

LAG_STEPS = 2
# Steps this slow get no lag: waiting costs them little, and a lag would delay a stop by much.
_SLOW_STEP_SEC = 2.0
_PATIENCE_SEC = 30


class ClockSync:
    """Keeps `seconds`, `stop` and `unix_time` equal on all ranks, so that they decide alike.

    The agreed time is the largest of the ranks' times, and a signal to any one rank stops them all.
    """

    def __init__(self, group: ControlGroup) -> None:
        self._group = group
        self.seconds = 0.0
        self.stop = False
        self.unix_time = 0.0
        self._step_sec = 0.0
        while group.uncollected:  # A trial that failed may have left rounds open.
            group.collect()

    def after_step(self, seconds: float, stop: bool) -> None:
        """Sends this rank's readings, and adopts those that all ranks sent `LAG_STEPS` steps ago.

        The lag means that no rank has to wait for another between steps.
        """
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
        """Waits for all ranks, and adopts their present readings."""
        readings = self._group.gather("a reading of the clock", [seconds, stop, time.time()])
        while self._group.uncollected:
            self._group.collect()
        self._adopt(readings)

    def confirm_completion(self, step: int) -> None:
        """Checks that all ranks have raised `TrainingCompleteError` in this step, as this one has.

        A rank that went on alone would wait in its next backward pass for ever.
        """
        try:
            topic = "TrainingCompleteError"
            self._group.gather(topic, timeout_sec=_PATIENCE_SEC + 3 * self._step_sec)
        except (TimeoutError, OutOfStepError):
            raise OutOfStepError(
                f"Rank {self._group.rank} raised TrainingCompleteError in step {step}, but not all "
                "ranks did. Base that decision on a value that is the same on every rank."
            ) from None

    def _adopt(self, readings: list[list[float]]) -> None:
        self.seconds, stop, self.unix_time = map(max, zip(*readings, strict=True))
        self.stop = self.stop or bool(stop)
