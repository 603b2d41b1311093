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

_GRACE_SEC = 3  # For the other ranks to meet the same error.
_HOOK_TIMEOUT_SEC = 20
_GOODBYE, _SHARED_FAILURE = "goodbye", "shared"


class Failure(NamedTuple):
    rank: int
    headline: str
    details: str = ""
    place: str = ""  # Failures with the same place leave their ranks in step.
    exit_status: int = 1


class FailureMonitor:
    """A thread on each rank sleeps on these links. Rank 0's gives the verdict on any failure."""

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
        """Returns only if every rank has failed in the same place. If not, the run ends."""
        _send(self._to_rank_zero, failure)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                self._resume_signals.get()
                return

    def close(self) -> None:
        """All leave together, since torchrun stops the rest as soon as one exits with an error."""
        _send(self._to_rank_zero, _GOODBYE)
        self._thread.join()

    def _watch_all_ranks(self) -> None:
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
                    self._abort(_lost_rank(ranks[link]))  # The cause of what the others report.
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
        while (message := _receive(self._links[0])) == _SHARED_FAILURE:
            self._resume_signals.put(message)
        if message != _GOODBYE:
            self._abort(Failure(*message) if message else _lost_rank(0))

    def _broadcast(self, message: object) -> None:
        for link in self._links:
            _send(link, message)

    def _abort(self, failure: Failure) -> NoReturn:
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
    return Failure(rank, "It was killed, or crashed, or its host went away.")


def _send(link: Connection, message: object) -> None:
    with contextlib.suppress(OSError):  # The watching thread will see that the link is gone.
        link.send_bytes(json.dumps(message).encode())


def _receive(link: Connection) -> Any:
    try:
        return json.loads(link.recv_bytes())
    except (EOFError, OSError):
        return None
