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
    """Each once, though all the records of a damaged shard give the same one."""
    if isinstance(source, Table):
        yield from source.problems(advance)
        return
    seen = set()
    with contextlib.closing(WorkerPool(workers)) as loaders:

        def problem(load: Load, count: int) -> str | None:
            try:
                load(allocate(source.fields, count), loaders)
            except UsageError as error:
                return str(error)
            return None

        def check(indices: np.ndarray, load: Load) -> list[str | None]:
            if problem(load, len(indices)) is None:
                return [None] * len(indices)
            return [problem(source.plan(one, None), 1) for one in indices[:, None]]

        chunks = np.split(np.arange(len(source)), range(_CHUNK, len(source), _CHUNK))
        started = (loaders.threads.submit(check, c, source.plan(c, None)) for c in chunks)
        count = 4 * max(workers, 1) + min(source.examples_ahead, 2048) // _CHUNK
        for future in read_ahead(started, count):
            results = future.result()
            advance(len(results))
            for text in filter(None, results):
                if text not in seen:
                    seen.add(text)
                    yield text
