"""Encodes protocol buffer fields and TFRecord records.

This is just enough to write TensorBoard's event files and TFDS's examples without TensorFlow.
"""

import functools
import struct
from collections.abc import Callable

from algoperf.errors import import_optional


def varint(number: int) -> bytes:
    """Encodes a 64-bit integer as a protocol buffer varint, seven bits to a byte."""
    number &= 2**64 - 1
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field(number: int, body: bytes) -> bytes:
    """Encodes a length-delimited protocol buffer field, such as text or a nested message."""
    return bytes([number << 3 | 2]) + varint(len(body)) + body


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    """Returns the CRC32C function. The import is late, so that training does not need it."""
    return import_optional("The TFRecord format", "google_crc32c").value


def checksum(data: bytes) -> bytes:
    """Returns the masked CRC32C that TFRecord stores after each length and each payload."""
    crc = _crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def record(payload: bytes) -> bytes:
    """Frames a payload as one TFRecord record: its length, then itself, each with a checksum."""
    length = struct.pack("<Q", len(payload))
    return b"".join((length, checksum(length), payload, checksum(payload)))
