"""Saves JAX arrays whole, with how they lay on the devices."""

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
from algoperf.backends.serialization.handlers import ArrayData, Parts, TypeHandler, attributes
from algoperf.backends.serialization.model import ModelSaver


def _layout(array: Array) -> tuple[Any, ...] | None:
    """The mesh's axes, their sizes, and the partition. None is an array with no fixed place."""
    if not array.committed and len(array.devices()) == 1:
        return None
    if not isinstance(its := array.sharding, NamedSharding):
        return ("batch",), (len(array.devices()),), ()
    # Under pmap an axis may be named by an object.
    axes = tuple(name if isinstance(name, str) else "batch" for name in its.mesh.axis_names)
    partition = tuple(p if isinstance(p, str | tuple | None) else "batch" for p in its.spec)
    return axes, tuple(its.mesh.devices.shape), partition


def _sharding(axes: tuple[str, ...], sizes: tuple[int, ...], partition: Any) -> NamedSharding:
    devices = np.array(jax.devices())
    if len(axes) > 1 and math.prod(sizes) != len(devices):
        return sharding()
    mesh = Mesh(devices.reshape(sizes) if len(axes) > 1 else devices, axes)
    return NamedSharding(mesh, PartitionSpec(*partition))


def _values(array: Array) -> np.ndarray:
    """Only one of them, if it is a stack of copies with one on each device, as pmap has it."""
    values = gather_to_host(array)
    is_stack = values.shape[:1] == (len(array.devices()),) and not array.is_fully_replicated
    return values[:1] if is_stack and len({row.tobytes() for row in values}) == 1 else values


def _is_key(array: Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


class JaxSaver(ModelSaver):
    packages = ("jax", "flax", "optax")
    handle_packages = ("jax", "jaxlib", "flax.linen.module")
    trusted_classes = (FrozenDict,)
    takes_new_names = True

    def __init__(self, layout: ArrayLayout) -> None:
        self._model_layout = layout
        self._names: dict[int, str] = {}
        self._loaded: Mapping[str, np.ndarray] = {}
        self.kinds = (
            TypeHandler(
                name="donated array",  # Which a closure may still hold, but nothing can use.
                covers=lambda value: isinstance(value, Array) and value.is_deleted(),
                make=lambda *_: None,
            ),
            TypeHandler(
                name="key",
                covers=lambda value: isinstance(value, Array) and _is_key(value),
                core=lambda k: {"": jax.random.key_data(k), "impl": str(jax.random.key_impl(k))},
                make=lambda _, core: jax.random.wrap_key_data(core[""], impl=core["impl"]),
            ),
            TypeHandler(
                name="jax array",
                covers=lambda value: isinstance(value, Array),
                core=self._core,
                make=lambda _, core: self._make(core),
            ),
        )

    def tensors(
        self, params: spec.ParameterContainer, model_state: spec.ModelAuxiliaryState
    ) -> dict[str, Array]:
        plain = self._model_layout.unreplicate((params, model_state))
        leaves = dict(named_leaves(dict(zip(("params", "model_state"), plain, strict=True))))
        self._names = (
            {id(leaf): name for name, leaf in leaves.items()} if plain[0] is params else {}
        )
        return leaves

    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._loaded = arrays

    def attributes(self, value: Any) -> Parts:
        found = attributes(value)
        return found | {"_hash": None} if isinstance(value, FrozenDict) else found

    def _core(self, array: Array) -> Parts:
        return {
            "": self._names.get(id(array)) or ArrayData(lambda: _values(array)),
            "shape": array.shape,
            "dtype": array.dtype.name,
            "is_weak": bool(array.weak_type),
            "layout": _layout(array),
        }

    def _make(self, core: Parts) -> Array:
        values = self._loaded[core[""]] if isinstance(core[""], str) else core[""]
        values = np.broadcast_to(values, core["shape"]).astype(core["dtype"])
        if core["is_weak"]:  # As from a Python number. It gives way in a sum with bfloat16.
            values = jax.numpy.full(values.shape, values.dtype.type().item()).at[...].set(values)
        if core["layout"] is None:
            return jax.numpy.asarray(values)
        return put_on_devices(values, _sharding(*core["layout"]))
