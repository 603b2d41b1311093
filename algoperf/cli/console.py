"""Prints tables and text on standard output, and logs and progress bars on standard error."""

import contextlib
import logging as python_logging
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from absl import flags, logging

_UNLIMITED_WIDTH = 10_000
_PLAIN_PERIOD_SEC = 30


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], wrapping: Sequence[str] = ()
) -> None:
    """Prints a table, whose cells are plain text and are never read as markup.

    On a narrow terminal, only the columns named in `wrapping` are wrapped.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = [
        Column(Text(name), no_wrap=name not in wrapping, overflow="fold") for name in columns
    ]
    table = Table(
        *headers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1)
    )
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    if title:
        console.print(Text(title, style="bold"))
    with console.capture() as capture:
        console.print(table)
    print("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def print_wide_table(
    title: str, columns: Sequence[str], rows: Sequence[Sequence[str]], keys: int = 1
) -> None:
    """Prints a table, split by columns into as many tables as the terminal's width requires.

    Each part repeats the first `keys` columns, which identify the rows.
    """
    terminal_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_WIDTH
    widths = [2 + max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    parts = [list(range(keys))]
    for index in range(keys, len(columns)):
        if (
            len(parts[-1]) > keys
            and sum(widths[i] for i in (*parts[-1], index)) > terminal_width + 2
        ):
            parts.append(list(range(keys)))
        parts[-1].append(index)
    for part in parts:
        header, *body = ([row[index] for index in part] for row in (columns, *rows))
        print_table(title if part is parts[0] else "", header, body, [columns[keys - 1]])


def print_text(*paragraphs: str) -> None:
    """Prints each paragraph, wrapped between words if the output is a terminal."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_WIDTH
    for text in paragraphs:
        print(textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False))


def duration(seconds: float) -> str:
    """Formats a time as "12.34 s", or as hours:minutes:seconds from 100 seconds on."""
    if seconds < 100:
        return f"{seconds:.2f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def meters() -> Iterator[Callable[[str, int | None, str], Callable[[int], None]]]:
    """Yields a function that starts a progress bar from a title, a total and a unit.

    That function returns another, which advances the bar by a count. If standard error is not a
    terminal, a line is logged at the start and then every 30 seconds instead.
    """
    from rich import progress
    from rich.console import Console

    is_terminal = sys.stderr.isatty()
    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
    figures = (
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bars = progress.Progress(
        *columns, *figures, console=Console(stderr=True), disable=not is_terminal
    )

    def meter(title: str, total: int | None, unit: str) -> Callable[[int], None]:
        task, done_count, next_log_time = bars.add_task(title, total=total), 0, 0.0

        def advance(count: int) -> None:
            nonlocal done_count, next_log_time
            bars.advance(task, count)
            done_count += count
            if not is_terminal and time.monotonic() >= next_log_time:
                next_log_time = time.monotonic() + _PLAIN_PERIOD_SEC
                logging.info(
                    "%s: %s of %s %s",
                    title,
                    f"{done_count:,}",
                    f"{total:,}" if total else "?",
                    unit,
                )

        advance(0)
        return advance

    with bars if is_terminal else contextlib.nullcontext():
        yield meter


class _StderrHandler(python_logging.Handler):
    """Writes log records to whatever `sys.stderr` is at that moment.

    A `StreamHandler` would keep the stream that it started with, but the live display replaces
    `sys.stderr` while it is shown.
    """

    def emit(self, record: python_logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


class _TerminalFormatter(python_logging.Formatter):
    """Formats a record with no time stamp, and with a prefix such as "warning: " above INFO."""

    def format(self, record: python_logging.LogRecord) -> str:
        is_info = record.levelno <= python_logging.INFO
        return ("" if is_info else f"{record.levelname.lower()}: ") + super().format(record)


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Shows each distinct warning only once, for commands that read the same file for many jobs."""
    seen: set[str] = set()

    def is_new(record: python_logging.LogRecord) -> bool:
        is_repeat = record.levelno == python_logging.WARNING and record.getMessage() in seen
        seen.add(record.getMessage())
        return not is_repeat

    logging.get_absl_logger().addFilter(is_new)
    try:
        yield
    finally:
        logging.get_absl_logger().removeFilter(is_new)


def set_up_logging(
    verbosity: int = logging.INFO, *, may_be_terminal: bool = True, in_python: bool = False
) -> None:
    """Sends absl's log, which submissions use too, to standard error.

    Lines have absl's time stamps unless they go to a terminal, or to a caller of the Python API.
    """
    handler, terminal = _StderrHandler(), in_python or (may_be_terminal and sys.stderr.isatty())
    handler.setFormatter(_TerminalFormatter() if terminal else logging.PythonFormatter())
    logger = logging.get_absl_logger()
    logger.handlers, logger.propagate = [handler], False
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(verbosity)
    # Without this, a submission that reads an absl flag of its own would fail.
    flags.FLAGS.mark_as_parsed()
