"""Finds threads and processes of the submission that go on working while its clock is stopped."""

import concurrent.futures.thread
import multiprocessing
import queue
import selectors
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

import psutil

WORKED_OFF_THE_CLOCK = "of the submission worked while its clock was stopped"

# Work counts only if it is seen twice, so far apart. A thread that is about to finish does not.
_SECOND_LOOK_SEC = 0.02
_THREAD_POOLS = concurrent.futures.thread.__file__
_THREAD_STARTERS = (threading.__file__, _THREAD_POOLS)
_WAITING_PLACES = (*_THREAD_STARTERS, queue.__file__, selectors.__file__)


class BackgroundWork:
    """Looks at what the other threads and the child processes are doing.

    `is_submissions_file` says whether a Python file is the submission's, or a library's that it
    imports. The threads and processes that exist when this is made are taken for someone else's,
    unless they run such a file. With `watches_processes` false, child processes are left alone.
    """

    def __init__(
        self, is_submissions_file: Callable[[str], bool], *, watches_processes: bool
    ) -> None:
        self._is_submissions_file = is_submissions_file
        self._watches_processes = watches_processes
        self._bystanders = {*threading.enumerate(), *multiprocessing.active_children()}
        self._blocked_daemons: set[threading.Thread] = set()

    def find(self) -> str | None:
        """Returns a reason under `unofficial` if the submission has had work done, or else None.

        A daemon thread that sleeps or reads is most often a logger's or a monitor's endless loop.
        It counts only once it has ended, which shows that it was in the middle of a task.
        """
        if ended_threads := [thread for thread in self._blocked_daemons if not thread.is_alive()]:
            return _reason_for(ended_threads[0])
        time.sleep(0.001)  # A thread that has only just been given its task needs the GIL to begin.
        if not (workers := self._busy_workers()):
            return None
        daemons = {w for w in workers if isinstance(w, threading.Thread) and w.daemon}
        running_daemons = {thread for thread in daemons if _is_running(thread.native_id)}
        time.sleep(_SECOND_LOOK_SEC)
        workers &= self._busy_workers()
        running_daemons = {thread for thread in running_daemons if _is_running(thread.native_id)}
        self._blocked_daemons = (daemons & workers) - running_daemons
        return min(map(_reason_for, workers - self._blocked_daemons), default=None)

    def _busy_workers(self) -> set[object]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        threads = {
            thread
            for thread in threading.enumerate()
            if thread.ident in frames and self._is_busy(thread, frames[thread.ident])
        }
        children = multiprocessing.active_children() if self._watches_processes else []
        return threads | {
            child for child in children if child not in self._bystanders and _is_running(child.pid)
        }

    def _is_busy(self, thread: threading.Thread, frame: FrameType) -> bool:
        """Returns whether a thread is in the middle of a task that the submission gave it."""
        files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
        if frame.f_code.co_filename in _THREAD_STARTERS and frame.f_code.co_name == "run":
            return thread not in self._bystanders  # Its task is native, as torch.linalg.eigh is.
        task_file = next((file for file in reversed(files) if file not in _THREAD_STARTERS), None)
        is_waiting = files[0] in _WAITING_PLACES
        return task_file is not None and not is_waiting and self._is_submissions_file(task_file)


def _is_running(native_id: int | None) -> bool:
    """Returns whether a process or a thread is using a processor, or is waiting for one."""
    try:
        return bool(psutil.Process(native_id).status() == psutil.STATUS_RUNNING)
    except psutil.NoSuchProcess:
        return False


def _reason_for(worker: object) -> str:
    kind = "thread" if isinstance(worker, threading.Thread) else "process"
    return f"a {kind} {WORKED_OFF_THE_CLOCK}"
