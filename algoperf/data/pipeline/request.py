"""Separates asking for stored data from waiting for it, so that downloads can start early."""

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

from algoperf.data.pipeline.worker_pool import WorkerPool

T = TypeVar("T")


class Request(abc.ABC, Generic[T]):
    """Data that has been asked for, from a disk or a bucket.

    Making a request starts any download that it needs, and dropping the request cancels it.
    """

    @abc.abstractmethod
    def wait(self, pool: WorkerPool) -> T:
        """Returns the data once it has arrived. Closing `pool` ends the wait."""

    def result(self) -> T:
        """Waits for the data, for a caller that has no pool."""
        return self.wait(WorkerPool(0))


@dataclass
class Ready(Request[T]):
    """A request whose data is already at hand."""

    value: T

    def wait(self, pool: WorkerPool) -> T:
        return self.value
