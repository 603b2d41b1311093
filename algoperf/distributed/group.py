"""Exchanges small JSON values among all ranks, such as clock readings and requests to stop."""

import collections
import json
import socket
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from algoperf.distributed import rendezvous
from algoperf.distributed.env import Launch
from algoperf.distributed.failure_monitor import Failure, FailureMonitor
from algoperf.errors import UsageError

T = TypeVar("T")


class ControlGroup:
    """Connects the ranks of a run for control messages. With one rank it opens no sockets.

    The basic operation is a round, an all-gather: each rank gives a JSON value, and gets the list
    of all ranks' values. Rank 0 relays each round. Every rank must take part in the same rounds in
    the same order. Each round names its topic, so ranks that have taken different paths get an
    `OutOfStepError` instead of each other's values.
    """

    def __init__(self, launch: Launch | None = None) -> None:
        self.launch = launch = launch or Launch()
        self.rank, self.size, self.is_rank_zero = launch.rank, launch.size, launch.rank == 0
        # These are called just before a failure ends the process.
        self.failure_hooks: list[Callable[[Failure], None]] = []
        self._links: Sequence[Connection] = ()
        self._failure_monitor: FailureMonitor | None = None
        # These queues hold this rank's message in each unfinished round, and each finished result.
        self._pending: collections.deque[bytes] = collections.deque()
        self._results: collections.deque[bytes] = collections.deque()
        if self.size > 1:
            self._links, monitor_links = rendezvous.connect_ranks(launch)
            self._failure_monitor = FailureMonitor(self.rank, monitor_links, self.failure_hooks)

    @property
    def uncollected(self) -> int:
        """Counts the rounds that this rank has started, and whose results it has not collected."""
        return len(self._pending) + len(self._results)

    def all_gather_async(self, topic: str, value: Any) -> None:
        """Starts a round without waiting for it. `collect` returns its result later."""
        message = json.dumps([topic, value]).encode()
        if self.is_rank_zero:
            # Relaying the previous round now means that the other ranks need not wait for it.
            self._finish_rounds()
        else:
            self._links[0].send_bytes(message)
        self._pending.append(message)

    def collect(self) -> list[Any]:
        """Returns all ranks' values from the oldest uncollected round, waiting if necessary."""
        if not self._results:
            self._finish_round()
        return _values(self._results.popleft())

    def gather(self, topic: str, value: Any = None, timeout_sec: float | None = None) -> list[Any]:
        """Runs a whole round, and returns all ranks' values in the order of their ranks.

        Earlier asynchronous rounds can still be collected afterwards. With `timeout_sec`, it
        raises TimeoutError if another rank stays silent for that long.
        """
        if self.size == 1:
            return [value]
        self._finish_rounds(timeout_sec)
        self.all_gather_async(topic, value)
        self._finish_rounds(timeout_sec)
        return _values(self._results.pop())

    def run_on_rank_zero(self, topic: str, work: Callable[[], T]) -> T:
        """Calls `work` on rank 0 alone, and returns its value or raises its UsageError on all."""
        if self.size == 1:
            return work()
        try:
            outcome: list[Any] = [work() if self.is_rank_zero else None, None]
        except UsageError as error:
            outcome = [None, str(error)]
        value, refusal = self.gather(topic, outcome)[0]
        if refusal:
            raise UsageError(refusal)
        return value

    def send_to_rank_zero(
        self, ranks: Sequence[int], content: bytes
    ) -> Iterator[tuple[int, bytes]]:
        """Sends the `content` of each of `ranks` to rank 0, which yields (rank, content) in turn.

        Every rank must iterate over the result, although it is empty on all but rank 0.
        """
        self.gather("to rank 0")
        for rank in ranks:
            if self.is_rank_zero:
                yield rank, self._links[rank - 1].recv_bytes() if rank else content
            elif rank == self.rank:
                self._links[0].send_bytes(content)

    def receive_from_rank_zero(self, content_for: Callable[[int], bytes]) -> bytes:
        """Returns the bytes that `content_for(rank)`, called on rank 0, gives for this rank."""
        self.gather("from rank 0")
        if not self.is_rank_zero:
            return self._links[0].recv_bytes()
        for rank, link in enumerate(self._links, 1):
            link.send_bytes(content_for(rank))
        return content_for(0)

    def open_server_socket(self) -> tuple[socket.socket | None, int]:
        """Opens a socket on rank 0 for a framework's own server, and returns it with its port.

        The other ranks get None and the same port.
        """
        server = rendezvous.listener(self.launch) if self.is_rank_zero else None
        return server, self.gather("a port", server and server.getsockname()[1])[0]

    def report(self, failure: Failure) -> None:
        """Reports a failure. It returns if all ranks failed in the same place, and exits if not."""
        if self._failure_monitor is not None:
            self._failure_monitor.report(failure)

    def close(self) -> None:
        """Waits until every rank has finished, so that they all exit together."""
        if self._failure_monitor is not None:
            self._failure_monitor.close()

    def _finish_rounds(self, timeout_sec: float | None = None) -> None:
        while self._pending:
            self._finish_round(timeout_sec)

    def _finish_round(self, timeout_sec: float | None = None) -> None:
        """Completes the oldest pending round, in which rank 0 relays every rank's message."""
        if timeout_sec is not None and not all(link.poll(timeout_sec) for link in self._links):
            raise TimeoutError
        own_message, messages = self._pending.popleft(), [link.recv_bytes() for link in self._links]
        if self.is_rank_zero:
            messages = [b"[%b]" % b",".join([own_message, *messages])]
            for link in self._links:
                link.send_bytes(messages[0])
        self._results.append(messages[0])


class OutOfStepError(RuntimeError):
    """Raised when ranks come to the same round with different topics."""


def _values(result: bytes) -> list[Any]:
    """Returns each rank's value from a finished round, after checking that the topics agree."""
    topics, values = zip(*json.loads(result), strict=True)
    if len(set(topics)) > 1:
        stray_rank = next(rank for rank, topic in enumerate(topics) if topic != topics[0])
        raise OutOfStepError(
            f"Rank 0 has come to {topics[0]}, but rank {stray_rank} to {topics[stray_rank]}. All "
            "ranks must take the same path through a trial."
        )
    return list(values)
