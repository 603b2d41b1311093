"""Reads every example of a source, and names each one that cannot be read."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from algoperf.data.formats.tables import Table
from algoperf.data.pipeline.stream import read_ahead
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Load, Source, allocate
from algoperf.errors import UsageError

_CHUNK = 16


def problems(source: Source, workers: int, advance: Callable[[int], None]) -> Iterator[str]:
    """Yields a message for each problem in a source, and reports progress to `advance`.

    A message is yielded only once, although every record of a damaged shard gives the same one.
    """
    if isinstance(source, Table):
        yield from source.problems(advance)
        return
    seen = set()
    with contextlib.closing(WorkerPool(workers)) as pool:
        chunks = np.split(np.arange(len(source)), range(_CHUNK, len(source), _CHUNK))
        checks = (
            pool.threads.submit(_check_chunk, source, indices, source.plan(indices, None), pool)
            for indices in chunks
        )
        chunks_ahead = 4 * max(workers, 1) + min(source.examples_ahead, 2048) // _CHUNK
        for check in read_ahead(checks, chunks_ahead):
            messages = check.result()
            advance(len(messages))
            for message in filter(None, messages):
                if message not in seen:
                    seen.add(message)
                    yield message


def _check_chunk(
    source: Source, indices: np.ndarray, load: Load, pool: WorkerPool
) -> list[str | None]:
    """Returns each example's problem, or None. A chunk that fails is reloaded one at a time."""
    if _try_load(source, load, len(indices), pool) is None:
        return [None] * len(indices)
    return [_try_load(source, source.plan(index, None), 1, pool) for index in indices[:, None]]


def _try_load(source: Source, load: Load, count: int, pool: WorkerPool) -> str | None:
    """Runs a load of `count` examples, and returns its error message if it fails."""
    try:
        load(allocate(source.fields, count), pool)
    except UsageError as error:
        return str(error)
    return None
