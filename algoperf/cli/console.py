"""Tables on standard output, and log lines on standard error."""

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
    """Only the `wrapping` columns give way on a narrow terminal. No cell is read as markup."""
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
    """In as many parts as a terminal needs, each with the first `keys` columns."""
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_WIDTH
    widths = [2 + max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    parts = [list(range(keys))]
    for at in range(keys, len(columns)):
        if len(parts[-1]) > keys and sum(widths[i] for i in (*parts[-1], at)) > room + 2:
            parts.append(list(range(keys)))
        parts[-1].append(at)
    for part in parts:
        header, *body = ([row[at] for at in part] for row in (columns, *rows))
        print_table(title if part is parts[0] else "", header, body, [columns[keys - 1]])


def print_text(*paragraphs: str) -> None:
    """Wrapped between words on a terminal."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _UNLIMITED_WIDTH
    for text in paragraphs:
        print(textwrap.fill(text, width, subsequent_indent="  ", break_on_hyphens=False))


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@contextlib.contextmanager
def meters() -> Iterator[Callable[[str, int | None, str], Callable[[int], None]]]:
    """Progress bars on a terminal. Anywhere else, a line when a task starts, and now and then."""
    from rich import progress
    from rich.console import Console

    live = sys.stderr.isatty()
    columns = (progress.TextColumn("{task.description}", markup=False), progress.BarColumn())
    figures = (
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bars = progress.Progress(*columns, *figures, console=Console(stderr=True), disable=not live)

    def meter(title: str, total: int | None, unit: str) -> Callable[[int], None]:
        task, done, due = bars.add_task(title, total=total), 0, 0.0

        def advance(count: int) -> None:
            nonlocal done, due
            bars.advance(task, count)
            done += count
            if not live and time.monotonic() >= due:
                due = time.monotonic() + _PLAIN_PERIOD_SEC
                logging.info(
                    "%s: %s of %s %s", title, f"{done:,}", f"{total:,}" if total else "?", unit
                )

        advance(0)
        return advance

    with bars if live else contextlib.nullcontext():
        yield meter


class _StderrHandler(python_logging.Handler):
    def emit(self, record: python_logging.LogRecord) -> None:
        # Looked up each time, because the live display replaces the stream while it is shown.
        print(self.format(record), file=sys.stderr, flush=True)


class _TerminalFormatter(python_logging.Formatter):
    def format(self, record: python_logging.LogRecord) -> str:
        is_news = record.levelno <= python_logging.INFO
        return ("" if is_news else f"{record.levelname.lower()}: ") + super().format(record)


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Shows each warning once, where the same file is read for many jobs."""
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


def set_up_logging(verbosity: int = logging.INFO, *, may_be_terminal: bool = True) -> None:
    """Shows absl's log, which submissions use too. In a file, lines have absl's time stamps."""
    handler, terminal = _StderrHandler(), may_be_terminal and sys.stderr.isatty()
    handler.setFormatter(_TerminalFormatter() if terminal else logging.PythonFormatter())
    logger = logging.get_absl_logger()
    logger.handlers, logger.propagate = [handler], False
    if not flags.FLAGS["verbosity"].present:
        logging.set_verbosity(verbosity)
    flags.FLAGS.mark_as_parsed()  # Or a submission that reads a flag of its own would fail.
