"""Connects every rank to rank 0, twice: once for the work, and once as a lifeline."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from algoperf.distributed.env import Launch
from algoperf.errors import UsageError

TIMEOUT_SEC = 600
_GREETING_SEC = 5
_WELCOME_SEC = 30
_WELCOME = b"welcome"
_MAX_GREETING_BYTES = 64
_CHANNELS = ("control", "failures")


def connect_ranks(launch: Launch) -> list[list[Connection]]:
    """The two kinds of link. Rank 0 has one of each to ranks 1, 2, ..., and they one to it."""
    publish: Callable[[int], None] = lambda port: None  # noqa: E731
    look_up, port = (lambda: launch.port), launch.port
    if launch.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from algoperf.distributed.pytorch import port_exchange

        # torchrun itself listens on MASTER_PORT.
        (publish, look_up), port = port_exchange(launch, TIMEOUT_SEC), 0
    deadline = time.monotonic() + TIMEOUT_SEC
    if launch.rank:
        return [
            [_connect_to_rank_zero(launch, channel, look_up, deadline)] for channel in _CHANNELS
        ]
    with listener(launch, port) as server:
        publish(server.getsockname()[1])
        links = _accept_ranks(launch, server, deadline)
    return [[links[rank, channel] for rank in range(1, launch.size)] for channel in _CHANNELS]


def listener(launch: Launch, port: int = 0) -> socket.socket:
    is_dual_stack = not launch.bind_host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack else socket.AF_INET
    try:
        return socket.create_server(
            (launch.bind_host, port), family=family, backlog=4096, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        raise UsageError(
            f"Rank 0 cannot listen on port {port}: {error}. Set MASTER_PORT to a free one."
        ) from None


def _greeting(launch: Launch, rank: int, channel: str) -> bytes:
    return f"algoperf rank {rank} of {launch.size}, {channel}".encode()


def _as_link(connection: socket.socket) -> Connection:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):  # A host that vanishes is then missed within two minutes.
        for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
    connection.settimeout(None)
    return Connection(connection.detach())


def _read_first_message(link: Connection, timeout_sec: float) -> bytes:
    """Returns a link's first message, or b"" if no short, whole message comes in time.

    The other end may be another program, such as a port scanner, so this never blocks on it.
    """
    os.set_blocking(link.fileno(), False)
    try:
        return link.recv_bytes(_MAX_GREETING_BYTES) if link.poll(timeout_sec) else b""
    except (EOFError, OSError):
        return b""
    finally:
        if not link.closed:
            os.set_blocking(link.fileno(), True)


def _accept_ranks(
    launch: Launch, server: socket.socket, deadline: float
) -> dict[tuple[int, str], Connection]:
    pairs = ((rank, channel) for rank in range(1, launch.size) for channel in _CHANNELS)
    expected_greetings = {_greeting(launch, *pair): pair for pair in pairs}
    links = {}
    server.settimeout(1)
    while expected_greetings:
        if time.monotonic() > deadline:
            absent_ranks = sorted({rank for rank, _ in expected_greetings.values()})
            raise UsageError(
                f"Of {launch.size} ranks, these did not join in {TIMEOUT_SEC} s: {absent_ranks}. "
                f"Check that they started, and that they can reach {launch.host}."
            )
        with contextlib.suppress(OSError):
            link = _as_link(server.accept()[0])
            if (greeting := _read_first_message(link, _GREETING_SEC)) in expected_greetings:
                link.send_bytes(_WELCOME)
                links[expected_greetings.pop(greeting)] = link
            else:
                link.close()
    return links


def _connect_to_rank_zero(
    launch: Launch, channel: str, look_up: Callable[[], int], deadline: float
) -> Connection:
    while time.monotonic() < deadline:
        # Looked up each time: after a restart, the port of the last attempt is there at first.
        address = launch.host, look_up()
        with contextlib.suppress(OSError):
            link = _as_link(socket.create_connection(address, _WELCOME_SEC))
            link.send_bytes(_greeting(launch, launch.rank, channel))
            if _read_first_message(link, _WELCOME_SEC) == _WELCOME:
                return link
            link.close()
        time.sleep(0.05)
    raise UsageError(
        f"Rank {launch.rank} could not reach rank 0 at {launch.host} in {TIMEOUT_SEC} s. Check "
        "MASTER_ADDR and MASTER_PORT, and that all ranks have the same WORLD_SIZE."
    )
