"""Provides the self-test's direct operations on JAX's devices, outside of any trial."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from algoperf import spec
from algoperf.backends.jax import JaxBackend, gather_to_host
from algoperf.backends.monitors.jax import memory_stats

_DEFAULT_POOL_SHARE = 0.75  # JAX reports this share of a GPU's memory as its limit.


def product_and_convolution(backend: JaxBackend, *arrays: np.ndarray) -> list[Sequence[Any]]:
    """Returns each device's results for a matrix times itself and for a convolution."""
    results: list[Sequence[Any]] = []
    for device in jax.local_devices():
        matrix, images, kernel = jax.device_put(arrays, device)
        convolved = jax.lax.conv(images, kernel, (1, 1), "VALID")
        results.append([np.asarray(matrix @ matrix), np.asarray(convolved)])
    return results


def device_memory_gib(backend: JaxBackend) -> float | None:
    """Returns the memory of one device, or None if it is not known."""
    limit = memory_stats(jax.local_devices()[0]).get("bytes_limit")
    return limit and limit / 2**30 / (_DEFAULT_POOL_SHARE if backend.platform == "gpu" else 1)


def compute_capability(backend: JaxBackend) -> int | None:
    """Returns the major compute capability of an NVIDIA GPU, or None for any other device."""
    major = getattr(jax.local_devices()[0], "compute_capability", "").partition(".")[0]
    return int(major) if major.isdigit() else None


class DeviceTimer:
    """Times the device's work without the harness's clock.

    JAX has no events like CUDA's, so a thread waits for each mark and notes the time.
    """

    def __init__(self, backend: JaxBackend) -> None:
        self._thread, self._marks = ThreadPoolExecutor(1), list[Future[float]]()
        self._total = jax.jit(jax.numpy.sum)

    def mark(self, params: spec.ParameterContainer) -> None:
        """Records the time at which the device has finished computing `params`."""

        def time_of(value: jax.Array) -> float:
            value.block_until_ready()
            return time.monotonic()

        smallest = min(jax.tree.leaves(params), key=lambda leaf: leaf.size)
        self._marks.append(self._thread.submit(time_of, self._total(smallest)))

    def seconds(self) -> list[float]:
        """Waits for the device, and returns the seconds from the first mark to each mark."""
        self._thread.shutdown()
        return [mark.result() - self._marks[0].result() for mark in self._marks]


def on_the_cpu(workload: Any, *trees: Any) -> tuple[Any, ...]:
    """Returns copies on the CPU of the parameters, the model state and the batch."""
    return jax.device_put(jax.tree.map(gather_to_host, trees), jax.devices("cpu")[0])


def eval_outputs(workload: Any, params: Any, model_state: Any, batch: spec.Batch) -> np.ndarray:
    """Returns the model's outputs for the batch in eval mode, as a NumPy array."""
    outputs = jax.jit(workload._eval_logits)(params, model_state, batch, None)
    return gather_to_host(outputs[0] if isinstance(outputs, tuple) else outputs)


def first_rows(batch: spec.Batch, count: int) -> spec.Batch:
    return jax.tree.map(lambda rows: rows[:count], batch)
