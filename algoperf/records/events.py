"""Writes scalars as a TensorBoard event file.

TensorBoard's own writer imports TensorFlow where that is installed, and holds rows in a queue that
a kill would lose. Scalars need just three protobuf messages, which are encoded here.
"""

import os
import socket
import struct
import time
from pathlib import Path

import google_crc32c

from algoperf.records.table import Row

_FLOAT32_MAX = 3.4028234e38


def _varint(number: int) -> bytes:
    number &= 2**64 - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _field(number: int, body: bytes) -> bytes:
    """A protobuf field that has a length: text, or a nested message."""
    return bytes([number << 3 | 2]) + _varint(len(body)) + body


def _scalar(tag: str, value: float) -> bytes:
    """Summary.value, which is {1: tag, 2: simple_value}."""
    if abs(value) > _FLOAT32_MAX:
        value = float("inf") if value > 0 else float("-inf")
    return _field(1, _field(1, tag.encode()) + struct.pack("<Bf", 2 << 3 | 5, value))


def _with_checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC32C."""
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class EventLog:
    def __init__(self, folder: Path) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._file = (folder / name).open("ab")
        self._write_event(0, _field(3, b"brain.Event:2"))

    def append(self, row: Row, step: int) -> None:
        scalars = (_scalar(k, v) for k, v in row.items() if isinstance(v, int | float))
        self._write_event(step, _field(5, b"".join(scalars)))

    def close(self) -> None:
        self._file.close()

    def _write_event(self, step: int, content: bytes) -> None:
        """Event is {1: wall_time, 2: step} and either {3: file_version} or {5: summary}."""
        event = struct.pack("<BdB", 1 << 3 | 1, time.time(), 2 << 3) + _varint(step) + content
        self._file.write(_with_checksum(struct.pack("<Q", len(event))) + _with_checksum(event))
        self._file.flush()
