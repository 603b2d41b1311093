"""Real object stores on loopback, and a proxy in front of one that misbehaves on request."""

import contextlib
import re
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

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
    """`fault(target)` names what to do to a read of an object, or gives None."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.reads, self.lists = ("127.0.0.1", upstream_port), [], []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.fault = lambda target: None
        self.one_at_a_time = threading.Lock()  # As the GCS emulator serves them.
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients hang up on reads that they no longer need."""


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
        target, is_read = head.split()[1].decode(), b"\nrange:" in head.lower()
        (self.server.reads if is_read else self.server.lists).append(target)
        fault = self.server.fault(target) if is_read else None
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        elif fault == "stall":
            time.sleep(3)
        elif isinstance(fault, int):
            self.wfile.write(
                b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % fault
            )
        else:
            headers, _, body = self._forwarded(head).partition(b"\r\n\r\n")
            if fault == "short, and says so":
                headers = re.sub(rb"(?i)content-length: \d+", b"Content-Length: 99", headers)
            body = body[:99] if fault else body
            self.wfile.write(headers + b"\r\nConnection: close\r\n\r\n" + body)

    def _forwarded(self, head):
        head = re.sub(rb"(?im)^connection:.*\n", b"", head)
        with self.server.one_at_a_time, socket.create_connection(self.server.upstream) as upstream:
            upstream.sendall(head + b"Connection: close\r\n\r\n")
            return b"".join(iter(lambda: upstream.recv(1 << 16), b""))
