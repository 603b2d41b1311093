"""Detects, on a CPU, the recompilations and host syncs that would slow a JAX step on a GPU."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from algoperf import spec
from algoperf.backends import active
from algoperf.compat.jax import PmapLayout
from algoperf.diagnose.check.observations import StepObservations
from algoperf.runner.state import TrialState

# These methods of an array make the host wait until the device has computed its value.
_HOST_READS = ("item", "tolist", "block_until_ready", "__array__", "__format__")
_HOST_READS += ("__bool__", "__float__", "__int__", "__index__")  # type: ignore[assignment]
_compiles = [0]


def prepare_process() -> None:
    """Starts counting the programs that XLA compiles in this process."""

    def on_event(event: str, duration_secs: float, **_: Any) -> None:
        _compiles[0] += event.endswith("backend_compile_duration")

    jax.monitoring.register_event_duration_secs_listener(on_event)


def compile_count() -> int:
    """Returns how many programs XLA has compiled since `prepare_process`."""
    return _compiles[0]


class Watcher:
    """Records each time that a step reads an array's value on the host."""

    def __init__(self, readings: StepObservations) -> None:
        self._readings = readings
        self._array_type = type(jax.numpy.zeros(()))

    @contextlib.contextmanager
    def watching(self, params: spec.ParameterContainer, batch: spec.Batch) -> Iterator[None]:
        """Wraps the functions that read an array for the duration of one step."""
        readers = [(self._array_type, name) for name in _HOST_READS] + [
            (np, "asarray"),
            (np, "array"),
        ]
        with contextlib.ExitStack() as undo:
            for owner, name in readers:
                undo.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, self._recording(original, name.strip("_")))
            yield

    def _recording(self, function: Callable[..., Any], operation: str) -> Callable[..., Any]:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if arguments and type(arguments[0]) is self._array_type:
                self._readings.record_sync(operation)
            return function(*arguments, **keywords)

        return wrapper


def _uses_pmap() -> bool:
    return isinstance(getattr(active.get_backend(), "layout", None), PmapLayout)


def replicas_differ(state: TrialState) -> bool:
    """Returns whether the first and last device hold different parameters under `pmap`."""
    leaves = map(np.asarray, jax.tree.leaves(state.params)) if _uses_pmap() else ()
    return any(leaf[0].tobytes() != leaf[-1].tobytes() for leaf in leaves)
