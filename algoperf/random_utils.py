"""Random keys for either framework: JAX's own in a JAX run, and NumPy int32 pairs otherwise."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.backends import active

_MODULUS = 2**31 - 1


def PRNGKey(seed: int) -> spec.RandomState:  # noqa: N802
    return jax.PRNGKey(seed) if (jax := _jax_random(seed)) else split(seed)[0]


def split(seed: spec.RandomState, num: int = 2) -> spec.RandomState:
    if jax := _jax_random(seed):
        return jax.split(seed, num)
    return _generator(seed).randint(0, _MODULUS, [num, 2], np.int32)


def fold_in(seed: spec.RandomState, data: int) -> spec.RandomState:
    if jax := _jax_random(seed):
        return jax.fold_in(seed, data)
    return [_generator(seed).randint(0, _MODULUS, dtype=np.int32), data]


def _generator(seed: Any) -> np.random.RandomState:
    words = seed if isinstance(seed, int) else np.asarray(seed, np.int64)
    return np.random.RandomState(words % _MODULUS)


def _jax_random(key: Any) -> ModuleType | None:
    if backend := active.get_backend():
        use_jax = backend.framework == "jax"
    elif (jax := sys.modules.get("jax")) is not None:  # Outside a run, go by what is in use.
        use_jax = isinstance(key, jax.Array) or "torch" not in sys.modules
    else:
        use_jax = False
    return importlib.import_module("jax.random") if use_jax else None
