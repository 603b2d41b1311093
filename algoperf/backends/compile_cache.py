"""Detects a warm compile cache, which would save a trial time that the rules charge to it."""

import os

from algoperf.backends.base import Backend


def users_cache_folder(variable: str) -> str | None:
    """Returns the folder in this environment variable, if it was the user who put it there."""
    folder = os.environ.get(variable)
    if not folder:
        return None
    # Inductor puts its own default in its variable, when it is first used.
    is_inductors = variable.startswith("TORCHINDUCTOR_")
    return (
        None if is_inductors and os.path.basename(folder).startswith("torchinductor_") else folder
    )


def warm_cache_reason(backend: Backend) -> str | None:
    """Returns why a trial that starts now would not pay for its compilation in full, or None."""
    folder, variable = backend.monitor.compile_cache_folder(), backend.compile_cache_variable
    if folder and os.path.isdir(folder) and os.listdir(folder):
        name = variable if folder == users_cache_folder(variable) else folder
        return f"{name} is a warm compile cache"
    if backend.has_begun_a_trial and backend.warm_cache_description:
        return f"{backend.warm_cache_description} for an earlier trial of the launch"
    return None
