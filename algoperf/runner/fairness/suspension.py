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
# Any thread may receive SIGCONT, so its handler can run some milliseconds after the process has
# woken. A wait in vain is charged to the trial, so it is only a small share of the standstill.
_PATIENCE_SHARE = 0.05
_LONGEST_PATIENCE_SEC = 1.0


class Suspension(NamedTuple):
    """Gives the Unix times between which the process neither ran Python nor used a processor."""

    start: float
    end: float
    is_confirmed: bool  # Whether SIGCONT has shown that the process really was suspended.


class _Gap(NamedTuple):
    """Describes two heartbeats between which the process stood still."""

    seconds: float  # How long it stood still.
    unix_end: float
    beat_before: float  # The beats are readings of `time.monotonic`.
    beat_after: float


class SuspensionWatch:
    """Runs a thread that wakes ten times a second, and notes when it wakes much too late."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._gaps: list[_Gap] = []
        self._continued_at: list[float] = []  # The times of the SIGCONTs that no gap has claimed.
        self._last_beat, self._last_cpu_sec = time.monotonic(), time.process_time()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Runs the thread within the block, and notes SIGCONT if this is the main thread."""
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
        return [
            Suspension(gap.unix_end - gap.seconds, gap.unix_end, is_confirmed)
            for gap in gaps
            if (is_confirmed := self._claim_sigcont(gap)) or gap.seconds > _SHORTEST_UNCONFIRMED_SEC
        ]

    def _claim_sigcont(self, gap: _Gap) -> bool:
        """Uses up the first SIGCONT since the gap began, and returns whether there was one."""
        deadline = gap.beat_after + min(_PATIENCE_SHARE * gap.seconds, _LONGEST_PATIENCE_SEC)
        while True:
            is_last_look = time.monotonic() > deadline
            if times := [moment for moment in self._continued_at if moment >= gap.beat_before]:
                self._continued_at.remove(times[0])
                return True
            if is_last_look:
                return False
            time.sleep(0.001)

    def _beat(self) -> None:
        with self._lock:
            now, cpu_sec = time.monotonic(), time.process_time()
            # Native code that holds the GIL delays the thread too, but it uses a processor.
            seconds = now - self._last_beat - _BEAT_SEC - (cpu_sec - self._last_cpu_sec)
            if seconds > SHORTEST_SEC:
                self._gaps.append(_Gap(seconds, time.time(), self._last_beat, now))
            self._last_beat, self._last_cpu_sec = now, cpu_sec

    def _on_continue(self, *_: object) -> None:
        self._continued_at.append(time.monotonic())
