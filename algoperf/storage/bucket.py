"""Sends every request that goes to Google Cloud Storage or S3, for data and experiments alike.

All requests pass through `Bucket._retried`, so they share one deadline and one form of error.
They run as coroutines in fsspec's I/O thread, which lets many of them be under way at once.
"""

import asyncio
import functools
import itertools
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from algoperf.errors import UsageError
from algoperf.storage import client
from algoperf.storage.disk_cache import DiskCache

T = TypeVar("T")

DEFAULT_TIMEOUT_SEC = 20
MAX_OBJECT_BYTES = 4 << 30

_RANGE_BYTES = 8 << 20
_SMALL_READS_AT_ONCE, _RANGES_AT_ONCE = client.CONNECTIONS, 32
_ATTEMPTS = 5


class BucketError(OSError):
    """A request to a bucket failed, and retrying did not help. Commands exit with status 1."""


class ObjectInfo(NamedTuple):
    """What a listing says about one object."""

    size: int
    tag: str  # The generation or ETag, which changes whenever the object does.


class Download:
    """A download in the background, which is cancelled when the last reference to it is dropped.

    The result of `future` is the content, or the path of a copy in the disk cache.
    """

    def __init__(self, future: "Future[bytes | Path]") -> None:
        self.future = future
        weakref.finalize(self, future.cancel)


class Bucket:
    """A connection to the buckets of one service, in which a key has the form `bucket/a/b`.

    Nothing is imported or contacted before the first request. A request that is silent for
    `timeout_sec` is repeated, and one that keeps failing raises `error_type`.
    """

    def __init__(
        self,
        scheme: str,
        timeout_sec: float = DEFAULT_TIMEOUT_SEC,
        cache: DiskCache | None = None,
        error_type: type[BucketError | UsageError] = BucketError,
    ) -> None:
        client.require_scheme(scheme)
        self.scheme = scheme
        self._timeout_sec = timeout_sec
        self._cache = cache
        self._error_type = error_type
        self._small_reads = asyncio.Semaphore(_SMALL_READS_AT_ONCE)
        self._ranges = asyncio.Semaphore(_RANGES_AT_ONCE)
        self._downloads = weakref.WeakValueDictionary[tuple[str, range], Download]()

    def listings(self, keys: Iterable[str]) -> list[dict[str, ObjectInfo | None]]:
        """Lists several folders at once. `BucketPath.listing` describes each result."""
        futures = [self._start(self._list, key) for key in keys]
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def find(self, key: str) -> list[str]:
        """Returns the keys of all the objects in a folder and its subfolders."""
        return self._run("listed", key, lambda: _unless_missing(self._client._find(key))) or []

    def read(self, key: str) -> bytes | None:
        """Returns an object's current content, or None if it is missing. Nothing is cached."""
        return self._run("read", key, lambda: _unless_missing(self._client._cat_file(key)))

    def write(self, key: str, content: bytes) -> None:
        self._run("written", key, lambda: self._client._pipe_file(key, content))

    def remove(self, key: str) -> None:
        """Removes an object, if it exists."""
        self._run("removed", key, lambda: _unless_missing(self._client._rm_file(key)))

    def start_download(self, key: str, info: ObjectInfo, span: range | None = None) -> Download:
        """Starts to download an object that has been listed, or only the bytes in `span`.

        Callers that ask for the same bytes share one download. It is served from the disk cache
        if possible, and a large one is fetched as several ranges in parallel.
        """
        span = range(info.size) if span is None else span
        if (download := self._downloads.get((key, span))) is None:
            download = Download(self._start(self._download, key, info, span))
            self._downloads[key, span] = download
        return download

    @functools.cached_property
    def _client(self) -> Any:
        return client.make_client(self.scheme, self._timeout_sec)

    def _start(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        """Starts a coroutine in fsspec's I/O thread."""
        loop = self._client.loop
        return asyncio.run_coroutine_threadsafe(work(*arguments), loop)

    def _run(self, action: str, key: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Sends one request, with retries, and waits for its result."""
        return self._start(self._retried, action, key, attempt).result()

    async def _list(self, key: str) -> dict[str, ObjectInfo | None]:
        async with self._small_reads:
            entries = await self._retried(
                "listed", key, lambda: _unless_missing(self._client._ls(key, detail=True))
            )
        listing: dict[str, ObjectInfo | None] = {}
        for entry in entries or ():
            name = entry["name"].removeprefix(key).strip("/")
            tag = str(entry.get("generation") or entry.get("ETag") or entry.get("etag") or "")
            if name and entry["type"] == "directory":
                listing[name] = None
            elif entry["type"] != "directory" and not entry["name"].endswith("/"):
                listing.setdefault(name, ObjectInfo(int(entry["size"]), tag))
        return listing

    async def _download(self, key: str, info: ObjectInfo, span: range) -> bytes | Path:
        url = f"{self.scheme}://{key}"
        if info.size > MAX_OBJECT_BYTES:
            raise UsageError(
                f"{url} has {info.size:,} bytes, which is over the limit of 4 GiB for one object. "
                "Copy the data to a local disk, or store it in smaller files."
            )
        cache_key = f"{url}#{info.tag} {span}" if len(span) < info.size else f"{url}#{info.tag}"
        cache = self._cache
        if cache and (copy := await asyncio.to_thread(cache.find, cache_key, len(span))):
            return copy
        if len(span) <= _RANGE_BYTES:
            content = await self._read_range(key, span.start, span.stop, info.size) if span else b""
        else:
            ranges = itertools.pairwise([*span[::_RANGE_BYTES], span.stop])
            reads = (self._read_range(key, start, end, info.size) for start, end in ranges)
            content = await asyncio.to_thread(b"".join, await asyncio.gather(*reads))
        return await asyncio.to_thread(cache.add, cache_key, content) if cache else content

    async def _read_range(self, key: str, start: int, end: int, size: int) -> bytes:
        """Returns the bytes from `start` to `end` of an object that was listed with this size."""
        # The last range asks for one byte too many, which reveals an object that has grown.
        stop = end + 1 if end == size else end

        async def attempt() -> bytes:
            content: bytes = await self._client._cat_file(key, start=start, end=stop)
            if len(content) == size > end - start:  # The server has ignored the range.
                content = content[start:end]
            if len(content) != end - start:
                raise OSError(
                    f"the reply had {len(content)} bytes in place of {end - start}. If the object "
                    "has changed, run `algoperf data verify` to list it again"
                )
            return content

        async with self._small_reads if end - start < _RANGE_BYTES else self._ranges:
            return await self._retried("read", key, attempt)

    async def _retried(self, action: str, key: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeats `attempt` until it succeeds, or raises an error that names the object.

        The clients retry most faults themselves, and this catches the rest. A missing object or
        a refused permission is final. Any other fault gets at least two attempts, and more until
        the deadline.
        """
        deadline = time.monotonic() + 1.5 * self._timeout_sec
        for count in itertools.count(1):
            try:
                return await attempt()
            except Exception as error:  # The clients' errors have no common base class.
                is_final = isinstance(error, FileNotFoundError | PermissionError)
                is_overdue = count > 1 and time.monotonic() > deadline
                if is_final or is_overdue or count == _ATTEMPTS:
                    raise self._error(action, key, error) from None
            await asyncio.sleep(0.1 * 2**count)
        raise AssertionError

    def _error(self, action: str, key: str, cause: Exception) -> Exception:
        reason = f"{type(cause).__name__}: {cause}".rstrip(". ")
        advice = "Check that the bucket exists, and check your credentials and the network."
        if action == "read" and isinstance(cause, FileNotFoundError):
            advice = "If it was removed on purpose, run `algoperf data verify` to renew the index."
        return self._error_type(f"{self.scheme}://{key} cannot be {action}: {reason}. {advice}")


async def _unless_missing(request: Awaitable[T]) -> T | None:
    """Returns the result of a request, or None if its object or folder does not exist."""
    try:
        return await request
    except FileNotFoundError:
        return None
