"""Sends every request that goes to Google Cloud Storage or S3, for data and experiments alike.

All requests pass through one `Retrier`, so they share one deadline and one form of error.
They run as coroutines in fsspec's I/O thread, which lets many of them be under way at once.
"""

import asyncio
import contextlib
import functools
import os
import re
import threading
import time
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
    Sequence,
)
from concurrent.futures import Future
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from absl import logging

from algoperf.errors import OutageError, UsageError
from algoperf.storage import client, retries, spill
from algoperf.storage.disk_cache import DiskCache
from algoperf.storage.download import Content, Download, wait_for
from algoperf.storage.files import draft_of, drafted
from algoperf.storage.spill import SpillFile

T = TypeVar("T")

DEFAULT_TIMEOUT_SEC = 20
MAX_OBJECT_BYTES = 4 << 30

_RANGE_BYTES = 8 << 20
_SMALL_READS_AT_ONCE, _RANGES_AT_ONCE = 96, 32
_READS_OF_A_DAMAGED_REPLY = 3
_ONE_REQUEST_BYTES = 50 << 20  # A larger file is uploaded in parts, which are read one by one.


class BucketError(OSError):
    """A bucket has refused a request, so retrying will not help. Commands exit with status 1."""


class ObjectInfo(NamedTuple):
    """What a listing says about one object."""

    size: int
    tag: str  # The generation or ETag, which changes whenever the object does.


class Bucket:
    """A connection to the buckets of one service, in which a key has the form `bucket/a/b`.

    Nothing is imported or contacted before the first request. A refusal raises `error_type`, and an
    outage `OutageError`. A large download goes to the first of `spill_folders` that has room.
    """

    def __init__(
        self,
        scheme: str,
        timeout_sec: float = DEFAULT_TIMEOUT_SEC,
        cache: DiskCache | None = None,
        error_type: type[BucketError | UsageError] = BucketError,
        spill_folders: Sequence[Path] = (),
    ) -> None:
        client.require_scheme(scheme)
        self.scheme = scheme
        self.retrier = retries.Retrier(timeout_sec, functools.partial(client.is_transient, scheme))
        self._cache = cache
        self._error_type = error_type
        self._spill_folders = spill_folders
        self._used_folders: set[Path] = set()
        self._small_reads = asyncio.Semaphore(_SMALL_READS_AT_ONCE)
        self._ranges = asyncio.Semaphore(_RANGES_AT_ONCE)
        self._downloads = weakref.WeakValueDictionary[tuple[str, range], Download]()

    def listings(self, keys: Iterable[str]) -> list[dict[str, ObjectInfo | None]]:
        """Lists several folders at once. `BucketPath.listing` describes each result."""
        return self._start(_all_of, map(self._list, keys)).result()

    def find(self, key: str) -> list[str]:
        """Returns the keys of all the objects in a folder and its subfolders."""
        return self._run("listed", key, lambda: _unless_missing(self._client._find(key))) or []

    def read(self, key: str) -> bytes | None:
        """Returns an object's current content, or None if it is missing. Nothing is cached."""
        return self._run("read", key, lambda: _unless_missing(self._get(key)))

    def write(self, key: str, content: bytes) -> None:
        self._run("written", key, lambda: self._client._pipe_file(key, content))

    def upload(self, key: str, file: BinaryIO) -> None:
        """Writes all of an open file to an object, without holding a large one in memory."""
        if (size := os.fstat(file.fileno()).st_size) < _ONE_REQUEST_BYTES:
            self.write(key, os.pread(file.fileno(), size, 0))
        else:
            path = f"/dev/fd/{file.fileno()}"  # The file may have lost its name by now.
            self._run("written", key, lambda: self._client._put_file(path, key, max_concurrency=4))

    def remove(self, key: str) -> None:
        """Removes an object, if it exists."""
        self._run("removed", key, lambda: _unless_missing(self._client._rm_file(key)))

    def copy_to_disk(self, paths: Mapping[str, Path]) -> None:
        """Copies small objects to the path that each one's key has, skipping any that are gone."""

        async def copy(key: str, path: Path) -> None:
            async with self._operation("read", key), self._small_reads:
                content = await _unless_missing(self._get(key))
            if content is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                draft_of(path).write_bytes(content)
                draft_of(path).replace(path)

        self._start(_all_of, map(copy, paths, paths.values())).result()

    def fetch(self, key: str, info: ObjectInfo, path: Path) -> None:
        """Copies a listed object of any size to a file, as several ranges in parallel."""
        with drafted(path) as file:
            lock = threading.Lock()

            def write_at(offset: int, content: bytes) -> None:
                with lock:
                    file.seek(offset)
                    file.write(content)

            future = self._start(self._read_ranges, key, info, range(info.size), write_at)
            try:
                wait_for(future, self._url(key))
            finally:
                future.cancel()

    def start_download(self, key: str, info: ObjectInfo, span: range | None = None) -> Download:
        """Starts to download an object that has been listed, or only the bytes in `span`.

        Callers that ask for the same bytes share one download. It is served from the disk cache
        if possible, and a large one is fetched as several ranges in parallel.
        """
        span = range(info.size) if span is None else span
        if (download := self._downloads.get((key, span))) is None:
            download = Download(self._url(key), self._start(self._download, key, info, span))
            self._downloads[key, span] = download
        return download

    @functools.cached_property
    def _client(self) -> Any:
        return client.make_client(self.scheme, self.retrier)

    def _url(self, key: str) -> str:
        return f"{self.scheme}://{key}"

    def _start(self, work: Callable[..., Coroutine[Any, Any, T]], *arguments: Any) -> Future[T]:
        """Starts a coroutine in fsspec's I/O thread."""
        loop = self._client.loop
        return asyncio.run_coroutine_threadsafe(work(*arguments), loop)

    def _run(self, action: str, key: str, work: Callable[[], Awaitable[T]]) -> T:
        """Carries out one operation, and waits for its result."""

        async def operate() -> T:
            async with self._operation(action, key):
                return await work()

        return self._start(operate).result()

    @contextlib.asynccontextmanager
    async def _operation(self, action: str, key: str, began: float = 0) -> AsyncIterator[None]:
        """Surrounds calls of the client, and names the object in any error of theirs."""
        operation = retries.Operation(self._url(key), action, began or time.monotonic())
        retries.current_operation.set(operation)
        try:
            yield
        except OutageError:
            raise
        except Exception as error:  # The clients' errors have no common base class.
            problem = f"{self._url(key)} cannot be {action}: {retries.describe(error)}."
            raise self._error_type(f"{problem} {_advice(action, error)}") from None

    async def _get(self, key: str, **limits: int) -> bytes:
        """Reads with one request. s3fs receives the body later, so the attempt must cover that."""
        read = functools.partial(self._client._cat_file, key, **limits)
        return await self.retrier.send(read)

    async def _list(self, key: str) -> dict[str, ObjectInfo | None]:
        async with self._operation("listed", key), self._small_reads:
            entries = await _unless_missing(self._client._ls(key, detail=True))
        listing: dict[str, ObjectInfo | None] = {}
        for entry in entries or ():
            name = entry["name"].removeprefix(key).strip("/")
            tag = str(entry.get("generation") or entry.get("ETag") or entry.get("etag") or "")
            if name and entry["type"] == "directory":
                listing[name] = None
            elif entry["type"] != "directory" and not entry["name"].endswith("/"):
                listing.setdefault(name, ObjectInfo(int(entry["size"]), tag))
        return listing

    async def _download(self, key: str, info: ObjectInfo, span: range) -> Content:
        url = self._url(key)
        if info.size > MAX_OBJECT_BYTES:
            raise UsageError(
                f"{url} has {info.size:,} bytes, which is over the limit of 4 GiB for one object. "
                "Copy the data to a local disk, or store it in smaller files."
            )
        cache_key = f"{url}#{info.tag} {span}" if len(span) < info.size else f"{url}#{info.tag}"
        cache = self._cache
        if cache and (copy := await asyncio.to_thread(cache.find, cache_key, len(span))):
            return copy
        content: bytes | SpillFile = b""
        if len(span) > _RANGE_BYTES:
            content = await self._download_large(key, info, span)
        elif span:
            async with self._operation("read", key), self._small_reads:
                content = await self._read(key, info, span)
        if cache:
            blocks = [content] if isinstance(content, bytes) else content.blocks()
            return await asyncio.to_thread(cache.add, cache_key, blocks, len(span)) or content
        return content

    async def _download_large(self, key: str, info: ObjectInfo, span: range) -> bytes | SpillFile:
        """Downloads into a temporary file, or into memory if no folder can take one."""
        problems = []
        for folder in self._spill_folders:
            try:
                file = await asyncio.to_thread(SpillFile, folder, len(span))
                if folder not in self._used_folders:
                    self._used_folders.add(folder)
                    spill.warn_if_in_memory(folder)
                await self._read_ranges(key, info, span, file.write_at)
                return file
            except BucketError:
                raise
            except OSError as error:
                problems.append(f"{folder} ({error})")
        if problems:
            message = (
                "Files that are read ahead from the bucket cannot go in %s. They are held in "
                "memory, which takes up to 20 GB for ImageNet. Give a --cache_dir that has room."
            )
            logging.log_first_n(logging.WARNING, message, 1, " or ".join(problems))
        pieces: dict[int, bytes] = {}
        await self._read_ranges(key, info, span, lambda at, piece: pieces.update({at: piece}))
        return await asyncio.to_thread(lambda: b"".join(pieces.pop(at) for at in sorted(pieces)))

    async def _read_ranges(
        self, key: str, info: ObjectInfo, span: range, write_at: Callable[[int, bytes], None]
    ) -> None:
        """Reads a span as ranges in parallel, and hands each to `write_at` in another thread."""
        began = time.monotonic()

        async def copy(offset: int) -> None:
            # A range keeps its place until it is written, so a slow disk cannot fill the memory.
            async with self._ranges:
                async with self._operation("read", key, began):
                    content = await self._read(key, info, span[offset : offset + _RANGE_BYTES])
                await asyncio.to_thread(write_at, offset, content)

        await _all_of(map(copy, range(0, len(span), _RANGE_BYTES)))

    async def _read(self, key: str, info: ObjectInfo, span: range) -> bytes:
        """Returns these bytes of an object, and checks that it has its listed size."""
        # The last range asks for one byte too many, which reveals an object that has grown.
        end = span.stop + 1 if span.stop == info.size else span.stop
        for reads_left in reversed(range(_READS_OF_A_DAMAGED_REPLY)):
            try:
                content = await self._get(key, start=span.start, end=end)
            except Exception as error:
                if reads_left and client.is_wrong_checksum(error):
                    continue
                raise
            if len(content) == info.size > len(span):  # The server has ignored the range.
                return content[span.start : span.stop]
            if len(content) == len(span):
                return content
        raise OSError(
            f"the reply had {len(content)} bytes in place of {len(span)}. If the object has "
            "changed, run `algoperf data verify` to list it again"
        )


def _advice(action: str, error: Exception) -> str:
    """Returns what to do about a request that the bucket has refused."""
    if action == "read" and isinstance(error, FileNotFoundError):
        return "If it was removed on purpose, run `algoperf data verify` to renew the index."
    # S3 answers an unpaid request as it does any other that is forbidden.
    if isinstance(error, PermissionError) or re.search("(?i)forbidden|requester pays", str(error)):
        return "Check your credentials. If the bucket is requester-pays, see docs/input.md."
    return "Check that the bucket exists, and check your credentials."


async def _all_of(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs coroutines side by side, and returns their results. The first error ends them all."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def _unless_missing(request: Awaitable[T]) -> T | None:
    """Returns the result of a request, or None if its object or folder does not exist."""
    try:
        return await request
    except FileNotFoundError:
        return None
