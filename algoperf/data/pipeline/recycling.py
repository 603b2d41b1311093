"""Reuses the memory of batches that nothing refers to any more.

The operating system zeroes every page of a new batch, which for ImageNet is a tenth of the time
that it takes to load one.
"""

import collections
import math
import weakref

import numpy as np

from algoperf.data.source import Arrays, Fields

_MAX_SPARES = 2


class Recycler:
    """Allocates the blocks of one stream, all of which have the same size.

    Memory is reused only once the last view of it is gone. A framework that shares an array's
    memory, as `torch.from_numpy` does, keeps the array alive, so no batch changes while in use.
    """

    def __init__(self) -> None:
        self._spares = collections.defaultdict[str, collections.deque[np.ndarray]](
            lambda: collections.deque(maxlen=_MAX_SPARES)
        )

    def allocate(self, fields: Fields, rows: int, rows_to_fill: int) -> Arrays:
        """Returns an array for each field. Only the rows after `rows_to_fill` are set to zero."""
        arrays = {}
        for name, (shape, dtype) in fields.items():
            spares = self._spares[name]
            memory = spares.pop() if spares else np.empty(rows * math.prod(shape), dtype)
            # Every later view refers to this one, because it borrows through a buffer.
            borrowed = np.frombuffer(memory.data, dtype)
            weakref.finalize(borrowed, spares.append, memory)
            arrays[name] = borrowed.reshape(rows, *shape)
            arrays[name][rows_to_fill:] = 0
        return arrays
