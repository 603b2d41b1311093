"""Gives the train step all that it takes from algoperf and that MLCommons' harness lacks.

No other module of this package imports any of it, so `algoperf export` replaces only this one.
`holds_graphs` and `micro_batches` are called only under --micro_batches, and `flush` only on XLA.
"""

from collections.abc import Callable, Mapping
from typing import Any

from algoperf.backends import active
from algoperf.backends.base import BackendOptions
from algoperf.data.pipeline.batches import holds_graphs, micro_batches
from algoperf.errors import UsageError
from algoperf.hyperparameters import make_hyperparameters
from algoperf.records.recent_steps import Step
from algoperf.records.trial_writer import Writer

__all__ = [
    "UsageError",
    "flush",
    "holds_graphs",
    "keeps_steps",
    "make_hyperparameters",
    "micro_batches",
    "note_step",
    "options",
]


def options() -> BackendOptions:
    """Returns the run's options. The step reads the `device` and the train step's three flags."""
    return backend.options if (backend := active.get_backend()) else BackendOptions()


def flush() -> None:
    """Starts the operations that torch_xla has only recorded so far."""
    if backend := active.get_backend():
        backend.flush()


def keeps_steps(logger: object) -> bool:
    """Returns whether steps that get no row should be measured too, for `note_step`."""
    return logger is not None


def note_step(
    logger: object, read_scalars: Callable[[], Mapping[str, Any]], step: int, is_logged: bool
) -> None:
    """Keeps a step's scalars for a while, in case the trial diverges. It reads none of them."""
    if isinstance(logger, Writer):
        logger.recent_steps.add(Step(step, read_scalars, is_logged))
