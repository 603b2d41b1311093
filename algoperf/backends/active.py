"""Remembers the back end of the run that this process is carrying out.

Submissions call helpers such as `pytorch_setup()` with no arguments, so it cannot be passed in.
"""

from algoperf.backends.base import Backend

_backend: Backend | None = None


def get_backend() -> Backend | None:
    """Returns the run's back end, or None outside a run."""
    return _backend


def set_backend(backend: Backend | None) -> None:
    """Makes this the back end that workloads and the submissions' helpers use."""
    global _backend
    _backend = backend
