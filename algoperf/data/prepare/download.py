"""Downloads files, resuming where an earlier try stopped, and verifies their checksums."""

import contextlib
import hashlib
import http.client
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf.data.prepare.common import Advance, Meter
from algoperf.errors import UsageError

_BLOCK_BYTES = 1 << 20
_TIMEOUT_SEC = 60
_MAX_ATTEMPTS = 5  # A download fails after this many attempts in a row with no progress.
_SURELY_REAL_BYTES = 10**9  # A larger file is taken for the published one, and not for a sample.


@dataclass(frozen=True, kw_only=True)
class File:
    """A raw file that is already on disk, or is to be downloaded."""

    path: Path
    url: str | None  # It is None for a file that the user already has.
    checksum: str  # It is empty if no checksum is known.
    size: int | None  # This is the published size, if it is known.
    must_match: bool  # If false, a file of another size may be the user's own small sample.

    @property
    def partial(self) -> Path:
        """Returns the path that holds the download until it is complete and verified."""
        return self.path.with_name(f"{self.path.name}.part")

    @property
    def source(self) -> str:
        """Returns the URL for messages, without its query, where a personal link has its key."""
        return (self.url or "").partition("?")[0]

    def full_size(self) -> int:
        """Returns the size of the complete file, which the server may be asked for, or else 0."""
        if self.path.exists():
            return self.path.stat().st_size
        with (
            contextlib.suppress(OSError, ValueError, http.client.HTTPException),
            self._request_range("0-0") as reply,
        ):
            return _extent(reply)[1] or self.size or 0
        return self.size or 0

    def bytes_on_disk(self) -> int:
        return sum(path.stat().st_size for path in (self.path, self.partial) if path.exists())

    def get(self, meter: Meter) -> None:
        """Downloads the file unless it is already there, and verifies its checksum."""
        if self.path.exists():
            return self._verify_checksum(self.path, meter)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        advance = meter(f"Downloading {self.path.name}", self.full_size() or None, "bytes")
        advance(self.bytes_on_disk())
        self._download(advance)
        try:
            self._verify_checksum(self.partial, meter)
        except UsageError:
            self.partial.unlink()  # Otherwise every later try would resume from the bad bytes.
            raise
        self.partial.replace(self.path)
        return None

    def _download(self, advance: Advance) -> None:
        """Downloads the rest of the file, and retries after errors that may be temporary."""
        failures, most_bytes = 0, self.bytes_on_disk()
        while True:
            try:
                return self._resume(advance)
            except (OSError, http.client.HTTPException) as error:
                failures = 1 if self.bytes_on_disk() > most_bytes else failures + 1
                most_bytes = max(most_bytes, self.bytes_on_disk())
                code = error.code if isinstance(error, urllib.error.HTTPError) else 500
                is_permanent = code < 500 and code not in (408, 429)
                if failures == _MAX_ATTEMPTS or is_permanent:
                    raise UsageError(
                        f"{self.source} cannot be downloaded: {error}. Check the link, and run the "
                        "command again: it goes on where it stopped."
                    ) from None
                time.sleep(0.1 * 2**failures)

    def _resume(self, advance: Advance) -> None:
        """Makes one request for the missing bytes, and appends them to the partial file."""
        bytes_saved = self.bytes_on_disk()
        # One byte is asked for again, since a range that starts at the very end is an error.
        with (
            self._request_range(f"{max(bytes_saved - 1, 0)}-") as reply,
            self.partial.open("ab") as file,
        ):
            start, total = _extent(reply)
            if start > bytes_saved:
                raise OSError("the server sent another range than the one asked for")
            file.truncate(start)
            advance(start - bytes_saved)
            while block := reply.read1(_BLOCK_BYTES):
                file.write(block)
                advance(len(block))
        if total is not None and self.bytes_on_disk() != total:
            raise OSError(f"it ended at {self.bytes_on_disk():,} of {total:,} bytes")

    def _request_range(self, byte_range: str) -> http.client.HTTPResponse:
        request = urllib.request.Request(self.url or "", headers={"Range": f"bytes={byte_range}"})
        return urllib.request.urlopen(request, timeout=_TIMEOUT_SEC)

    def _verify_checksum(self, path: Path, meter: Meter) -> None:
        """Refuses a file with a wrong checksum, or only warns if it may be a user's sample."""
        if not self.checksum:
            return
        size = path.stat().st_size
        digest = hashlib.new("md5" if len(self.checksum) == 32 else "sha256", usedforsecurity=False)
        advance = meter(f"Checking {self.path.name}", size, "bytes")
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
                advance(len(block))
        if digest.hexdigest() == self.checksum:
            return
        if self.must_match or size == self.size or size > _SURELY_REAL_BYTES:
            raise UsageError(
                f"{self.path} has the checksum {digest.hexdigest()}, not {self.checksum}. "
                + ("Delete it, and run" if path == self.path else "Run")
                + " the command again. If it is meant to differ, give its own in --checksums."
            )
        logging.warning("%s is not the published file, so its checksum is unknown.", self.path)


def _extent(reply: http.client.HTTPResponse) -> tuple[int, int | None]:
    """Returns where a reply's body starts in the file, and the file's size if it is known.

    A server may ignore the requested range, and send the file from its start.
    """
    if match := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.headers.get("Content-Range", "")):
        return int(match[1]), int(match[2])
    length = reply.headers.get("Content-Length", "")
    return 0, int(length) if length.isdecimal() else None


def is_link(text: str) -> bool:
    """Returns whether the text is an HTTP or HTTPS address, as opposed to a path."""
    return urllib.parse.urlsplit(text).scheme in ("http", "https")
