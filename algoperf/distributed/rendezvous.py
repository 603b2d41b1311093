"""Connects every rank to rank 0 with two links: one for control messages, and one for failures.

A link is a `multiprocessing.connection.Connection`, which frames the messages. The sockets are
opened here because that module's Listener and Client have no timeouts, IPv6 or keep-alive.
"""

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
    """Waits for the ranks to connect, and returns a list of links for each of the two channels.

    On rank 0, each list has the links to ranks 1, 2 and so on. On any other rank, each list has
    one link, to rank 0.
    """
    publish: Callable[[int], None] = lambda port: None  # noqa: E731
    look_up, port = (lambda: launch.port), launch.port
    if launch.launcher == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from algoperf.distributed.pytorch import port_exchange

        # torchrun itself listens on MASTER_PORT, so rank 0 takes a free port and publishes it.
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
    """Returns rank 0's listening socket. If `port` is 0, the system chooses a free port."""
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
    """Returns a link's first message, by which rank 0 recognises the rank and the channel."""
    return f"algoperf rank {rank} of {launch.size}, {channel}".encode()


def _as_link(connection: socket.socket) -> Connection:
    """Turns a connected socket into a link that sends at once and notices a dead peer."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        # With these settings, a host that vanishes is noticed within two minutes.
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
    """Accepts connections on rank 0 until every other rank has greeted it on both channels."""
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
    """Returns a link to rank 0, and retries until rank 0 answers or the deadline passes."""
    while time.monotonic() < deadline:
        # The port is looked up each time, because after a restart the store holds the old one
        # until rank 0 publishes the new one.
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
