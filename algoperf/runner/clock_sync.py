"""Makes all ranks act on the same submission time, and on the same request to stop."""

import time
from collections.abc import Callable
from itertools import chain
from typing import Any

from absl import logging

from algoperf.distributed.group import ControlGroup, OutOfStepError
from algoperf.runner.clock import SUSPENDED_ACCOUNT, Clock
from algoperf.runner.fairness.suspension import SHORTEST_SEC, Suspension

LAG_STEPS = 2
# Steps this slow get no lag: waiting costs them little, and a lag would delay a stop by much.
_SLOW_STEP_SEC = 2.0
_PATIENCE_SEC = 30


class ClockSync:
    """Keeps `seconds`, `stop` and `unix_time` equal on all ranks, so that they decide alike.

    The agreed time is the largest of the ranks' times, and a signal to any one rank stops them all.
    While any one rank is suspended, the others wait for it, so that time comes off every clock.
    """

    def __init__(
        self, group: ControlGroup, trial_clock: Clock, note_unofficial: Callable[[str], None]
    ) -> None:
        self._group, self._clock, self._note_unofficial = group, trial_clock, note_unofficial
        self.seconds = 0.0
        self.stop = False
        self.unix_time = 0.0
        self._step_sec = 0.0
        self._suspended_sec = self._suspended_until = 0.0
        while group.uncollected:  # A trial that failed may have left rounds open.
            group.collect()

    def after_step(self, stop: bool) -> None:
        """Sends this rank's readings, and adopts those that all ranks sent `LAG_STEPS` steps ago.

        The lag means that no rank has to wait for another between steps.
        """
        group = self._group
        if group.size == 1:
            self._adopt(*self._reading(stop))
            return
        group.all_gather_async("the end of a step", self._reading(stop))
        while group.uncollected > (LAG_STEPS if self._step_sec < _SLOW_STEP_SEC else 0):
            previous_sec = self.seconds
            self._adopt_round(group.collect())
            self._step_sec = self.seconds - previous_sec

    def synchronize(self, stop: bool) -> None:
        """Waits for all ranks, and adopts their present readings."""
        readings = self._group.gather("a reading of the clock", self._reading(stop))
        while self._group.uncollected:
            self._adopt_round(self._group.collect())
        self._adopt_round(readings)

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

    def _reading(self, stop: bool) -> list[Any]:
        """Returns this rank's part of a round. Its seconds still include all suspensions."""
        suspensions = self._clock.take_suspensions()
        return [self._clock.submission_sec() + self._suspended_sec, stop, time.time(), suspensions]

    def _adopt_round(self, readings: list[list[Any]]) -> None:
        seconds, stops, unix_times, suspensions = zip(*readings, strict=True)
        self._adopt(max(seconds), any(stops), max(unix_times), sorted(chain(*suspensions)))

    def _adopt(
        self, seconds: float, stop: bool, unix_time: float, suspensions: list[Suspension]
    ) -> None:
        for suspension in suspensions:
            self._refund(Suspension(*suspension))
        self.seconds, self.unix_time = seconds - self._suspended_sec, unix_time
        self.stop = self.stop or stop

    def _refund(self, suspension: Suspension) -> None:
        """Takes a suspension off this rank's clock. Several ranks may report the same one."""
        seconds = suspension.end - max(suspension.start, self._suspended_until)
        if seconds < SHORTEST_SEC:
            return
        self._suspended_until = suspension.end
        if not suspension.is_confirmed:
            self._note_unofficial(
                f"it was charged for {seconds:.0f} s in which its process stood still, as in a "
                "paused container"
            )
            return
        self._suspended_sec += seconds
        self._clock.refund(seconds, self._clock.slow_account, SUSPENDED_ACCOUNT)
        logging.warning("The trial was suspended for %.1f s, which are not charged to it.", seconds)
