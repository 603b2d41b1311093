"""Gives the train step all that it takes from algoperf and that MLCommons' harness lacks.

No other module of this package imports any of it, so replacing this one makes the package portable.
`holds_graphs` and `micro_batches` are called only under --micro_batches, and `flush` only on XLA.
"""

from algoperf.backends import active
from algoperf.backends.base import BackendOptions
from algoperf.data.pipeline.batches import holds_graphs, micro_batches
from algoperf.errors import UsageError
from algoperf.hyperparameters import make_hyperparameters

__all__ = [
    "UsageError",
    "flush",
    "holds_graphs",
    "make_hyperparameters",
    "micro_batches",
    "options",
]


def options() -> BackendOptions:
    """Returns the run's options. The step reads `micro_batches`, `log_norms` and `device`."""
    return backend.options if (backend := active.get_backend()) else BackendOptions()


def flush() -> None:
    """Starts the operations that torch_xla has only recorded so far."""
    if backend := active.get_backend():
        backend.flush()
