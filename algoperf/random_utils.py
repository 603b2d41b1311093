"""Makes random keys for either framework: JAX's in a JAX run, and NumPy int32 pairs otherwise.

>>> key = PRNGKey(0)
>>> split(key, 3).shape
(3, 2)
>>> list(fold_in(key, 1)) == list(fold_in(key, 2))
False
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.backends import active

__all__ = ["PRNGKey", "fold_in", "split"]

_MODULUS = 2**31 - 1


def PRNGKey(seed: int) -> spec.RandomState:  # noqa: N802
    """Returns the random key for a seed.

    Args:
        seed: Any integer.
    """
    return jax.PRNGKey(seed) if (jax := _jax_random(seed)) else split(seed)[0]


def split(seed: spec.RandomState, num: int = 2) -> spec.RandomState:
    """Returns independent new keys, as the rows of an array.

    Args:
        seed: The key to derive them from.
        num: The number of new keys.
    """
    if jax := _jax_random(seed):
        return jax.split(seed, num)
    return _generator(seed).randint(0, _MODULUS, [num, 2], np.int32)


def fold_in(seed: spec.RandomState, data: int) -> spec.RandomState:
    """Returns a new key that depends on a key and a number.

    Args:
        seed: The key to derive it from.
        data: An integer, such as a step or a rank.
    """
    if jax := _jax_random(seed):
        return jax.fold_in(seed, data)
    return [_generator(seed).randint(0, _MODULUS, dtype=np.int32), data]


def _generator(seed: Any) -> np.random.RandomState:
    words = seed if isinstance(seed, int) else np.asarray(seed, np.int64)
    return np.random.RandomState(words % _MODULUS)


def _jax_random(key: Any) -> ModuleType | None:
    """Returns the module `jax.random` if keys should be JAX's, and None otherwise."""
    if backend := active.get_backend():
        use_jax = backend.framework == "jax"
    # Outside a run, the key's type and the loaded frameworks decide.
    elif (jax := sys.modules.get("jax")) is not None:
        use_jax = isinstance(key, jax.Array) or "torch" not in sys.modules
    else:
        use_jax = False
    return importlib.import_module("jax.random") if use_jax else None
