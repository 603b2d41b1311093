"""JAX on the devices of one host: state is replicated, and each batch is split among them."""

import collections
import contextlib
import functools
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from algoperf import spec
from algoperf.backends.base import STEPS_AHEAD, Backend, BackendOptions, Placer, cut_into_batches
from algoperf.data.normalise import Finish
from algoperf.data.source import Arrays
from algoperf.errors import UsageError


def sharding(*axes: str | None) -> NamedSharding:
    """On the mesh that submissions expect: all devices, along one axis named 'batch'."""
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))


@jax.jit
def _to_device(arrays: list[np.ndarray]) -> Sequence[spec.Tensor]:
    """For many small arrays, this is ten times as fast as `jax.device_put`."""
    return arrays


@jax.jit
def _first_value(array: Array) -> Array:
    return array[(0,) * array.ndim]


def _add_xla_flag(name: str, value: str) -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    if name not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --{name}={value}".strip()


class JaxBackend(Backend):
    framework = "jax"
    compile_cache_variable = "JAX_COMPILATION_CACHE_DIR"
    compiles = True

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self.device_kind = jax.devices()[0].device_kind
        self.device_count = jax.device_count()
        self._step_ends: collections.deque[Array] = collections.deque()

    @classmethod
    def configure_process(cls, options: BackendOptions) -> None:
        if options.device != "cpu" and importlib.util.find_spec("jax_plugins"):
            _add_xla_flag("xla_gpu_enable_triton_gemm", "false")
            if options.deterministic:
                _add_xla_flag("xla_gpu_deterministic_ops", "true")
        if fraction := options.jax_memory_fraction:
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(fraction))
        if options.device == "cpu":
            jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_default_prng_impl", "threefry2x32")
        jax.config.update("jax_threefry_partitionable", True)
        if options.device == "cuda" and jax.default_backend() != "gpu":
            raise UsageError(
                "--device=cuda was given, but JAX finds no CUDA device. "
                "Run `algoperf doctor`, or pass --device=cpu."
            )

    def close(self) -> None:
        self._step_ends.clear()

    def begin_trial(self, seed: int) -> None:
        self._step_ends.clear()
        jax.clear_caches()

    def keys(self, words: np.ndarray) -> Sequence[spec.RandomState]:
        return _to_device(list(words))

    def placer(self, finish: Finish | None) -> Placer:
        by_rows = sharding("batch")

        @functools.partial(jax.jit, in_shardings=by_rows, out_shardings=by_rows)
        def place(batches: list[spec.Batch]) -> list[spec.Batch]:
            return [finish(_Ops(), batch) for batch in batches] if finish else batches

        def send(block: Arrays) -> list[spec.Batch]:
            # Cut on the host: on the device, XLA would compile a kernel for each slice.
            batches = cut_into_batches(block)
            # Many small ones go faster as the arguments of `place`.
            return jax.device_put(batches, by_rows) if len(batches) == 1 else batches

        return Placer(send, place)

    def prepare_model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        params, state = jax.device_put(model, sharding())
        self.end_step(params)  # Compiles the marker off the clock.
        return params, state

    def prepare_optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        """An array that gains the mesh in step 1 would have the step compiled again in step 2."""

        def is_unplaced(leaf: object) -> bool:
            return isinstance(leaf, Array) and not leaf.committed and len(leaf.devices()) == 1

        if not any(map(is_unplaced, jax.tree.leaves(state))):
            return state
        return jax.tree.map(lambda x: jax.device_put(x, sharding()) if is_unplaced(x) else x, state)

    def end_step(self, params: spec.ParameterContainer) -> None:
        # The next step may donate the parameters, so what we wait on is a value made from one.
        while isinstance(params, dict) and params:
            params = params[min(params)]
        for leaf in jax.tree.leaves(params)[:1]:
            self._step_ends.append(_first_value(leaf))
        if len(self._step_ends) > STEPS_AHEAD:
            self._step_ends.popleft().block_until_ready()

    def wait(self) -> None:
        # Not only what a step returns: a submission can keep results in a global or a closure.
        jax.block_until_ready([array for array in jax.live_arrays() if not array.is_deleted()])
        jax.effects_barrier()

    def to_host(self, tensor: spec.Tensor) -> np.ndarray:
        return np.asarray(tensor)

    def named_arrays(self, params: spec.ParameterContainer) -> Iterator[tuple[str, np.ndarray]]:
        for path, leaf in jax.tree.leaves_with_path(params):
            yield jax.tree_util.keystr(path, simple=True, separator="/"), np.asarray(leaf)

    def trace(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        return jax.profiler.trace(folder)


class _Ops:
    """For one batch."""

    def float_images(self, pixels_BHWC: Array) -> Array:
        return pixels_BHWC.astype(jnp.float32)

    def per_channel(self, values: tuple[float, ...]) -> np.ndarray:
        return np.array(values, np.float32)

    def previous_row(self, array: Array) -> Array:
        return jnp.roll(array, 1, axis=0)

    def one_hot(self, labels: Array, num_classes: int) -> Array:
        return jax.nn.one_hot(labels, num_classes, dtype=jnp.float32)


BACKEND = JaxBackend
