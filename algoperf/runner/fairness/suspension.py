"""Finds the times at which this process stood still, as after Ctrl-Z or `scontrol suspend`."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

_BEAT_SEC = 0.1
SHORTEST_SEC = 0.3  # A shorter suspension is not noticed.
# Without SIGCONT, a standstill may also be a slow read that holds the GIL. Those are rarely so
# long.
_SHORTEST_UNCONFIRMED_SEC = 10


class Suspension(NamedTuple):
    """Gives the Unix times between which the process neither ran Python nor used a processor."""

    start: float
    end: float
    is_confirmed: bool  # Whether SIGCONT has shown that the process really was suspended.


class SuspensionWatch:
    """Runs a thread that wakes ten times a second, and notes when it wakes much too late."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gaps: list[tuple[float, float]] = []  # The length and the end of each.
        self._continues = 0
        self._last_beat, self._last_cpu_sec = time.monotonic(), time.process_time()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Runs the thread within the block, and counts SIGCONT if this is the main thread."""
        finished = threading.Event()

        def keep_beating() -> None:
            while not finished.wait(_BEAT_SEC):
                self._beat()

        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                previous_handler = signal.signal(signal.SIGCONT, self._on_continue)
                undo.callback(signal.signal, signal.SIGCONT, previous_handler or signal.SIG_DFL)
                signal.siginterrupt(signal.SIGCONT, False)
            thread = threading.Thread(target=keep_beating, name="algoperf-heartbeat", daemon=True)
            thread.start()
            undo.callback(thread.join)
            undo.callback(finished.set)
            yield

    def take(self) -> list[Suspension]:
        """Returns the suspensions since the last call. Each SIGCONT confirms one of the longest."""
        self._beat()  # The caller may have woken before the thread.
        with self._lock:
            gaps, self._gaps = sorted(self._gaps, reverse=True), []
        continues, self._continues = self._continues, 0
        return [
            Suspension(end - seconds, end, is_confirmed=place < continues)
            for place, (seconds, end) in enumerate(gaps)
            if place < continues or seconds > _SHORTEST_UNCONFIRMED_SEC
        ]

    def _beat(self) -> None:
        with self._lock:
            now, cpu_sec = time.monotonic(), time.process_time()
            # Native code that holds the GIL delays the thread too, but it uses a processor.
            seconds = now - self._last_beat - _BEAT_SEC - (cpu_sec - self._last_cpu_sec)
            self._last_beat, self._last_cpu_sec = now, cpu_sec
            if seconds > SHORTEST_SEC:
                self._gaps.append((seconds, time.time()))

    def _on_continue(self, *_: object) -> None:
        self._continues += 1
