"""Watches the bytes that a request moves, to tell a slow transfer from one that has stalled.

The HTTP libraries can limit a request's whole time, or the wait for its reply. The first would end
a large upload that is going well, and the second misses a server that has stopped receiving. So the
clients get sockets that report each byte to the attempt that is using them.
"""

import contextlib
import socket
import struct
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_MAX_UNSENT_BYTES = 128 << 10


@dataclass
class Progress:
    """Says how one attempt at a request is getting on."""

    silent_sec: float = 0.0  # The time since a byte was last sent or received.
    age_sec: float = 0.0
    sending_sec: float = 0.0  # Its age when it last sent a byte.
    sent_bytes: int = 0
    connection: "WatchedSocket | None" = None
    has_ended: bool = False

    def disconnect(self) -> None:
        """Resets the attempt's connection, so that what it has not sent cannot arrive later."""
        if self.connection is not None and self.connection.progress is self:
            with contextlib.suppress(OSError):  # It may be closed already.
                no_lingering = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_lingering)
                self.connection.shutdown(socket.SHUT_RDWR)


current_attempt = ContextVar[Progress | None]("current_attempt", default=None)


class WatchedSocket(socket.socket):
    """A socket that reports its traffic to the attempt that last sent a request on it."""

    progress: Progress | None = None

    @classmethod
    def for_address(cls, address_info: tuple[Any, ...]) -> "WatchedSocket":
        """Makes a socket for one result of `getaddrinfo`, as aiohttp's socket factory must."""
        connection = cls(*address_info[:3])
        # Otherwise the kernel takes megabytes at once, and the time to send them looks silent.
        with contextlib.suppress(OSError):  # Some sandboxes lack the option.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
        return connection

    def send(self, *arguments: Any) -> int:
        return self._note_sent(super().send(*arguments))

    def sendmsg(self, *arguments: Any) -> int:
        return self._note_sent(super().sendmsg(*arguments))

    def recv(self, *arguments: Any) -> bytes:
        content = super().recv(*arguments)
        self._note_traffic()
        return content

    def recv_into(self, *arguments: Any) -> int:
        count = super().recv_into(*arguments)
        self._note_traffic()
        return count

    def _note_sent(self, count: int) -> int:
        if (progress := current_attempt.get()) and not progress.has_ended:
            self.progress, progress.connection = progress, self
            progress.sent_bytes += count
            progress.sending_sec = progress.age_sec
        self._note_traffic()
        return count

    def _note_traffic(self) -> None:
        if self.progress is not None and not self.progress.has_ended:
            self.progress.silent_sec = 0.0
