"""A bucket has no locks. So a launch keeps rewriting an object that names its trials.

Beside it lies a token that is written once. A beat that was under way when its launch was suspended
can bring the object back after a successor has removed it, but nothing brings back the token.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from algoperf.storage.bucket import BucketError
from algoperf.storage.paths import BucketPath

BEAT_SEC = 5.0
_FOLDER = ".leases"


class Lease:
    def __init__(self, folder: BucketPath, trials: range, on_beat: Callable[[], None]) -> None:
        self._folder = folder
        self._name = f"{_FOLDER}/{secrets.token_hex(8)}.json"
        self._terms: dict[str, Any] = {
            "trials": [trials.start, trials.stop],
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "replaces": [],
        }
        self._beats = itertools.count()
        self._on_beat = on_beat
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._send_heartbeats, name="algoperf-lease", daemon=True
        )

    def take(self) -> bool:
        """False if a rival is alive. One that stays silent for two beats is replaced."""
        self._write()
        self._folder.write(_token_name(self._name), b"held")
        self._thread.start()
        rivals = self._rivals()
        deadline = time.monotonic() + 2.5 * BEAT_SEC
        while any(map(_may_be_alive, rivals.values())) and time.monotonic() < deadline:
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
        """A launch that was only cut off or suspended finds out here, before it writes again."""
        replaced = (self._name in terms["replaces"] for terms in self._rivals().values())
        if (
            self._ended.is_set()
            or any(replaced)
            or self._folder.read(_token_name(self._name)) is None
        ):
            self._ended.set()
        return not self._ended.is_set()

    def give_up(self) -> None:
        self._ended.set()
        if self._thread.is_alive():
            self._thread.join()
        with contextlib.suppress(BucketError):
            self._remove(self._name)

    def _send_heartbeats(self) -> None:
        while not self._ended.wait(BEAT_SEC):
            with contextlib.suppress(OSError):
                self._write()
                if self.is_held():
                    self._on_beat()

    def _write(self) -> None:
        terms = self._terms | {"beat": next(self._beats)}
        self._folder.write(self._name, json.dumps(terms).encode())

    def _remove(self, name: str) -> None:
        self._folder.remove(_token_name(name))
        self._folder.remove(name)

    def _rivals(self) -> dict[str, dict[str, Any]]:
        start, stop = self._terms["trials"]
        rivals = {}
        leases = {name for name in self._folder.object_names(_FOLDER) if name.endswith(".json")}
        for name in leases - {self._name}:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                terms = {"replaces": []} | json.loads(self._folder.read(name) or b"")
                if terms["trials"][0] < stop and start < terms["trials"][1]:
                    rivals[name] = terms
        return rivals


def _token_name(name: str) -> str:
    return name.removesuffix(".json") + ".held"


def _may_be_alive(terms: dict[str, Any]) -> bool:
    is_on_this_host = terms.get("host") == socket.gethostname() and type(terms.get("pid")) is int
    return not is_on_this_host or psutil.pid_exists(terms["pid"])
