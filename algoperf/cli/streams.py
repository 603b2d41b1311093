"""Lets a command finish its work after `head`, or whatever else read its output, has gone."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any


@contextlib.contextmanager
def outliving_their_readers() -> Iterator[None]:
    """Discards standard output and error within the block, from when their reader has gone."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in (
            (sys.stdout, contextlib.redirect_stdout),
            (sys.stderr, contextlib.redirect_stderr),
        ):
            # Python has None for a stream that was closed from the start.
            output: Any = _Output(stream or stack.enter_context(open(os.devnull, "w")))
            stack.enter_context(redirect(output))
            stack.callback(output.flush_if_possible)
        yield


class _Output:
    """Stands in for a stream, and points it to the null device once no one reads it any more.

    The descriptor itself is replaced, so native code and child processes can go on writing too.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._is_terminal = stream.isatty()
        if hasattr(stream, "buffer"):
            self.buffer = _Output(stream.buffer)

    def write(self, data: Any) -> int:
        return self._call(self._stream.write, data)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        self._call(self._stream.flush)

    def flush_if_possible(self) -> None:
        """Flushes what a failed command has left, which Python would trip over as it exits."""
        with contextlib.suppress(OSError, ValueError):
            self.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except OSError as error:
            is_terminal_closed = self._is_terminal and error.errno == errno.EIO
            if not (is_terminal_closed or isinstance(error, ConnectionError)):
                raise
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), self._stream.fileno())
        return method(*arguments)
