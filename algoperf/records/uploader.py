"""Uploads snapshots in a thread, and decides how long training waits for them.

An upload takes processor time, which the submission would pay for if it were training. So training
waits, with its clock stopped, while an upload keeps up its pace. An upload that does not is *late*,
and goes on beside training.
"""

import threading
import time
from collections.abc import Callable

from absl import logging

from algoperf.records.snapshot import Snapshot
from algoperf.storage.retries import Retrier, stop_requested

_PATIENCE_SEC = 5.0
_MIN_BYTES_PER_SEC = 5e6  # Sending more slowly than this takes only a few percent of one core.
_REPORT_EVERY_SEC = 30


class Uploader:
    """Calls `upload` on one snapshot at a time. A snapshot that waits gives way to a newer one.

    Attributes:
        error: What ended the latest upload, or None if it succeeded.
    """

    def __init__(self, place: str, retrier: Retrier, upload: Callable[[Snapshot], None]) -> None:
        self.error: Exception | None = None
        self._earlier_late_bytes = 0
        self._place, self._retrier, self._upload = place, retrier, upload
        self._lock = threading.RLock()
        self._waiting: Snapshot | None = None
        self._idle = threading.Event()
        self._idle.set()
        # While an upload is late, this has the time and the bytes sent when it was last looked at.
        self._left_at: tuple[float, int] | None = None

    @property
    def late_bytes(self) -> int:
        """Counts what has been sent while nobody was waiting, and so beside training."""
        with self._lock:
            recent_bytes = self._retrier.sent_bytes - self._left_at[1] if self._left_at else 0
            return self._earlier_late_bytes + recent_bytes

    def start(self, snapshot: Snapshot) -> None:
        """Has a snapshot uploaded, after any upload that is under way."""
        self.drop_waiting()
        with self._lock:
            self._waiting = snapshot
            if self._idle.is_set():
                self._idle.clear()
                threading.Thread(target=self._work, name="algoperf-uploader", daemon=True).start()

    def drop_waiting(self) -> None:
        """Forgets the snapshot whose upload has not begun, if there is one."""
        with self._lock:
            if self._waiting is not None:
                self._waiting.close()
            self._waiting = None

    def wait_unless_late(self) -> None:
        """Waits until all is uploaded, or until the upload falls below its pace."""
        left_at = self._stop_counting()
        is_on_time = left_at is None or self._has_kept_pace(*left_at)
        while is_on_time:
            mark = time.monotonic(), self._retrier.sent_bytes
            if self._idle.wait(min(_PATIENCE_SEC, self._retrier.timeout_sec)):
                return
            is_on_time = self._has_kept_pace(*mark)
        with self._lock:
            if self._idle.is_set():
                return
            self._left_at = time.monotonic(), self._retrier.sent_bytes
        if left_at is None and not stop_requested.is_set():
            logging.warning(
                "The upload to %s is late, so training goes on beside it. That can slow the steps "
                "a little, and no time is refunded.",
                self._place,
            )

    def wait(self) -> None:
        """Waits until all is uploaded or has failed, however slowly the bytes move."""
        self._stop_counting()
        first_byte, timeout_sec = self._retrier.sent_bytes, _PATIENCE_SEC
        while not self._idle.wait(timeout_sec):
            timeout_sec = _REPORT_EVERY_SEC
            megabytes = (self._retrier.sent_bytes - first_byte) / 1e6
            logging.info("Waiting for the upload to %s: %.0f MB so far.", self._place, megabytes)

    def _has_kept_pace(self, since: float, sent_bytes: int) -> bool:
        seconds = time.monotonic() - since
        return self._retrier.sent_bytes - sent_bytes >= _MIN_BYTES_PER_SEC * max(seconds, 1)

    def _stop_counting(self) -> tuple[float, int] | None:
        """Stops adding to `late_bytes`, and returns when that began, if an upload was late."""
        with self._lock:
            self._earlier_late_bytes = self.late_bytes
            left_at, self._left_at = self._left_at, None
        return left_at

    def _work(self) -> None:
        while snapshot := self._take_next():
            try:
                self._upload(snapshot)
                self.error = None
            except Exception as error:  # The thread that waits raises it, if it must.
                self.error = error
            finally:
                snapshot.close()

    def _take_next(self) -> Snapshot | None:
        """Returns the snapshot that is waiting. If there is none, the thread is about to end."""
        with self._lock:
            snapshot, self._waiting = self._waiting, None
            if snapshot is None:
                if self._stop_counting() and self.error is None:
                    message = "The upload to %s has caught up. %.0f MB in all went beside training."
                    logging.info(message, self._place, self.late_bytes / 1e6)
                self._idle.set()
        return snapshot
