"""Lets a thread wait for a download that runs in the background."""

import concurrent.futures
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeAlias, TypeVar

from absl import logging

from algoperf.errors import OutageError
from algoperf.storage import retries
from algoperf.storage.spill import SpillFile

T = TypeVar("T")
# A download's bytes: in memory, in a temporary file, or at a path in the disk cache.
Content: TypeAlias = bytes | SpillFile | Path

_LONG_WAIT_SEC = 10


class Download:
    """A download in the background, which is cancelled when the last reference to it is dropped."""

    def __init__(self, url: str, future: "Future[Content]") -> None:
        self._url, self.future = url, future
        weakref.finalize(self, future.cancel)

    def result(self, while_waiting: Callable[[], None] = lambda: None) -> Content:
        """Waits for the content. `while_waiting` is called often, and may raise an error."""
        return wait_for(self.future, self._url, while_waiting)


def wait_for(future: Future[T], url: str, while_waiting: Callable[[], None] = lambda: None) -> T:
    """Returns a download's result. A long wait is reported, or ended if the process must stop."""
    began = time.monotonic()
    while not future.done():
        while_waiting()
        if time.monotonic() - began > _LONG_WAIT_SEC:
            if retries.stop_requested.is_set():
                raise OutageError(f"{url} had not arrived when the process was told to stop.")
            logging.log_every_n_seconds(logging.INFO, "Waiting for %s to arrive.", 60, url)
        concurrent.futures.wait([future], timeout=0.2)
    return future.result()
