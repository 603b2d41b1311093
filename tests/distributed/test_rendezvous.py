"""Ranks find each other, even if another program connects to rank 0's port first."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from algoperf.distributed import rendezvous
from algoperf.distributed.env import LOOPBACK, Launch
from algoperf.errors import UsageError
from tests import support


def connect_when_listening(port):
    deadline = time.monotonic() + 10
    while True:
        try:
            return socket.create_connection((LOOPBACK, port))
        except ConnectionRefusedError:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize("noise", [b"", b"\0\0", b"\0\0\0\x09half", b"GET / HTTP/1.0\r\n\r\n"])
def test_another_programs_connection_does_not_keep_the_ranks_apart(noise, monkeypatch):
    monkeypatch.setattr(rendezvous, "_GREETING_SEC", 0.1)
    monkeypatch.setattr(rendezvous, "TIMEOUT_SEC", 20)
    port = support.free_port()
    with ThreadPoolExecutor(2) as pool:
        rank_zero = pool.submit(rendezvous.connect_ranks, Launch(rank=0, size=2, port=port))
        with connect_when_listening(port) as other_program:
            other_program.sendall(noise)
            rank_one_links = rendezvous.connect_ranks(Launch(rank=1, size=2, port=port))
        message = bytes(1 << 23)  # It outgrows the sockets' buffers, so both ends must block.
        for (sender,), (receiver,) in zip(rank_zero.result(), rank_one_links, strict=True):
            pool.submit(sender.send_bytes, message)
            assert receiver.recv_bytes() == message


@pytest.mark.parametrize(("rank", "complaint"), [(0, "did not join"), (1, "could not reach")])
def test_a_rank_that_stays_alone_gives_up(rank, complaint, monkeypatch):
    monkeypatch.setattr(rendezvous, "TIMEOUT_SEC", 0.1)
    with pytest.raises(UsageError, match=complaint):
        rendezvous.connect_ranks(Launch(rank=rank, size=2, port=support.free_port()))
