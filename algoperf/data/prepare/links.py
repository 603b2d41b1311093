"""Requests ranges of bytes over HTTP, retries after faults, and tells a file from an error page."""

import contextlib
import hashlib
import http.client
import math
import re
import time
import urllib.error
import urllib.parse
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeVar

import urllib3
from absl import logging

from algoperf.errors import UsageError

T = TypeVar("T")

BLOCK_BYTES = 1 << 20
HEAD_BYTES = 512  # So many bytes from the start of a file tell it from an error page.
TIMEOUT_SEC = 60
MAX_WAIT_SEC = 600  # A longer Retry-After stops the command.

# `status` limits the waits in a row that a server may ask for, and `other` all other retries.
_RETRY = urllib3.Retry(total=None, status=10, other=4, backoff_factor=0.25, backoff_max=2)
# No page has control characters. A zero byte on its own may be half of a wide character.
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x1a]|\x00\x00")
# Only two downloads are text: the tokenizer, and ImageNet's synsets, file names or labels.
_EXPECTED_TEXT = {
    ".json": re.compile(rb'"(added_tokens|truncation|model)"\s*:'),
    ".txt": re.compile(rb"\bn\d{8}\b|val_\d{8}|\A[^A-Za-z]+\Z"),
}


class RequestError(Exception):
    """A request failed. The message says why, and holds no part of the link."""

    def __init__(self, reason: str, status: int | None = None, retry_after: str = "") -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after

    @classmethod
    def of_status(cls, status: int, retry_after: str | None) -> "RequestError":
        phrase = f"{status} {http.client.responses.get(status, '')}".strip()
        return cls(f"the server answers {phrase}", status, retry_after or "")

    @property
    def is_temporary(self) -> bool:
        return self.status is None or self.status >= 500 or self.status in (408, 429)


@dataclass(frozen=True)
class Version:
    """What a server tells of the file that it holds now."""

    size: int | None
    validator: str  # The ETag or else the Last-Modified date, or "" if the server gives neither.


@dataclass(frozen=True)
class Reply:
    """The start of a server's answer, which may be the whole file though a range was asked for."""

    version: Version
    is_range: bool
    start: int  # This is the position in the file at which the body starts.
    head: bytes  # These are the first bytes of the body.
    _response: http.client.HTTPResponse

    @property
    def has_marked_end(self) -> bool:
        """Returns whether the end of the file can be told from a lost connection."""
        return self.version.size is not None or bool(self._response.chunked)

    def read(self, count: int) -> bytes:
        """Returns the first `count` bytes of the body."""
        with _as_request_errors():
            content = self.head[:count] + self._response.read(max(count - len(self.head), 0))
        if len(content) < count:
            raise RequestError("the reply is cut off")
        return content

    def blocks(self) -> Iterator[bytes]:
        """Yields the whole body, as it arrives."""
        yield self.head
        with _as_request_errors():
            yield from iter(lambda: self._response.read1(BLOCK_BYTES), b"")


@dataclass(frozen=True)
class Link:
    """The address of a file. Any part of a personal link may be a secret, except for its host."""

    name: str
    url: str = field(repr=False)
    is_personal: bool = False
    token: str | None = field(default=None, repr=False)

    @property
    def address_hash(self) -> str:
        """Returns a hash of the address without its query, where links are usually signed."""
        return hashlib.sha256(self.url.partition("?")[0].encode(errors="replace")).hexdigest()

    @contextlib.contextmanager
    def open(self, start: int, stop: int | None = None, if_range: str = "") -> Iterator[Reply]:
        """Requests a range of bytes, and refuses a reply that is an error page."""
        with _as_request_errors():
            byte_range = f"bytes={start}-{'' if stop is None else stop - 1}"
            request = urllib.request.Request(self.url, headers={"Range": byte_range})
            if if_range and not if_range.startswith("W/"):  # HTTP allows no weak ETag here.
                request.add_header("If-Range", if_range)
            if self.token:
                request.add_unredirected_header("Authorization", f"Bearer {self.token}")
            response = urllib.request.urlopen(request, timeout=TIMEOUT_SEC)
        with response:
            with _as_request_errors():
                reply = _read_start(response)
            if reply.start not in (0, start):
                raise RequestError("the server sent another range than the one asked for")
            encoding = response.headers.get("Content-Encoding")
            if reply.start == 0 and _is_error_page(self.name, reply.head, encoding):
                raise self.refusal(
                    "the server sends a web page or a message in place of the file, so the link "
                    "may have expired, or may need a login"
                )
            yield reply

    def retrying(self, attempt: Callable[[], T], progress: Callable[[], int] = lambda: 0) -> T:
        """Returns the result of `attempt`, which is repeated after faults that may be temporary.

        The count of retries starts again whenever an attempt has increased `progress`.
        """
        retry = _RETRY
        while True:
            earlier_progress = progress()
            try:
                return attempt()
            except RequestError as error:
                retry = self._wait(_RETRY if progress() > earlier_progress else retry, error)

    def refusal(self, reason: str, advice: str = "") -> UsageError:
        """Returns the error that ends a download."""
        advice = advice or ("Get a new link" if self.is_personal else "Check the address")
        return UsageError(
            f"{self.name} cannot be downloaded from {self._source}: {reason}. {advice}, and run "
            "the command again: it goes on where it stopped."
        )

    @property
    def _source(self) -> str:
        parts = urllib.parse.urlsplit(self.url)
        host = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        return f"your link at {host}" if self.is_personal else host + parts.path

    def _wait(self, retry: urllib3.Retry, error: RequestError) -> urllib3.Retry:
        """Waits until the next attempt is due and returns the retries left, or else refuses."""
        if not error.is_temporary:
            raise self.refusal(str(error)) from None
        try:
            asked_sec = retry.parse_retry_after(error.retry_after)
        except (urllib3.exceptions.InvalidHeader, ValueError):
            asked_sec = 0
        if asked_sec > MAX_WAIT_SEC:
            raise self.refusal(
                f"{error}, and asks for a longer wait than the limit of {MAX_WAIT_SEC} s "
                f"(Retry-After: {error.retry_after:.40})",
                "Wait that long",
            ) from None
        try:
            if asked_sec:
                retry = retry.increment(response=urllib3.HTTPResponse(status=429))
            else:
                retry = retry.increment(error=error)
        except urllib3.exceptions.MaxRetryError:
            raise self.refusal(str(error), "Check the address and the network") from None
        wait_sec = math.ceil(asked_sec) or max(retry.get_backoff_time(), retry.backoff_factor)
        cause = ", as the server asks" if asked_sec else ""
        logging.warning("%s: %s. Waiting %g s to try again%s.", self.name, error, wait_sec, cause)
        time.sleep(wait_sec)
        return retry


@contextlib.contextmanager
def _as_request_errors() -> Iterator[None]:
    """Turns urllib's errors, some of which quote the link, into RequestErrors."""
    try:
        yield
    except urllib.error.HTTPError as error:
        error.close()
        raise RequestError.of_status(error.code, error.headers.get("Retry-After")) from None
    except OSError as error:
        raise RequestError(f"the connection failed ({getattr(error, 'reason', error)})") from None
    except (http.client.InvalidURL, ValueError):
        raise RequestError("it is not a valid address", http.HTTPStatus.BAD_REQUEST) from None
    except http.client.HTTPException:
        raise RequestError("the reply is cut off or malformed") from None


def _read_start(response: http.client.HTTPResponse) -> Reply:
    """Reads a response's headers, and the first bytes of its body."""
    headers, length = response.headers, response.length
    extent = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", headers.get("Content-Range", ""))
    if response.status == http.HTTPStatus.PARTIAL_CONTENT and not extent:
        raise RequestError("the server sent a range, but does not say which")
    start, size = (int(extent[1]), int(extent[2]) if extent[2] else None) if extent else (0, length)
    head = response.read(HEAD_BYTES)
    if len(head) < min(HEAD_BYTES, length or 0):
        raise RequestError("the reply is cut off")
    version = Version(size, headers.get("ETag") or headers.get("Last-Modified") or "")
    return Reply(version, bool(extent), start, head, response)


def _is_error_page(name: str, head: bytes, encoding: str | None) -> bool:
    """Returns whether a body that starts with `head` is text that cannot be the named file.

    The bytes decide, because servers claim any Content-Type for both pages and files.
    """
    if encoding in ("br", "deflate", "zstd"):  # No raw file is stored in these, but a page may be.
        return True
    if encoding == "gzip":  # Some servers compress a page unasked, and some say this of a .gz file.
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES) or head
    expected_text = _EXPECTED_TEXT.get(PurePath(name).suffix)
    is_expected = expected_text and expected_text.search(head.replace(b"\0", b""))
    return not (_BINARY.search(head) or is_expected)
