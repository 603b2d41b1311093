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
_LAST_WORDS_SEC = 20
_GOODBYE, _SHARED = "goodbye", "shared"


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
        self._last_words = failure_hooks
        self._rank = rank
        self._links = links
        self._verdicts: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._to_judge = links[0]
        watch = self._await_verdicts
        if rank == 0:
            self._own, self._to_judge = Pipe(duplex=False)
            watch = self._judge
        self._thread = threading.Thread(target=watch, name="algoperf-lifeline", daemon=True)
        self._thread.start()

    def report(self, failure: Failure) -> None:
        """Returns only if every rank has failed in the same place. If not, the run ends."""
        _send(self._to_judge, failure)
        while True:
            with contextlib.suppress(KeyboardInterrupt):
                self._verdicts.get()
                return

    def close(self) -> None:
        """All leave together, since torchrun stops the rest as soon as one exits with an error."""
        _send(self._to_judge, _GOODBYE)
        self._thread.join()

    def _judge(self) -> None:
        ranks = {link: rank for rank, link in enumerate([self._own, *self._links])}
        size, deadline = len(ranks), 0.0
        failures: list[Failure] = []
        while ranks:
            ready = wait(list(ranks), max(0, deadline - time.monotonic()) if failures else None)
            if not ready:
                self._end(failures[0])
            for link in (link for link in list(ranks) if link in ready):
                if (message := _receive(link)) is None:
                    self._end(_vanished(ranks[link]))  # The cause of what the others report.
                if message == _GOODBYE:
                    del ranks[link]
                    continue
                deadline = deadline if failures else time.monotonic() + _GRACE_SEC
                failures.append(Failure(*message))
            if len(failures) == size:
                if len({failure.place for failure in failures}) > 1:
                    self._end(failures[0])
                failures.clear()
                self._tell_all(_SHARED)
                self._verdicts.put(_SHARED)
        if failures:
            self._end(failures[0])
        self._tell_all(_GOODBYE)

    def _await_verdicts(self) -> None:
        while (message := _receive(self._links[0])) == _SHARED:
            self._verdicts.put(message)
        if message != _GOODBYE:
            self._end(Failure(*message) if message else _vanished(0))

    def _tell_all(self, message: object) -> None:
        for link in self._links:
            _send(link, message)

    def _end(self, failure: Failure) -> NoReturn:
        threading.Timer(_LAST_WORDS_SEC, os._exit, [failure.exit_status]).start()
        try:
            for speak in list(self._last_words):
                speak(failure)
            sys.stdout.flush()
        finally:
            if self._rank == 0:
                self._tell_all(failure)
            os._exit(failure.exit_status)


def _vanished(rank: int) -> Failure:
    return Failure(rank, "It was killed, or crashed, or its host went away.")


def _send(link: Connection, message: object) -> None:
    with contextlib.suppress(OSError):  # The watching thread will see that the link is gone.
        link.send_bytes(json.dumps(message).encode())


def _receive(link: Connection) -> Any:
    try:
        return json.loads(link.recv_bytes())
    except (EOFError, OSError):
        return None
