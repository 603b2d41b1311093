"""Real object stores on loopback, and a proxy in front of one that misbehaves on request."""

import contextlib
import io
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests import support

_BIN = Path(sys.executable).parent


def _is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@contextlib.contextmanager
def store(scheme, folder):
    """Yields its port, and a client that has made the bucket `data`."""
    import fsspec

    port = support.free_port()
    url = f"http://127.0.0.1:{port}"
    if scheme == "gs":
        command = [
            "gcp-storage-emulator",
            "start",
            "-H",
            "127.0.0.1",
            "--port",
            str(port),
            "--in-memory",
            "-q",
        ]
        options = {"token": "anon", "project": "test"}
    else:
        command = ["moto_server", "-H", "127.0.0.1", "-p", str(port)]
        options = {"key": "test", "secret": "test"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([_BIN / command[0], *command[1:]], cwd=folder, **quiet) as server:
        try:
            support.wait_until(lambda: _is_listening(port))
            client = fsspec.filesystem(
                scheme, endpoint_url=url, use_listings_cache=False, **options
            )
            client.mkdir("data")
            yield port, client
        finally:
            server.kill()


class Proxy(socketserver.ThreadingTCPServer):
    """Stands in front of a store, notes each request, and misbehaves when it is told to.

    `fault(target)` names what to do to a ranged read, or gives None. `outage(request)` does so for
    every request. Besides a status to reply with, the faults are "reset", "silent" (which does not
    even read what is sent), "slow", "short" and "short, and says so".
    """

    daemon_threads = True
    request_queue_size = 256
    SLOW_BYTES_PER_SEC = 1 << 20

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.reads, self.lists = ("127.0.0.1", upstream_port), [], []
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.fault = self.outage = lambda _: None
        self.closed = threading.Event()
        self.one_at_a_time = threading.Lock()  # As the GCS emulator serves them.
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on reads that they no longer need."""

    def variables(self):
        """Returns the environment in which both clients talk to this proxy."""
        endpoints = dict.fromkeys(("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"), self.url)
        return endpoints | dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "test")


class Request(NamedTuple):
    method: str
    target: str
    head: str  # The request line and the headers, in lower case.
    size: int  # Of the body.


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
        method, target, _ = head.decode().split(maxsplit=2)
        size = int(match[1]) if (match := re.search(rb"(?i)content-length: (\d+)", head)) else 0
        request = Request(method, target, head.decode().lower(), size)
        is_read = "\nrange:" in request.head
        (self.server.reads if is_read else self.server.lists).append(target)
        self.server.requests.append(request)
        fault = self.server.outage(request) or (self.server.fault(target) if is_read else None)
        if "\nexpect:" in request.head:
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault == "silent":
            self.server.closed.wait()
        elif isinstance(fault, int):
            self.rfile.read(size)
            self.wfile.write(
                b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % fault
            )
        else:
            content = b"".join(map(self.rfile.read, self._pieces(size, fault)))
            headers, _, body = self._forwarded(head, content).partition(b"\r\n\r\n")
            if fault == "short, and says so":
                headers = re.sub(rb"(?i)content-length: \d+", b"Content-Length: 99", headers)
            reply = io.BytesIO(body if fault in (None, "slow") else body[:99])
            self.wfile.write(headers + b"\r\nConnection: close\r\n\r\n")
            for count in self._pieces(len(body), fault):
                self.wfile.write(reply.read(count))

    def _pieces(self, size, fault):
        """Yields the sizes in which to move a body, and takes its time if the fault is "slow"."""
        step = self.server.SLOW_BYTES_PER_SEC // 20 if fault == "slow" else max(size, 1)
        for start in range(0, size, step):
            time.sleep(0.05 if start else 0)
            yield min(step, size - start)

    def _forwarded(self, head, content):
        head = re.sub(rb"(?im)^(connection|expect):.*\n", b"", head)
        with self.server.one_at_a_time, socket.create_connection(self.server.upstream) as upstream:
            upstream.sendall(head + b"Connection: close\r\n\r\n" + content)
            reply = b"".join(iter(lambda: upstream.recv(1 << 16), b""))
        # The address of a resumable upload must lead through the proxy too.
        upstream_url = b"(?im)(?<=^location: )http://[^/]+"
        return re.sub(upstream_url, self.server.url.encode(), reply[:2048]) + reply[2048:]
