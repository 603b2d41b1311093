"""Writes scalars as a TensorBoard event file.

TensorBoard's own writer imports TensorFlow where that is installed, and holds rows in a queue that
a kill would lose. Scalars need just three protobuf messages, which are encoded here.
"""

import os
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from algoperf import wire
from algoperf.records.csv_writer import Row
from algoperf.records.kept_file import KeptFile

_FLOAT32_MAX = 3.4028234e38


def _scalar(tag: str, value: float) -> bytes:
    """Encodes one `Summary.value` message, whose fields are {1: tag, 2: simple_value}."""
    if abs(value) > _FLOAT32_MAX:
        value = float("inf") if value > 0 else float("-inf")
    return wire.field(1, wire.field(1, tag.encode()) + struct.pack("<Bf", 2 << 3 | 5, value))


def sizes(folder: Path) -> dict[str, int]:
    """Returns the size of each event file in a folder, by its name."""
    return {path.name: path.stat().st_size for path in folder.glob("events.out.tfevents.*")}


def rewind(folder: Path, marks: Mapping[str, int]) -> None:
    """Cuts a folder's event files back to the `sizes` that they had, and deletes any newer file."""
    for name, size in sizes(folder).items():
        if name not in marks:
            (folder / name).unlink()
        elif size > marks[name]:
            os.truncate(folder / name, marks[name])


class EventLog:
    """Appends the numbers of each row to a new event file, and flushes it at once."""

    def __init__(self, folder: Path, launch: int) -> None:
        """Starts the file. `launch` tells apart those of one process, if it resumes a trial."""
        suffix = f"{int(time.time())}.{socket.gethostname()}.{os.getpid()}.{launch}"
        self.file = KeptFile(folder / f"events.out.tfevents.{suffix}")
        self.file.start([])
        self._write_event(0, wire.field(3, b"brain.Event:2"))

    def append(self, row: Row, step: int) -> None:
        scalars = (_scalar(k, v) for k, v in row.items() if isinstance(v, int | float))
        self._write_event(step, wire.field(5, b"".join(scalars)))

    def close(self) -> None:
        self.file.close()

    def _write_event(self, step: int, content: bytes) -> None:
        """Writes one `Event` message.

        Its fields are {1: wall_time, 2: step}, and `content`: either {3: file_version} or {5:
        summary}.
        """
        event = struct.pack("<BdB", 1 << 3 | 1, time.time(), 2 << 3) + wire.varint(step) + content
        self.file.append(wire.record(event))
