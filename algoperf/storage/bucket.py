"""Lists and reads objects in Google Cloud Storage or S3, many at a time, through fsspec."""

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

MAX_OBJECT_BYTES = 4 << 30

_RANGE_BYTES = 8 << 20
_SMALL_READS_AT_ONCE, _RANGES_AT_ONCE = client.CONNECTIONS, 32
_ATTEMPTS = 5


class ObjectInfo(NamedTuple):
    size: int
    tag: str  # Changes when the object does.


class Download:
    """Goes on, and keeps its bytes, for as long as someone holds it."""

    def __init__(self, future: "Future[bytes | Path]") -> None:
        self.future = future  # Of the content, or of a file in the disk cache.
        weakref.finalize(self, future.cancel)


class Bucket:
    """Paths are `bucket/key`. Nothing is imported or contacted before the first use."""

    def __init__(self, scheme: str, timeout_sec: float, cache: DiskCache | None) -> None:
        client.require_scheme(scheme)
        self.scheme = scheme
        self._timeout_sec = timeout_sec
        self._cache = cache
        self._small_reads = asyncio.Semaphore(_SMALL_READS_AT_ONCE)
        self._ranges = asyncio.Semaphore(_RANGES_AT_ONCE)
        self._downloads = weakref.WeakValueDictionary[tuple[str, range], Download]()

    def listings(self, paths: Iterable[str]) -> list[dict[str, ObjectInfo | None]]:
        """What is in each folder, with None for a subfolder. An object lists itself as ''."""
        started = [self._start(self._list, path) for path in paths]
        try:
            return [future.result() for future in started]
        finally:
            for future in started:
                future.cancel()

    def download(self, path: str, blob: ObjectInfo, span: range | None = None) -> Download:
        """Of these bytes of the object, or of all."""
        span = range(blob.size) if span is None else span
        if (download := self._downloads.get((path, span))) is None:
            download = Download(self._start(self._fetch, path, blob, span))
            self._downloads[path, span] = download
        return download

    def _start(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        loop = self._client.loop
        return asyncio.run_coroutine_threadsafe(work(*arguments), loop)

    @functools.cached_property
    def _client(self) -> Any:
        return client.client(self.scheme, self._timeout_sec)

    async def _list(self, path: str) -> dict[str, ObjectInfo | None]:
        async def attempt() -> list[dict[str, Any]]:
            try:
                return list(await self._client._ls(path, detail=True))
            except FileNotFoundError:
                return []

        async with self._small_reads:
            entries = await self._retried(attempt, path)
        listing: dict[str, ObjectInfo | None] = {}
        for entry in entries:
            name = entry["name"].removeprefix(path).strip("/")
            tag = str(entry.get("generation") or entry.get("ETag") or entry.get("etag") or "")
            if name and entry["type"] == "directory":
                listing[name] = None
            elif entry["type"] != "directory" and not entry["name"].endswith("/"):
                listing.setdefault(name, ObjectInfo(int(entry["size"]), tag))
        return listing

    async def _fetch(self, path: str, blob: ObjectInfo, span: range) -> bytes | Path:
        key = f"{self.scheme}://{path}#{blob.tag}" + f" {span}" * (len(span) < blob.size)
        if blob.size > MAX_OBJECT_BYTES:
            raise UsageError(f"{self.scheme}://{path} is over the limit of 4 GiB for one object.")
        if self._cache and (kept := self._cache.find(key, len(span))):
            return kept
        if len(span) <= _RANGE_BYTES:
            content = await self._read(path, span.start, span.stop, blob.size) if span else b""
        else:
            ranges = itertools.pairwise([*span[::_RANGE_BYTES], span.stop])
            parts = await asyncio.gather(*(self._read(path, *r, blob.size) for r in ranges))
            content = await asyncio.to_thread(b"".join, parts)
        if self._cache:
            return await asyncio.to_thread(self._cache.keep, key, content) or content
        return content

    async def _read(self, path: str, start: int, end: int, size: int) -> bytes:
        # The last range asks for a byte too many, which shows an object that has grown.
        stop = end + 1 if end == size else end

        async def attempt() -> bytes:
            content: bytes = await self._client._cat_file(path, start=start, end=stop)
            if len(content) == size > end - start:  # The server has ignored the range.
                content = content[start:end]
            if len(content) != end - start:
                raise OSError(
                    f"{len(content)} bytes came in place of {end - start}. If it has changed, "
                    "`algoperf data verify` lists it afresh"
                )
            return content

        async with self._small_reads if end - start < _RANGE_BYTES else self._ranges:
            return await self._retried(attempt, path)

    async def _retried(self, attempt: Callable[[], Awaitable[T]], path: str) -> T:
        """The clients retry most faults themselves. This catches the rest, and names the object."""
        deadline = time.monotonic() + 1.5 * self._timeout_sec
        for count in itertools.count(1):
            try:
                return await attempt()
            except Exception as error:  # The clients have no common base class.
                is_final = isinstance(error, FileNotFoundError | PermissionError)
                if is_final or count == _ATTEMPTS or (count > 1 and time.monotonic() > deadline):
                    reason = f"{type(error).__name__}: {error}".rstrip(". ")
                    fix = "Check the path, your credentials and the network."
                    if isinstance(error, FileNotFoundError):
                        fix = (
                            "If it was removed on purpose, `algoperf data verify` renews the index."
                        )
                    url = f"{self.scheme}://{path}"
                    raise UsageError(f"{url} cannot be read: {reason}. {fix}") from None
            await asyncio.sleep(0.1 * 2**count)
        raise AssertionError
