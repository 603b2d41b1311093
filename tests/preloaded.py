"""Imports the libraries that the fork server loads once, so that no fork has to."""

import gc
import os
from pathlib import Path

import flax.linen  # noqa: F401
import jax
import optax  # noqa: F401
import sklearn.datasets  # noqa: F401
import torch._dynamo  # noqa: F401

# Each pytest worker has a compile cache of its own, because JAX does not write an entry atomically.
_CACHE = Path(__file__).parents[1] / ".jax_cache" / os.environ.get("PYTEST_XDIST_WORKER", "gw0")
jax.config.update("jax_compilation_cache_dir", str(_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

gc.freeze()  # Otherwise each full collection would walk all of that, and a fork would copy it.
