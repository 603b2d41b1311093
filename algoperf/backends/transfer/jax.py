"""Brings batches to JAX's devices, split among them by rows."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from algoperf import spec
from algoperf.backends.transfer.base import DeviceTransfer, cut_into_batches
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.data.source import Arrays


class JaxTransfer(DeviceTransfer):
    """Preprocesses all the batches of a block in one compiled program.

    Args:
        by_rows: The sharding that splits a batch among the devices.
        preprocess: What the workload does to each batch on the device, if anything.
        reshape: What is done to each batch after that, such as adding pmap's device axis.
        is_multi_process: Whether this process holds only its own share of each batch.
    """

    def __init__(
        self,
        by_rows: NamedSharding,
        preprocess: DevicePreprocess | None,
        reshape: Callable[[spec.Batch], spec.Batch] | None,
        *,
        is_multi_process: bool,
    ) -> None:
        self._by_rows = by_rows
        self._preprocess = preprocess
        self._reshape = reshape
        self._is_multi_process = is_multi_process
        self._compiled_place = jax.jit(self.place, in_shardings=by_rows, out_shardings=by_rows)

    def send(self, block: Arrays) -> list[spec.Batch]:
        # The block is cut on the host. On the device, XLA would compile a kernel for each slice.
        batches = cut_into_batches(block)
        if self._is_multi_process:
            from_share = functools.partial(jax.make_array_from_process_local_data, self._by_rows)
            return jax.tree.map(from_share, batches)
        # Many small batches reach the devices faster as the arguments of `place`.
        return jax.device_put(batches, self._by_rows) if len(batches) == 1 else batches

    def finish(self, sent: list[spec.Batch]) -> list[spec.Batch]:
        return self._compiled_place(sent)

    def place(self, batches: list[spec.Batch]) -> list[spec.Batch]:
        """Preprocesses and reshapes the batches. This is the program that `finish` runs."""
        if self._preprocess:
            batches = [self._preprocess(JaxArrayOps(), batch) for batch in batches]
        return list(map(self._reshape, batches)) if self._reshape else batches


class JaxArrayOps:
    """Implements `ArrayOps` in JAX, for one batch at a time."""

    def float_images(self, pixels_BHWC: Array) -> Array:
        return pixels_BHWC.astype(jnp.float32)

    def per_channel(self, values: tuple[float, ...]) -> np.ndarray:
        return np.array(values, np.float32)

    def previous_row(self, array: Array) -> Array:
        return jnp.roll(array, 1, axis=0)

    def one_hot(self, labels: Array, num_classes: int) -> Array:
        return jax.nn.one_hot(labels, num_classes, dtype=jnp.float32)

    def mask(self, flags: Array) -> Array:
        return flags.astype(jnp.float32)

    def floats(self, array: Array) -> Array:
        return array.astype(jnp.float32)

    def positions(self, array: Array) -> Array:
        return jnp.arange(array.shape[-1])
