"""Continues a download in its partial file, without ever joining the bytes of two different files.

Beside the partial file is a record of the version that its bytes came from. A partial file may also
have no record, or one from another address. Then only samples of its bytes can be compared.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from absl import logging

from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.links import HEAD_BYTES, Link, Reply, RequestError, Version
from algoperf.errors import require_format
from algoperf.storage.files import write_json

FORMAT_VERSION = 1

_SAMPLES, _MAX_SAMPLE_BYTES, _BYTES_PER_SAMPLED_BYTE = 8, 1 << 16, 64
_COSTLY_BYTES = 10**9  # A larger partial file is not given up for what may be a wrong link.


class _RangeNotSentError(Exception):
    """The server did not send the range that was asked for, so the whole file has to come."""


class PartialFile:
    """A download in progress, in a file that is open for reading and appending."""

    def __init__(self, file: BinaryIO, link: Link, advance: Advance, is_verified: bool) -> None:
        """`is_verified` says that a checksum will judge the complete file."""
        self._file, self._link, self._advance, self._is_verified = file, link, advance, is_verified
        self._path = Path(file.name)
        self.rests_on_samples = False  # If true, bytes were kept that no validator vouched for.
        self._reported_bytes = 0
        self._report(self._size())

    def complete(self) -> None:
        """Downloads whatever the file lacks."""
        self._link.retrying(self._attempt, self._size)
        os.fsync(self._file.fileno())

    def _attempt(self) -> None:
        if not self._size():
            return self._download_whole()
        # The start comes first, because a later range of an error page would not look like one.
        with self._link.open(0, HEAD_BYTES) as reply:
            self._protect_from_wrong_link(reply)
            if not reply.is_range:
                return self._copy(reply)
        try:
            if self._is_start_of(reply):
                return self._download_rest(reply.version)
        except _RangeNotSentError:
            return self._download_whole()
        message = "%s does not match the file that the server has now, so it starts again."
        logging.warning(message, self._path)
        return self._download_whole(is_stale=True)

    def _download_whole(self, is_stale: bool = False) -> None:
        with self._link.open(0) as reply:
            self._protect_from_wrong_link(reply)
            self._copy(reply, is_stale)

    def _download_rest(self, version: Version) -> None:
        if version.size is not None and self._size() >= version.size:
            self._file.truncate(version.size)
            self._report(version.size)
            return
        with self._open_range(self._size(), None, version.validator) as reply:
            if reply.version != version:  # Some servers ignore If-Range.
                raise _RangeNotSentError
            self._copy(reply)

    @contextlib.contextmanager
    def _open_range(self, start: int, stop: int | None, if_range: str = "") -> Iterator[Reply]:
        try:
            with self._link.open(start, stop, if_range) as reply:
                if reply.start != start:
                    raise _RangeNotSentError
                yield reply
        except RequestError as error:
            if error.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise _RangeNotSentError from None
            raise

    def _is_start_of(self, first_reply: Reply) -> bool:
        """Returns whether the saved bytes belong to the file that starts with this reply."""
        version, (address_hash, saved_version) = first_reply.version, self._read_record()
        if not self._has_head_of(first_reply):
            return False
        if saved_version and saved_version.size not in (None, version.size):
            return False
        # A validator means something only at its own address.
        if saved_version and saved_version.validator and address_hash == self._link.address_hash:
            if saved_version.validator == version.validator:
                return self._samples_match(version, 1)
            # It may change while the bytes do not, but only a checksum could prove that.
            if not self._is_verified:
                return False
        self.rests_on_samples = self._samples_match(version, _SAMPLES)
        if self.rests_on_samples and not self._is_verified:
            message = (
                "Only samples show that %s is the start of the server's file, and no checksum will "
                "confirm it. If that file may have changed, delete the download and get it again."
            )
            logging.warning(message, self._path)
        return self.rests_on_samples

    def _samples_match(self, version: Version, count: int) -> bool:
        """Compares evenly spaced samples with the server's. The first one ends the saved bytes."""
        end = min(self._size(), version.size or self._size())
        length = min(end // _BYTES_PER_SAMPLED_BYTE + 1, _MAX_SAMPLE_BYTES)
        for stop in (end * number // count for number in range(count, 0, -1)):
            if stop > HEAD_BYTES:  # The head has been compared already.
                with self._open_range(stop - length, stop) as reply:
                    if not self._holds(stop - length, reply.read(length)):
                        return False
        return True

    def _protect_from_wrong_link(self, reply: Reply) -> None:
        is_smaller = (reply.version.size or 0) < self._size()
        if self._size() > _COSTLY_BYTES and is_smaller and not self._has_head_of(reply):
            raise self._link.refusal(
                f"it leads to another file than the one whose first {self._size():,} bytes are in "
                f"{self._path}",
                "Check the link, or delete those bytes if it is right",
            )

    def _copy(self, reply: Reply, is_stale: bool = False) -> None:
        """Saves a reply's body. Saved bytes stay while they agree with it, unless `is_stale`."""
        position, is_appending = reply.start, False
        for block in reply.blocks():
            if not is_appending and (is_stale or not self._holds(position, block)):
                self._file.truncate(position)
                self._write_record(reply.version)
                is_appending = True
            if is_appending:
                self._file.write(block)
                self._file.flush()
            self._report(position := position + len(block))
        # If nothing marks the end, the saved bytes are the only sign that it came too early.
        size = (reply.version.size or 0) if reply.has_marked_end else self._size()
        if position < size:
            raise RequestError(f"the reply ended at {position:,} of {size:,} bytes")
        self._file.truncate(position)

    def _has_head_of(self, reply: Reply) -> bool:
        return self._holds(0, reply.head[: self._size()])

    def _holds(self, position: int, content: bytes) -> bool:
        return os.pread(self._file.fileno(), len(content), position) == content

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _report(self, position: int) -> None:
        self._advance(position - self._reported_bytes)
        self._reported_bytes = position

    def _read_record(self) -> tuple[str, Version | None]:
        """Returns the hash of the address that the saved bytes came from, and their version."""
        try:
            record = json.loads((path := record_of(self._path)).read_bytes())
            require_format(path, record["format_version"], FORMAT_VERSION)
            return record["address_hash"], Version(record["size"], record["validator"])
        except (OSError, ValueError, KeyError, TypeError):
            return "", None

    def _write_record(self, version: Version) -> None:
        record = {"format_version": FORMAT_VERSION, "address_hash": self._link.address_hash}
        write_json(record_of(self._path), record | vars(version))


def record_of(partial: Path) -> Path:
    """Returns the path of the record that says where a partial file's bytes came from."""
    return partial.with_name(f"{partial.name}.json")
