"""Defines how a back end brings a block, which is a stack of batches, to its devices."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

from algoperf import spec
from algoperf.data.source import Arrays


class DeviceTransfer(abc.ABC):
    """Turns blocks on the host into batches on the devices, in two stages.

    A prefetching thread calls `send` ahead of time. The thread that trains calls `finish`.
    """

    # Whether `finish` only records operations, which join the program of the step that draws the
    # batch. No batch may then be finished in advance: that step would compile to a different
    # program, which might round differently.
    is_lazy: ClassVar[bool] = False

    @abc.abstractmethod
    def send(self, block: Arrays) -> Any:
        """Starts to copy a block to the devices, unprocessed. Any thread may call it."""

    @abc.abstractmethod
    def finish(self, sent: Any) -> Sequence[spec.Batch]:
        """Preprocesses the result of `send` on the devices, and returns its batches."""


def cut_into_batches(block: spec.Batch) -> list[spec.Batch]:
    """Splits each array of a block along its first axis, which has one entry for each batch."""
    return [dict(zip(block, row, strict=True)) for row in zip(*block.values(), strict=True)]
