"""Ends all ranks promptly when one fails, even those that are stuck in a collective."""

import contextlib
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, NoReturn

_GRACE_SEC = 3  # After one rank fails, the others have this long to report the same error.
_HOOK_TIMEOUT_SEC = 20  # The process exits after this long, even if a failure hook hangs.
_GOODBYE, _SHARED_FAILURE = "goodbye", "shared"


class Failure(NamedTuple):
    """A description of what went wrong on one rank, which can be sent to the others."""

    rank: int
    headline: str
    details: str = ""
    place: str = ""  # Where it happened. Ranks that fail in the same place are still in step.
    exit_status: int = 1


class FailureMonitor:
    """Watches for failures on other ranks from a background thread, and ends the run if it must.

    Every rank reports its failures to rank 0, whose thread decides. If all ranks failed in the same
    place, they are still in step and may go on to the next trial. Otherwise, or if a rank's link
    closes, every rank runs its `failure_hooks` and exits.
    """

    def __init__(
        self, rank: int, links: Sequence[Connection], failure_hooks: list[Callable[[Failure], None]]
    ) -> None:
        self._failure_hooks = failure_hooks
        self._rank = rank
        self._links = links
        self._resume_signals: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._to_rank_zero = links[0]
        watch = self._watch_rank_zero
        if rank == 0:
            self._own_reports, self._to_rank_zero = Pipe(duplex=False)
            watch = self._watch_all_ranks
        self._thread = threading.Thread(target=watch, name="algoperf-failure-monitor", daemon=True)
        self._thread.start()

    def report(self, failure: Failure) -> None:
        """Reports a failure. It returns if all ranks failed in the same place, and exits if not."""
        _send(self._to_rank_zero, failure)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                self._resume_signals.get()
                return

    def close(self) -> None:
        """Waits until every rank has finished, so that they all exit together.

        torchrun kills the remaining ranks as soon as one of them exits with an error.
        """
        _send(self._to_rank_zero, _GOODBYE)
        self._thread.join()

    def _watch_all_ranks(self) -> None:
        """Runs in rank 0's thread: it collects all reports, and decides whether the run goes on."""
        ranks = {link: rank for rank, link in enumerate([self._own_reports, *self._links])}
        size, deadline = len(ranks), 0.0
        failures: list[Failure] = []
        while ranks:
            ready_links = wait(
                list(ranks), max(0, deadline - time.monotonic()) if failures else None
            )
            if not ready_links:
                self._abort(failures[0])
            for link in (link for link in list(ranks) if link in ready_links):
                if (message := _receive(link)) is None:
                    # A lost rank is blamed first, since it causes the errors that others report.
                    self._abort(_lost_rank(ranks[link]))
                if message == _GOODBYE:
                    del ranks[link]
                    continue
                deadline = deadline if failures else time.monotonic() + _GRACE_SEC
                failures.append(Failure(*message))
            if len(failures) == size:
                if len({failure.place for failure in failures}) > 1:
                    self._abort(failures[0])
                failures.clear()
                self._broadcast(_SHARED_FAILURE)
                self._resume_signals.put(_SHARED_FAILURE)
        if failures:
            self._abort(failures[0])
        self._broadcast(_GOODBYE)

    def _watch_rank_zero(self) -> None:
        """Runs in every other rank's thread: it waits for rank 0's decisions, and obeys them."""
        while (message := _receive(self._links[0])) == _SHARED_FAILURE:
            self._resume_signals.put(message)
        if message != _GOODBYE:
            self._abort(Failure(*message) if message else _lost_rank(0))

    def _broadcast(self, message: object) -> None:
        for link in self._links:
            _send(link, message)

    def _abort(self, failure: Failure) -> NoReturn:
        """Runs the failure hooks and exits the process. Rank 0 also tells the others to exit."""
        threading.Timer(_HOOK_TIMEOUT_SEC, os._exit, [failure.exit_status]).start()
        try:
            for hook in list(self._failure_hooks):
                hook(failure)
            sys.stdout.flush()
        finally:
            if self._rank == 0:
                self._broadcast(failure)
            os._exit(failure.exit_status)


def _lost_rank(rank: int) -> Failure:
    """Returns the failure that stands for a rank whose link closed without a goodbye."""
    return Failure(rank, "It was killed, or crashed, or its host went away.")


def _send(link: Connection, message: object) -> None:
    with contextlib.suppress(OSError):  # The watching thread will see that the link is gone.
        link.send_bytes(json.dumps(message).encode())


def _receive(link: Connection) -> Any:
    """Returns the next message, or None if the link has closed."""
    try:
        return json.loads(link.recv_bytes())
    except (EOFError, OSError):
        return None
