"""Makes a trial's random keys, and looks after the global generators that submissions use too."""

import random
from collections.abc import Sequence

import numpy as np

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.data.pipeline import rng

_STEPS_PER_BLOCK = 32


def seed_global_generators(seed: int) -> None:
    """Seeds Python's and NumPy's global generators."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


class TrialKeys:
    """Makes the random keys of a trial, each as a function of the seed, a purpose and the step.

    No key depends on which others were made before it, so a resumed trial gets the same keys.
    """

    def __init__(self, seed: int, backend: Backend) -> None:
        self._seed = seed
        self._backend = backend
        self._block_number = -1
        self._block: Sequence[spec.RandomState] = ()

    def for_purpose(self, purpose: str, step: int = 0) -> spec.RandomState:
        """Returns the key for one purpose, such as "model" or "eval", at a step."""
        return self._make(purpose, step, 1)[0]

    def for_step(self, step: int) -> Sequence[spec.RandomState]:
        """Returns a step's two keys, for `data_selection` and for `update_params`.

        Making keys takes submission time, so those of many steps are made at once.
        """
        number, offset = divmod(step, _STEPS_PER_BLOCK)
        if number != self._block_number:
            count = 2 * _STEPS_PER_BLOCK
            self._block_number, self._block = number, self._make("step", number * count, count)
        return self._block[2 * offset : 2 * offset + 2]

    def _make(self, purpose: str, first: int, count: int) -> Sequence[spec.RandomState]:
        values = rng.hashes(rng.derive_seed(self._seed, purpose), np.arange(count) + first)
        return self._backend.keys(values.astype("<u8").view("<u4").reshape(count, 2))
