"""Saves and restores the process-wide settings that a back end changes in its framework."""

import contextlib


def restored(framework: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context at whose end the framework's settings and generators are as before."""
    if framework == "jax":
        from algoperf.backends.global_settings import jax

        return jax.restored()
    from algoperf.backends.global_settings import pytorch

    return pytorch.restored()
