"""Keeps two launches from running the same trials in a bucket, which has no file locks.

A launch holds a lease: an object that names its trials, and that it rewrites at every heartbeat.
Another launch may take over the trials once the heartbeats stop.

Beside the lease lies a token, which is written only once. If a launch is suspended in the middle of
a heartbeat, that write can bring the lease back after a successor has removed it. Nothing brings
back the token, so the token tells whether the lease is still held.
"""

import contextlib
import itertools
import json
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from algoperf.errors import OutageError, UsageError
from algoperf.storage import retries
from algoperf.storage.bucket import BucketError
from algoperf.storage.paths import BucketPath

BEAT_SEC = 5.0
FOLDER = ".leases"


class Lease:
    """One launch's claim on a range of trials. `on_beat` is called at each heartbeat."""

    def __init__(self, folder: BucketPath, trials: range, on_beat: Callable[[], None]) -> None:
        self._folder = folder
        self._name = f"{FOLDER}/{secrets.token_hex(8)}.json"
        self._terms: dict[str, Any] = {
            "trials": [trials.start, trials.stop],
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "replaces": [],
        }
        self._beats = itertools.count()
        self._on_beat = on_beat
        self._ended = threading.Event()
        self._seen_at = -math.inf
        self._thread = threading.Thread(
            target=self._send_heartbeats, name="algoperf-lease", daemon=True
        )

    def take(self) -> bool:
        """Claims the trials, and returns False if a live launch holds any of them.

        A rival that misses two heartbeats is taken to be dead, and its lease is removed.
        """
        self._write()
        self._folder.write(_token_name(self._name), b"held")
        self._thread.start()
        rivals = self._rivals()
        deadline = time.monotonic() + 2.5 * BEAT_SEC
        while any(map(_may_be_alive, rivals.values())) and time.monotonic() < deadline:
            if retries.stop_requested.is_set():
                raise KeyboardInterrupt
            time.sleep(BEAT_SEC / 5)
            earlier, rivals = rivals, self._rivals()
            if any(terms != earlier.get(name, terms) for name, terms in rivals.items()):
                return False
        self._terms["replaces"] = list(rivals)
        self._write()
        for name in rivals:
            self._remove(name)
        return True

    def is_held(self) -> bool:
        """Tells whether this launch still holds the lease.

        A launch that was cut off or suspended asks before it writes again, since another may have
        taken over in the meantime.
        """
        replaced = (self._name in terms["replaces"] for terms in self._rivals().values())
        if (
            self._ended.is_set()
            or any(replaced)
            or self._folder.read(_token_name(self._name)) is None
        ):
            self._ended.set()
        self._seen_at = time.time()  # Unlike a monotonic clock, this runs while the host sleeps.
        return not self.has_ended

    def is_surely_held(self) -> bool:
        """Tells, with no request, whether the lease was seen too lately for a rival to have it.

        A rival waits for 2.5 beats, of which one may have passed when the lease was seen.
        """
        return not self.has_ended and 0 <= time.time() - self._seen_at < 1.5 * BEAT_SEC

    @property
    def has_ended(self) -> bool:
        """Whether the lease was given up, or has been found lost."""
        return self._ended.is_set()

    def give_up(self, *, is_reachable: bool = True) -> None:
        """Stops the heartbeats and removes the lease, if the bucket can be reached."""
        self._ended.set()
        if not is_reachable:
            return
        if self._thread.is_alive():
            self._thread.join()
        with contextlib.suppress(BucketError, OutageError):
            self._remove(self._name)

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(BEAT_SEC):
            with contextlib.suppress(OSError, OutageError, UsageError):
                self._write()
                if self.is_held():
                    self._on_beat()

    def _write(self) -> None:
        """Writes the lease with a new heartbeat number, so that rivals see it change."""
        terms = self._terms | {"beat": next(self._beats)}
        self._folder.write(self._name, json.dumps(terms).encode())

    def _remove(self, name: str) -> None:
        self._folder.remove(_token_name(name))
        self._folder.remove(name)

    def _rivals(self) -> dict[str, dict[str, Any]]:
        """Returns the terms of the other leases that share a trial with this one, by name."""
        start, stop = self._terms["trials"]
        rivals = {}
        leases = {name for name in self._folder.object_names(FOLDER) if name.endswith(".json")}
        for name in leases - {self._name}:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                terms = {"replaces": []} | json.loads(self._folder.read(name) or b"")
                if terms["trials"][0] < stop and start < terms["trials"][1]:
                    rivals[name] = terms
        return rivals


def _token_name(name: str) -> str:
    return name.removesuffix(".json") + ".held"


def _may_be_alive(terms: dict[str, Any]) -> bool:
    """Returns False only if the lease's holder ran on this host and its process is gone."""
    is_on_this_host = terms.get("host") == socket.gethostname() and type(terms.get("pid")) is int
    return not is_on_this_host or psutil.pid_exists(terms["pid"])
