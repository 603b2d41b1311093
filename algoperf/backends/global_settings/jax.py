"""Saves and restores JAX's configuration."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Puts back each value of `jax.config` that was changed within the block."""
    settings = dict(jax.config.values)
    try:
        yield
    finally:
        for name, value in jax.config.values.items():
            if settings.get(name, value) != value:
                jax.config.update(name, settings[name])
