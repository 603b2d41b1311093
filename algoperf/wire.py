"""Writes the little of protobuf and of TFRecord's framing that events and examples need."""

import functools
import struct
from collections.abc import Callable

from algoperf.errors import import_optional


def varint(number: int) -> bytes:
    number &= 2**64 - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(number: int, body: bytes) -> bytes:
    """A field that has a length: text, or a nested message."""
    return bytes([number << 3 | 2]) + varint(len(body)) + body


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    """Imported late, so that a bare checkout can train without it."""
    return import_optional("The TFRecord format", "google_crc32c").value


def checksum(data: bytes) -> bytes:
    """TFRecord's masked CRC32C."""
    crc = _crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join((length, checksum(length), payload, checksum(payload)))
