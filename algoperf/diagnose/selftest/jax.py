"""What the self-test does to JAX's devices directly, and not through a trial."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from algoperf import spec
from algoperf.backends.jax import JaxBackend, gather_to_host
from algoperf.backends.monitors.jax import memory_stats

_DEFAULT_POOL_SHARE = 0.75  # Of a GPU's memory, which JAX reports as its limit.


def product_and_convolution(backend: JaxBackend, *arrays: np.ndarray) -> list[Sequence[Any]]:
    results: list[Sequence[Any]] = []
    for device in jax.local_devices():
        matrix, images, kernel = jax.device_put(arrays, device)
        convolved = jax.lax.conv(images, kernel, (1, 1), "VALID")
        results.append([np.asarray(matrix @ matrix), np.asarray(convolved)])
    return results


def device_memory_gib(backend: JaxBackend) -> float | None:
    limit = memory_stats(jax.local_devices()[0]).get("bytes_limit")
    return limit and limit / 2**30 / (_DEFAULT_POOL_SHARE if backend.platform == "gpu" else 1)


def compute_capability(backend: JaxBackend) -> int | None:
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else None


class DeviceTimer:
    """Notes when the device comes to each mark. JAX has no events, so a thread waits for each."""

    def __init__(self, backend: JaxBackend) -> None:
        self._thread, self._marks = ThreadPoolExecutor(1), list[Future[float]]()
        self._total = jax.jit(jax.numpy.sum)

    def mark(self, params: spec.ParameterContainer) -> None:
        def time_of(value: jax.Array) -> float:
            value.block_until_ready()
            return time.monotonic()

        smallest = min(jax.tree.leaves(params), key=lambda leaf: leaf.size)
        self._marks.append(self._thread.submit(time_of, self._total(smallest)))

    def seconds(self) -> list[float]:
        """Returns the time of each mark since the first."""
        self._thread.shutdown()
        return [mark.result() - self._marks[0].result() for mark in self._marks]


def on_the_cpu(workload: Any, *trees: Any) -> tuple[Any, ...]:
    """Returns copies of the model and the batch for a workload that is to run on the CPU."""
    return jax.device_put(jax.tree.map(gather_to_host, trees), jax.devices("cpu")[0])


def eval_outputs(workload: Any, params: Any, model_state: Any, batch: spec.Batch) -> np.ndarray:
    outputs = jax.jit(workload._eval_logits)(params, model_state, batch, None)
    return gather_to_host(outputs[0] if isinstance(outputs, tuple) else outputs)


def first_rows(batch: spec.Batch, count: int) -> spec.Batch:
    return jax.tree.map(lambda rows: rows[:count], batch)
