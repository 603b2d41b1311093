"""Gets the raw files of a data set, by downloading those that are missing, and verifies them."""

import functools
import hashlib
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from absl import logging

from algoperf.data.prepare.common import Meter, take_lock
from algoperf.data.prepare.links import BLOCK_BYTES, HEAD_BYTES, Link
from algoperf.data.prepare.partial_file import PartialFile, record_of
from algoperf.errors import UsageError

_SURELY_REAL_BYTES = 10**9  # A larger file is taken for the published one, and not for a sample.


@dataclass(frozen=True, kw_only=True)
class File:
    """A raw file that is already on disk, or is to be downloaded."""

    path: Path
    url: str | None = field(repr=False)  # It is None for a file that the user already has.
    checksum: str  # It is empty if no checksum is known.
    size: int | None  # This is the published size, if it is known.
    must_match: bool  # If false, a file of another size may be the user's own small sample.
    is_personal: bool = False  # If true, the URL is the user's own link, which may hold a secret.

    @property
    def partial(self) -> Path:
        """Returns the path that holds the download until it is complete and verified."""
        return self.path.with_name(f"{self.path.name}.part")

    @property
    def link(self) -> Link:
        return Link(self.path.name, self.url or "", self.is_personal)

    def full_size(self) -> int:
        """Returns the size of the complete file, or 0 if it is unknown.

        The server is asked for the size of a missing file, so this refuses a link that is dead.
        """
        if self.path.exists():
            return self.path.stat().st_size
        return self._size_on_server or self.size or 0

    def bytes_on_disk(self) -> int:
        return sum(path.stat().st_size for path in (self.path, self.partial) if path.exists())

    def get(self, meter: Meter) -> None:
        """Downloads the file unless it is already there, and verifies its checksum."""
        if self.path.exists():
            self._verify_checksum(self.path, meter)
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.partial.open("a+b") as file:
            take_lock(file, self.partial, self.path)
            try:
                self._download(file, meter)
                self.partial.replace(self.path)
            except OSError as error:
                reason = f"{self.partial} cannot be written ({error.strerror})"
                raise self.link.refusal(reason, "Mend that") from None
            finally:
                if self.path.exists() or not self.bytes_on_disk():
                    self.partial.unlink(missing_ok=True)
                    record_of(self.partial).unlink(missing_ok=True)

    def _download(self, file: BinaryIO, meter: Meter, is_first_try: bool = True) -> None:
        """Completes the partial file and verifies it. A wrong checksum leaves it empty."""
        size = self.full_size()
        advance = meter(f"Downloading {self.path.name}", size or None, "bytes")
        partial = PartialFile(file, self.link, advance, self._is_checksum_binding(size))
        partial.complete()
        try:
            self._verify_checksum(self.partial, meter)
        except UsageError:
            file.truncate(0)  # Otherwise every later try would continue the bad bytes.
            if not (is_first_try and partial.rests_on_samples):
                raise
            logging.warning("%s has the wrong checksum, so it starts again.", self.partial)
            self._download(file, meter, is_first_try=False)

    @functools.cached_property
    def _size_on_server(self) -> int | None:
        def attempt() -> int | None:
            with self.link.open(0, HEAD_BYTES) as reply:
                return reply.version.size

        return self.link.retrying(attempt)

    def _is_checksum_binding(self, size: int) -> bool:
        """Returns whether a file of this size is refused if it has another checksum."""
        is_real = self.must_match or size == self.size or size > _SURELY_REAL_BYTES
        return bool(self.checksum) and is_real

    def _verify_checksum(self, path: Path, meter: Meter) -> None:
        """Refuses a file with a wrong checksum, or only warns if it may be a user's sample."""
        if not self.checksum:
            return
        size = path.stat().st_size
        digest = hashlib.new("md5" if len(self.checksum) == 32 else "sha256", usedforsecurity=False)
        advance = meter(f"Checking {self.path.name}", size, "bytes")
        with path.open("rb") as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
                advance(len(block))
        if digest.hexdigest() == self.checksum:
            return
        if self._is_checksum_binding(size):
            raise UsageError(
                f"{self.path} has the checksum {digest.hexdigest()}, not {self.checksum}. "
                + ("Delete it, and run" if path == self.path else "Run")
                + " the command again. If it is meant to differ, give its own in --checksums."
            )
        logging.warning("%s is not the published file, so its checksum is unknown.", self.path)


def is_link(text: str) -> bool:
    """Returns whether the text is an HTTP or HTTPS address, as opposed to a path."""
    return urllib.parse.urlsplit(text).scheme in ("http", "https")
