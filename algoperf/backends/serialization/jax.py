"""Saves JAX arrays whole, together with their sharding."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax.core import FrozenDict
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from algoperf import spec
from algoperf.backends.jax import (
    ArrayLayout,
    gather_to_host,
    named_leaves,
    put_on_devices,
    sharding,
)
from algoperf.backends.serialization.handlers import (
    ArrayData,
    Parts,
    TypeHandler,
    attributes,
    is_instance_of,
)
from algoperf.backends.serialization.model import ModelSaver


def _describe_sharding(array: Array) -> tuple[Any, ...] | None:
    """Returns the mesh's axis names, their sizes and the partition spec of an array.

    The result is None for an array that is not committed to any device.
    """
    if not array.committed and len(array.devices()) == 1:
        return None
    if not isinstance(array_sharding := array.sharding, NamedSharding):
        return ("batch",), (len(array.devices()),), ()
    # Under pmap an axis may be named by an object.
    axes = tuple(
        name if isinstance(name, str) else "batch" for name in array_sharding.mesh.axis_names
    )
    partition = tuple(
        p if isinstance(p, str | tuple | None) else "batch" for p in array_sharding.spec
    )
    return axes, tuple(array_sharding.mesh.devices.shape), partition


def _build_sharding(axes: tuple[str, ...], sizes: tuple[int, ...], partition: Any) -> NamedSharding:
    """Rebuilds a saved sharding on this run's devices, or replicates if its mesh does not fit."""
    devices = np.array(jax.devices())
    if len(axes) > 1 and math.prod(sizes) != len(devices):
        return sharding()
    mesh = Mesh(devices.reshape(sizes) if len(axes) > 1 else devices, axes)
    return NamedSharding(mesh, PartitionSpec(*partition))


def _stored_values(array: Array) -> np.ndarray:
    """Returns the values to store. Of pmap's identical copies on each device, only one is kept."""
    values = gather_to_host(array)
    is_stack = values.shape[:1] == (len(array.devices()),) and not array.is_fully_replicated
    return values[:1] if is_stack and len({row.tobytes() for row in values}) == 1 else values


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _reuse_ref(ref: Any, init_args: Parts) -> Any:
    ref[...] = init_args[""]
    return ref


class JaxSaver(ModelSaver):
    """Saves a JAX model's pytrees, and supplies the handlers for arrays and random keys."""

    packages = ("jax", "flax", "optax")
    stateless_packages = ("jax", "jaxlib", "flax.linen.module")
    trusted_classes = (FrozenDict,)
    allows_new_arrays = True

    def __init__(self, layout: ArrayLayout) -> None:
        self._model_layout = layout
        self._names: dict[int, str] = {}
        self._loaded: Mapping[str, np.ndarray] = {}
        self.handlers = (
            TypeHandler(
                name="jax ref",  # This is a mutable array.
                covers=is_instance_of(jax.Ref),
                init_args=lambda ref: {"": ref[...]},
                make=lambda _, init_args: jax.new_ref(init_args[""]),
                reuse=_reuse_ref,
            ),
            TypeHandler(
                name="donated array",  # A closure may still hold one, but nothing can use it.
                covers=lambda value: isinstance(value, Array) and value.is_deleted(),
                make=lambda *_: None,
            ),
            TypeHandler(
                name="key",
                covers=lambda value: isinstance(value, Array) and _is_key(value),
                init_args=lambda k: {
                    "": jax.random.key_data(k),
                    "impl": str(jax.random.key_impl(k)),
                },
                make=lambda _, init_args: jax.random.wrap_key_data(
                    init_args[""], impl=init_args["impl"]
                ),
            ),
            TypeHandler(
                name="jax array",
                covers=lambda value: isinstance(value, Array),
                init_args=self._init_args,
                make=lambda _, init_args: self._make(init_args),
            ),
        )

    def tensors(
        self, params: spec.ParameterContainer, model_state: spec.ModelAuxiliaryState
    ) -> dict[str, Array]:
        model = self._model_layout.unreplicate((params, model_state))
        leaves = dict(named_leaves(dict(zip(("params", "model_state"), model, strict=True))))
        self._names = (
            {id(leaf): name for name, leaf in leaves.items()} if model[0] is params else {}
        )
        return leaves

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._loaded = arrays

    def attributes(self, value: Any) -> Parts:
        state = attributes(value)
        return state | {"_hash": None} if isinstance(value, FrozenDict) else state

    def _init_args(self, array: Array) -> Parts:
        """Describes an array. One that is in the model's file is named, and not stored twice."""
        return {
            "": self._names.get(id(array)) or ArrayData(lambda: _stored_values(array)),
            "shape": array.shape,
            "dtype": array.dtype.name,
            "is_weak": bool(array.weak_type),
            "layout": _describe_sharding(array),
        }

    def _make(self, init_args: Parts) -> Array:
        values = self._loaded[init_args[""]] if isinstance(init_args[""], str) else init_args[""]
        values = np.broadcast_to(values, init_args["shape"]).astype(init_args["dtype"])
        if init_args["is_weak"]:  # A weak type, as of a Python number, yields to bfloat16 in a sum.
            values = jax.numpy.full(values.shape, values.dtype.type().item()).at[...].set(values)
        if init_args["layout"] is None:
            return jax.numpy.asarray(values)
        return put_on_devices(values, _build_sharding(*init_args["layout"]))
