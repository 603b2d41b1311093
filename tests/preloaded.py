"""Imports the libraries that the fork server loads once, so that no fork has to."""

import gc
import os
import types
from pathlib import Path

import flax.linen  # noqa: F401
import jax
import optax  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo  # noqa: F401
from jax._src import compilation_cache, compiler


def _ignore(*_, **__):
    """Stands in for the functions that report the use of the cache."""


# The tests share a compile cache, which JAX's settings and events do not show, because a trial that
# finds one is unofficial. Each pytest worker has its own, since JAX does not write atomically.
_CACHE = Path(__file__).parents[1] / ".jax_cache" / os.environ.get("PYTEST_XDIST_WORKER", "gw0")
compilation_cache._cache, _ = compilation_cache.get_file_cache(str(_CACHE))
compilation_cache._cache_initialized = True
compiler.monitoring = types.SimpleNamespace(
    record_event=_ignore, record_event_duration_secs=_ignore
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

gc.freeze()  # Otherwise each full collection would walk all of that, and a fork would copy it.
