"""Gives each rank a log file in the trial's folder. Only rank 0 also writes to the console."""

import contextlib
import io
import logging as python_logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from absl import logging

from algoperf.distributed.failure_monitor import Failure
from algoperf.records.folders import open_rank_log, reopened_log


class RankLog:
    """Copies what a rank prints and logs into its file in the present trial's folder.

    What comes before the first trial is kept in memory, and goes into that trial's file.
    """

    def __init__(self, rank: int, has_live_display: bool) -> None:
        self._rank = rank
        self._has_live_display = has_live_display
        self._file: TextIO = io.StringIO()
        self._path: Path | None = None
        self._console = sys.stderr

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Sends the process's output to the log file within the block.

        Ranks other than 0 show only the first line of each error on the console.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(self._close)
            handler: python_logging.Handler
            if self._has_live_display:  # It draws on stderr, which must stay out of the file.
                handler = python_logging.StreamHandler(_Tee(self, sys.stderr, echoes=False))
                handler.setFormatter(logging.PythonFormatter())
            else:
                handler = python_logging.StreamHandler(self._console)
                handler.setLevel(python_logging.ERROR)
                handler.format = self._first_line  # type: ignore[method-assign]
                stderr = _Tee(self, sys.stderr, echoes=self._rank == 0)
                stack.enter_context(contextlib.redirect_stderr(stderr))
            stdout = _Tee(self, sys.stdout, echoes=self._rank == 0)
            stack.enter_context(contextlib.redirect_stdout(stdout))
            if self._rank or self._has_live_display:
                logging.get_absl_logger().addHandler(handler)
                stack.callback(logging.get_absl_logger().removeHandler, handler)
            yield

    def move_to(self, trial_folder: Path) -> None:
        """Closes the present log file, and goes on in the one of another trial."""
        try:
            file = open_rank_log(trial_folder, self._rank)
        except OSError as error:
            logging.error("The log file of rank %d cannot be written: %s", self._rank, error)
            return
        early_text = self._file.getvalue() if isinstance(self._file, io.StringIO) else ""
        self._close()
        self._file, self._path = file, Path(file.name)
        self.write(early_text)

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # The trial's records report a full disk.
            self._file.write(text)

    def mend(self) -> None:
        """Puts the log file back if someone has replaced or removed it."""
        if self._path:
            with contextlib.suppress(OSError):
                self._file = reopened_log(self._file)

    def announce(self, failure: Failure) -> None:
        """Logs a failure that ends all ranks.

        It is an error on rank 0 and on the rank that failed, and on every rank if rank 0 has
        vanished.
        """
        is_reporter = self._rank in (0, failure.rank) or (failure.rank == 0 and not failure.place)
        message = f"Rank {failure.rank} failed, so all ranks stop. {failure.headline}"
        level = logging.ERROR if is_reporter else logging.INFO
        logging.log(level, "%s", f"{message}\n{failure.details}".rstrip())

    def _first_line(self, record: python_logging.LogRecord) -> str:
        """Formats a record for the console as its first line, and points to the log file."""
        pointer = f" See {self._path}." if self._path else ""
        return f"[rank {self._rank}] {record.getMessage().partition(chr(10))[0]}{pointer}"

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class _Tee(io.TextIOBase):
    """Stands in for stdout or stderr, and writes to the log and perhaps to the console too."""

    def __init__(self, log: RankLog, console: TextIO, echoes: bool) -> None:
        self._log, self._console, self._echoes = log, console, echoes

    def write(self, text: str) -> int:
        self._log.write(text)
        return self._console.write(text) if self._echoes else len(text)

    def flush(self) -> None:
        if self._echoes and not self._console.closed:
            self._console.flush()

    def isatty(self) -> bool:
        return self._echoes and self._console.isatty()

    def fileno(self) -> int:
        return self._console.fileno()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._console, name)
