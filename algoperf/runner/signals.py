"""Lets a trial save a checkpoint and end tidily when the process is told to stop."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from algoperf.storage import retries

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
# Signals this close together count as one: a scheduler and its launcher may both pass one on.
_ECHO_SEC = 1


class StopRequest:
    """Records that a signal has asked the process to stop.

    While `defers_signals` is true, the first signal only sets `is_requested`, and the trial stops
    between two steps. A second Ctrl-C does not wait, and raises `KeyboardInterrupt`. A signal
    also cuts short any wait for a bucket, which could keep the trial from its next step.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self.defers_signals = False  # Until there is something to save, a signal stops at once.
        self._made_at = 0.0

    def age_sec(self) -> float:
        """Returns the seconds since the first signal, or 0 if there has been none."""
        return time.monotonic() - self._made_at if self.is_requested else 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Handles SIGINT, SIGTERM and SIGUSR2 within the block, if this is the main thread."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            retries.stop_requested.clear()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.is_requested:
            self.is_requested, self._made_at = True, time.monotonic()
            retries.stop_requested.set()
            if not self.defers_signals:
                raise KeyboardInterrupt
        elif number == signal.SIGINT and self.age_sec() > _ECHO_SEC:
            raise KeyboardInterrupt
