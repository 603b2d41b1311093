"""Tells when the device finished the last step that was queued, and so since when it is idle."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from algoperf.backends.base import StepEnd

# Waking a thread takes some tens of microseconds, which a shorter step than this would feel.
_SHORTEST_WATCHED_STEP_SEC = 0.002


class StepWatch:
    """Notes when each step ends on the device. A thread waits for that, so the loop need not."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._thread = ThreadPoolExecutor(1, "step_watch")
        self._end: StepEnd | None = None
        self._ended_at: Future[float] | None = None
        self._queued_at, self._mean_step_sec = now(), 0.0

    def follow(self, end: StepEnd | None) -> None:
        """Starts to watch for the end of the step that has just been queued."""
        self._end, self._ended_at = end, None
        if end is None:
            return
        previous_at, self._queued_at = self._queued_at, self._now()
        self._mean_step_sec += (self._queued_at - previous_at - self._mean_step_sec) / 8
        if self._mean_step_sec > _SHORTEST_WATCHED_STEP_SEC:
            self._ended_at = self._thread.submit(self._time_of, end)

    def busy_until(self) -> float:
        """Returns when the latest step ended: infinity if not yet, and -infinity if unknown."""
        if self._ended_at is not None:
            return self._ended_at.result() if self._ended_at.done() else math.inf
        return -math.inf if self._end is None or self._end.is_ready() else math.inf

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _time_of(self, end: StepEnd) -> float:
        """Blocks until a step has ended, and returns the time."""
        end.block_until_ready()
        return self._now()
