"""Reports a trial that has stopped moving, with the stack of every thread."""

import contextlib
import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from absl import logging

_BEAT_SEC = 2.0
_STDERR = 2


@contextlib.contextmanager
def watching(
    activity: Callable[[], str], timeout_sec: float, on_beat: Callable[[], None]
) -> Iterator[None]:
    """Logs every thread's stack if the trial makes no progress for `timeout_sec`, unless it is 0.

    `activity` says what the trial is doing, in words that change whenever it gets further. The same
    thread also calls `on_beat` every two seconds or so.
    """
    finished = threading.Event()

    def watch() -> None:
        last_activity, since, limit_sec = activity(), time.monotonic(), timeout_sec
        while not finished.wait(min(_BEAT_SEC, timeout_sec / 4 or _BEAT_SEC)):
            with contextlib.suppress(OSError):
                on_beat()
            if not timeout_sec:
                continue
            # If native code hangs while it holds the GIL, only faulthandler can still report it.
            faulthandler.dump_traceback_later(timeout_sec + 5 * _BEAT_SEC, file=_STDERR)
            if (current_activity := activity()) != last_activity:
                last_activity, since, limit_sec = current_activity, time.monotonic(), timeout_sec
            elif (stalled_sec := time.monotonic() - since) >= limit_sec:
                limit_sec *= 4
                message = "No progress for %.0f s in %s. It may be hung; the run goes on.\n%s"
                logging.error(message, stalled_sec, last_activity, _stacks())

    thread = threading.Thread(target=watch, name="algoperf-watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()


def _stacks() -> str:
    """Returns the stack of each thread but this one, as text."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames.items()
    )
