"""Reads and writes TFRecord files of tf.train.Example, without TensorFlow.

Damaged data raises `ValueError`. A record is a length, its checksum, a payload and its checksum.
The payload is this protobuf, in which the numbers are those of the fields:

    {1: features {1: entry {1: key, 2: value {1: bytes | 2: floats | 3: integers {1: ...}}}}}
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np

from algoperf import wire

MAX_BYTES = 128 << 20

_HEADER, _FOOTER = 12, 4
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_FIXED_SIZES = {1: 8, 5: 4}  # The size in bytes of each protobuf wire type that has a fixed one.


def encode(features: Mapping[str, bytes | int]) -> bytes:
    """Returns one whole record that holds these features."""

    def entry(key: str, value: bytes | int) -> bytes:
        list_field, body = (
            (_INT64_LIST, wire.varint(value)) if isinstance(value, int) else (_BYTES_LIST, value)
        )
        feature = wire.field(list_field, wire.field(1, body))
        return wire.field(1, wire.field(1, key.encode()) + wire.field(2, feature))

    return wire.record(wire.field(1, b"".join(entry(*item) for item in features.items())))


def boundaries(read: Callable[[int, int], bytes], size: int, expected: int) -> np.ndarray:
    """Returns the offset at which each record of a shard starts, and then the shard's size.

    `read(count, offset)` must return bytes of the shard. Only the records' headers are read.
    """
    offsets = [0]
    while (offset := offsets[-1]) < size and len(offsets) <= expected:
        try:
            offsets.append(offset + _record_size(read(_HEADER, offset)))
        except ValueError as error:
            raise ValueError(f"at byte {offset}, {error}") from None
    if offsets[-1] > size:
        raise ValueError(f"it is cut short in the record at byte {offsets[-2]}")
    if offsets[-1] < size or len(offsets) <= expected:
        actual = "more" if offsets[-1] < size else len(offsets) - 1
        raise ValueError(f"dataset_info.json gives it {expected} records, but it has {actual}")
    return np.array(offsets)


def _record_size(header: bytes) -> int:
    """Checks a record's header, and returns the size of the whole record."""
    if len(header) < _HEADER:
        raise ValueError("it is cut short")
    if wire.checksum(header[:8]) != header[8:_HEADER]:
        raise ValueError("the checksum of a record's length is wrong")
    if (size := _HEADER + int.from_bytes(header[:8], "little") + _FOOTER) > MAX_BYTES:
        raise ValueError(f"a record of {size} bytes is over the limit of {MAX_BYTES >> 20} MiB")
    return size


def records(shard: bytes, expected: int) -> Iterator[bytes]:
    """Yields each record of a shard that is in memory, and that must have `expected` of them."""
    edges = boundaries(lambda count, offset: shard[offset : offset + count], len(shard), expected)
    return (shard[start:end] for start, end in itertools.pairwise(edges))


def stream(file: BinaryIO) -> Iterator[bytes]:
    """Yields each record of a file, however many it has."""
    while header := file.read(_HEADER):
        yield header + file.read(_record_size(header) - _HEADER)


class Example:
    """The features in one record. A feature that is missing or of another type reads as empty."""

    def __init__(self, record: bytes) -> None:
        if _record_size(record) != len(record):
            raise ValueError("it is cut short")
        payload = record[_HEADER:-_FOOTER]
        if wire.checksum(payload) != record[-_FOOTER:]:
            raise ValueError("its checksum is wrong")
        self._features = {}
        for group in _values(memoryview(payload), 1):
            for entry in _values(group, 1):
                self._features[b"".join(_values(entry, 1))] = list(_values(entry, 2))

    def strings(self, key: str) -> list[memoryview]:
        return self._list_values(key, _BYTES_LIST)

    def floats(self, key: str) -> np.ndarray:
        return np.frombuffer(b"".join(self._list_values(key, _FLOAT_LIST)), "<f4")

    def integers(self, key: str) -> list[int]:
        packed, offset, values = memoryview(b"".join(self._list_values(key, _INT64_LIST))), 0, []
        while offset < len(packed):
            value, offset = _varint(packed, offset)
            values.append(value - 2**64 if value >= 2**63 else value)
        return values

    def _list_values(self, key: str, list_field: int) -> list[memoryview]:
        """Returns the raw values of a feature, if its list is of the type `list_field`."""
        features = self._features.get(key.encode(), ())
        lists = (value_list for feature in features for value_list in _values(feature, list_field))
        return [value for value_list in lists for value in _values(value_list, 1)]


def image_and_label(record: bytes) -> tuple[bytes, int]:
    example = Example(record)
    images, labels = example.strings("image"), example.integers("label")
    if len(images) != 1 or len(labels) != 1:
        raise ValueError("it must have one 'image' of bytes, and one integer 'label'")
    return bytes(images[0]), labels[0]


def _values(message: memoryview, field_number: int) -> Iterator[memoryview]:
    """Yields the bytes of each field of a protobuf message that has this number.

    Joining them gives the same bytes whether a list of numbers was written packed or not.
    """
    offset = 0
    while offset < len(message):
        tag, start = _varint(message, offset)
        if tag & 7 == 2:
            size, start = _varint(message, start)
            offset = start + size
        elif tag & 7 == 0:
            offset = _varint(message, start)[1]
        else:
            offset = start + _FIXED_SIZES.get(tag & 7, len(message) + 1)
        if offset > len(message):
            raise ValueError("it is not a tf.train.Example")
        if tag >> 3 == field_number:
            yield message[start:offset]


def _varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Returns the protobuf varint at `offset`, and the offset that follows it."""
    value = 0
    for count, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value & 2**64 - 1, offset + count + 1
    raise ValueError("it is not a tf.train.Example")
