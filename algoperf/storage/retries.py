"""Holds the only layer of retries for requests to a bucket, and their one deadline.

An attempt fails when no byte has moved for the timeout. A request that fails in a way that may pass
is repeated, until its trouble has lasted for twice the timeout. That is then an outage.
"""

import asyncio
import itertools
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from absl import logging

from algoperf.errors import OutageError
from algoperf.storage.progress import Progress, current_attempt

T = TypeVar("T")

# This is set while a signal is asking the process to stop. Every request is then in a hurry.
stop_requested = threading.Event()

_HURRIED_DEADLINE_SEC = 5.0
_TICK_SEC = 0.25
_SILENCE = "no data is moving"
_MAX_PAUSE_SEC = 5.0
_MAX_DRAINING_TIMEOUTS = 4
_WARN_AFTER_SEC, _WARN_EVERY_SEC = 5.0, 30.0


@dataclass
class Operation:
    """Something that is asked of a bucket. It takes one request, or several for a long listing."""

    url: str
    action: str  # It is "read", "listed", "written" or "removed".
    began: float  # When it was asked for, although it may have had to queue since.


current_operation = ContextVar[Operation]("current_operation")


class Retrier:
    """Sends requests, and repeats those whose errors `is_transient` accepts.

    Attributes:
        is_hurried: Whether to give up after a few seconds, because the caller cannot wait.
        may_repeat: A function that can hold back an operation's next attempt, by returning false.
        sent_bytes: How much all attempts have sent so far.
    """

    def __init__(self, timeout_sec: float, is_transient: Callable[[Exception], bool]) -> None:
        self.is_hurried = False
        self.may_repeat: Callable[[Operation], bool] = lambda operation: True
        self.sent_bytes = 0
        self.timeout_sec, self._is_transient = timeout_sec, is_transient
        self._warned_at = self._gave_up_at = -math.inf
        self._outage = ""

    async def send(self, request: Callable[[], Awaitable[T]]) -> T:
        """Returns the result of a request of the current operation, or raises `OutageError`."""
        if current_attempt.get():  # The caller repeats this request, along with reading its reply.
            return await request()
        operation = current_operation.get()
        if operation.began < self._gave_up_at:  # It has sat out the deadline behind other requests.
            raise OutageError(self._outage)
        trouble_began = math.inf
        for count in itertools.count(1):
            progress = Progress()
            try:
                if count == 1 or self.may_repeat(operation):
                    return await self._attempt(request, progress, trouble_began)
            except Exception as error:  # The clients' errors have no common base class.
                if not self._is_transient(error):
                    raise
                reason = _SILENCE if error.args == (_SILENCE,) else describe(error)
            silent_sec = min(progress.silent_sec, self.timeout_sec)
            trouble_began = min(trouble_began, time.monotonic() - silent_sec)
            pause_sec = min(0.1 * 2 ** min(count, 10), _MAX_PAUSE_SEC) * random.uniform(0.5, 1)
            await self._pause(pause_sec, trouble_began, reason)
        raise AssertionError

    @property
    def _deadline_sec(self) -> float:
        return self._cut_if_hurried(2 * self.timeout_sec)

    def _allowed_silence_sec(self, progress: Progress) -> float:
        """Returns how long an attempt may be silent: the timeout, and more after slow sending.

        Megabytes can wait in the buffers of a slow server or proxy, where their progress is hidden.
        """
        draining_sec = min(progress.sending_sec, _MAX_DRAINING_TIMEOUTS * self.timeout_sec)
        return self._cut_if_hurried(self.timeout_sec + draining_sec)

    def _cut_if_hurried(self, seconds: float) -> float:
        is_hurried = self.is_hurried or stop_requested.is_set()
        return min(seconds, _HURRIED_DEADLINE_SEC) if is_hurried else seconds

    async def _attempt(
        self, request: Callable[[], Awaitable[T]], progress: Progress, trouble_began: float
    ) -> T:
        """Sends a request once, and raises `TimeoutError` if it stalls."""
        loop, counted_bytes = asyncio.get_running_loop(), 0
        timer: asyncio.TimerHandle

        def count_sent_bytes() -> None:
            nonlocal counted_bytes
            self.sent_bytes += progress.sent_bytes - counted_bytes
            counted_bytes = progress.sent_bytes

        # Silence is counted in ticks, so a time in which this process stood still is not blamed.
        def tick() -> None:
            nonlocal timer
            count_sent_bytes()
            progress.age_sec += _TICK_SEC
            progress.silent_sec += _TICK_SEC
            if (left_sec := self._allowed_silence_sec(progress) - progress.silent_sec) <= 0:
                progress.has_ended = True  # TLS sends a goodbye, which must not end the silence.
                limit.reschedule(loop.time())
            else:
                trouble_sec = max(progress.silent_sec, time.monotonic() - trouble_began)
                left_sec = max(left_sec, self._deadline_sec - trouble_sec)
                self._warn(progress.silent_sec - progress.sending_sec, left_sec, _SILENCE)
                timer = loop.call_later(_TICK_SEC, tick)

        timer = loop.call_later(_TICK_SEC, tick)
        token = current_attempt.set(progress)
        try:
            async with asyncio.timeout(None) as limit:
                return await request()
        except TimeoutError:
            if not limit.expired():
                raise
            progress.disconnect()
            raise TimeoutError(_SILENCE) from None
        finally:
            timer.cancel()
            count_sent_bytes()
            progress.has_ended, progress.connection = True, None
            current_attempt.reset(token)

    async def _pause(self, seconds: float, trouble_began: float, reason: str) -> None:
        """Sleeps between two attempts, and raises `OutageError` once the deadline has come."""
        end = time.monotonic() + seconds
        while (trouble_sec := time.monotonic() - trouble_began) < self._deadline_sec:
            self._warn(trouble_sec, self._deadline_sec - trouble_sec, reason)
            if (left_sec := end - time.monotonic()) <= 0:
                return
            await asyncio.sleep(min(left_sec, _TICK_SEC))
        operation = current_operation.get()
        self._gave_up_at = time.monotonic()
        self._outage = (
            f"{operation.url} cannot be {operation.action}: the bucket has been out of reach for "
            f"{trouble_sec:.0f} s ({reason})."
        )
        raise OutageError(self._outage)

    def _warn(self, trouble_sec: float, left_sec: float, reason: str) -> None:
        """Says that a request is in trouble, unless that is brief or was said a moment ago."""
        is_due = time.monotonic() - self._warned_at > _WARN_EVERY_SEC
        if is_due and trouble_sec >= min(_WARN_AFTER_SEC, self.timeout_sec):
            self._warned_at, operation = time.monotonic(), current_operation.get()
            logging.warning(
                "Waiting for %s to be %s (%s). Retrying for up to %.0f s more.",
                *(operation.url, operation.action, reason, left_sec),
            )


def describe(error: Exception) -> str:
    """Returns a client's error as one short line, although a server may send a whole page."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(":. ")
