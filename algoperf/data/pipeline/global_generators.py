"""Seeds and restores the global random generators that a user's code may draw from.

They are Python's, NumPy's, and PyTorch's for the CPU if something has imported PyTorch.
"""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

COUNT = 3


def seed(seeds: Sequence[int]) -> None:
    """Seeds each generator with its own one of `COUNT` seeds.

    With one seed for all, NumPy and PyTorch would draw the same bits.
    """
    random.seed(seeds[0])
    np.random.seed(seeds[1] % 2**32)  # noqa: NPY002
    if generator := _torch_generator():
        generator.manual_seed(seeds[2])


@contextlib.contextmanager
def untouched() -> Iterator[None]:
    """Puts the generators back afterwards, even if an error is raised."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    generator = _torch_generator()
    torch_state = generator and generator.get_state()
    try:
        yield
    finally:  # When a signal ends an eval, the checkpoint that follows saves these generators.
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        if generator:
            generator.set_state(torch_state)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)
