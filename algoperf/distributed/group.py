"""Rounds in which each rank gives a JSON value, and all get the list of them."""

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
    """Rank 0 leads: it relays each round, and it alone writes the results.

    Every rank must take part in the same rounds in the same order. Each round has a topic, so
    that ranks which have parted ways get an error, and not each other's values.
    """

    def __init__(self, launch: Launch | None = None) -> None:
        self.launch = launch = launch or Launch()
        self.rank, self.size, self.is_rank_zero = launch.rank, launch.size, launch.rank == 0
        self.failure_hooks: list[
            Callable[[Failure], None]
        ] = []  # Called if a failure ends the run.
        self._links: Sequence[Connection] = ()
        self._failure_monitor: FailureMonitor | None = None
        self._pending: collections.deque[bytes] = collections.deque()  # Our offers in open rounds.
        self._results: collections.deque[bytes] = collections.deque()
        if self.size > 1:
            self._links, monitor_links = rendezvous.connect_ranks(launch)
            self._failure_monitor = FailureMonitor(self.rank, monitor_links, self.failure_hooks)

    @property
    def uncollected(self) -> int:
        return len(self._pending) + len(self._results)

    def all_gather_async(self, topic: str, value: Any) -> None:
        """Starts a round, and does not wait for it."""
        message = json.dumps([topic, value]).encode()
        if self.is_rank_zero:
            self._finish_rounds()  # The one before, so that its result is there when it is wanted.
        else:
            self._links[0].send_bytes(message)
        self._pending.append(message)

    def collect(self) -> list[Any]:
        """The result of the oldest round."""
        if not self._results:
            self._finish_round()
        return _values(self._results.popleft())

    def gather(self, topic: str, value: Any = None, patience_sec: float | None = None) -> list[Any]:
        """A whole round. Earlier ones can still be collected."""
        if self.size == 1:
            return [value]
        self._finish_rounds(patience_sec)
        self.all_gather_async(topic, value)
        self._finish_rounds(patience_sec)
        return _values(self._results.pop())

    def run_on_rank_zero(self, topic: str, work: Callable[[], T]) -> T:
        """Rank 0 alone does the work. All get its value, or its refusal."""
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
        """On rank 0, yields the content of each of these ranks, one at a time."""
        self.gather("to rank 0")
        for rank in ranks:
            if self.is_rank_zero:
                yield rank, self._links[rank - 1].recv_bytes() if rank else content
            elif rank == self.rank:
                self._links[0].send_bytes(content)

    def receive_from_rank_zero(self, content_for: Callable[[int], bytes]) -> bytes:
        """What rank 0 has for this rank."""
        self.gather("from rank 0")
        if not self.is_rank_zero:
            return self._links[0].recv_bytes()
        for rank, link in enumerate(self._links, 1):
            link.send_bytes(content_for(rank))
        return content_for(0)

    def listener(self) -> tuple[socket.socket | None, int]:
        """For a framework's own server: on rank 0 a socket, and on all ranks its port."""
        server = rendezvous.listener(self.launch) if self.is_rank_zero else None
        return server, self.gather("a port", server and server.getsockname()[1])[0]

    def report(self, failure: Failure) -> None:
        """Returns if every rank has failed in the same place. If not, all of them end here."""
        if self._failure_monitor is not None:
            self._failure_monitor.report(failure)

    def close(self) -> None:
        if self._failure_monitor is not None:
            self._failure_monitor.close()

    def _finish_rounds(self, patience_sec: float | None = None) -> None:
        while self._pending:
            self._finish_round(patience_sec)

    def _finish_round(self, patience_sec: float | None = None) -> None:
        if patience_sec is not None and not all(link.poll(patience_sec) for link in self._links):
            raise TimeoutError
        own_message, messages = self._pending.popleft(), [link.recv_bytes() for link in self._links]
        if self.is_rank_zero:
            messages = [b"[%b]" % b",".join([own_message, *messages])]
            for link in self._links:
                link.send_bytes(messages[0])
        self._results.append(messages[0])


class OutOfStepError(RuntimeError):
    """Ranks have come to one round on different business."""


def _values(result: bytes) -> list[Any]:
    topics, values = zip(*json.loads(result), strict=True)
    if len(set(topics)) > 1:
        stray_rank = next(rank for rank, topic in enumerate(topics) if topic != topics[0])
        raise OutOfStepError(
            f"Rank 0 has come to {topics[0]}, but rank {stray_rank} to {topics[stray_rank]}. All "
            "ranks must take the same path through a trial."
        )
    return list(values)
