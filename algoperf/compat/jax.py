"""Supports older JAX submissions: v0.5's pmap convention, and names that JAX has removed."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.backend import get_backend

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.backends.jax import ArrayLayout, JaxBackend, sharding
from algoperf.compat import patching
from algoperf.data.pipeline import batches
from algoperf.errors import UsageError


def _stacked(shards: Sequence[Any], devices: Sequence[Any]) -> Any:
    """Stacks pytrees along a new first axis, and puts one entry of that axis on each device."""
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",))
    by_device = jax.sharding.NamedSharding(mesh, jax.P("batch"))
    return jax.tree.map(lambda *leaves: jax.device_put(jnp.stack(leaves), by_device), *shards)


def _replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """Puts a copy of a pytree on each device, along a new first axis."""
    return _stacked([tree] * len(devices), devices)


class PmapLayout(ArrayLayout):
    """Gives every array a leading axis with one entry for each device, as pmap expects."""

    def training_batch(self, batch: spec.Batch) -> spec.Batch:
        return batches.in_parts(batches.nested(batch), jax.device_count(), jax.tree.map)

    def model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        return model  # `ReplicatedModels` has added the axis already.

    def optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        return state  # The submission replicates it.

    def unreplicate(self, model: spec.ModelInitState) -> spec.ModelInitState:
        return jax.jit(_without_device_axis, out_shardings=sharding())(*model)


def _without_device_axis(params: Any, model_state: Any) -> spec.ModelInitState:
    """Returns the first device's parameters, and the mean of all devices' batch statistics."""
    mean = jax.tree.map(lambda x: x.mean(0).astype(x.dtype), model_state)
    return jax.tree.map(lambda x: x[0], params), mean


def use_pmap(backend: Backend) -> None:
    """Switches the back end to pmap's layout, which works in one process only."""
    assert isinstance(backend, JaxBackend)
    if backend.group.size > 1:
        raise UsageError(
            "A pmap submission runs on the devices of one process. Start only one, or if it does "
            "not use pmap for its step, pass --jax_convention=jit."
        )
    backend.layout = PmapLayout()


class ReplicatedModels(spec.Workload):
    """Gives each fresh model the leading device axis that pmap expects. It is a mixin.

    It acts in `init_model_fn`, because submissions call that themselves too.
    """

    def init_model_fn(self, *arguments: Any, **keywords: Any) -> spec.ModelInitState:
        model = super().init_model_fn(*arguments, **keywords)  # type: ignore[safe-super]
        return _replicated(model, jax.devices())


_TREE_FUNCTIONS = ("map", "leaves", "flatten", "unflatten", "structure", "transpose", "reduce")
_REMOVED_NAMES = {
    **{f"jax.tree_{name}": getattr(jax.tree, name) for name in _TREE_FUNCTIONS},
    "jax.tree_multimap": jax.tree.map,
    "jax.tree_util.tree_multimap": jax.tree.map,
    "jax.device_put_replicated": _replicated,
    "jax.device_put_sharded": _stacked,
    # It is only for `isinstance`, which is now false.
    "jax.sharding.PmapSharding": type("PmapSharding", (), {}),
    "jax.random.KeyArray": jax.Array,
    "jax.random.PRNGKeyArray": jax.Array,
    "jax.numpy.DeviceArray": jax.Array,
    "jax.numpy.product": jnp.prod,
    "jax.numpy.NINF": -jnp.inf,
    "jax.config.config": jax.config,
    "jax.experimental.pjit.with_sharding_constraint": jax.lax.with_sharding_constraint,
    "jax.lib.xla_bridge.get_backend": get_backend,
    "jax.lib.xla_bridge.device_count": jax.device_count,
    "jax.util.safe_zip": lambda *lists: list(zip(*lists, strict=True)),
    "jax.util.safe_map": lambda function, *lists: list(map(function, *lists)),
    "optax.additive_weight_decay": optax.add_decayed_weights,
    "optax._src.utils.cast_tree": optax.tree.cast,
    "optax._src.transform.update_moment": optax.tree.update_moment,
    "optax._src.transform.update_moment_per_elem_norm": optax.tree.update_moment_per_elem_norm,
    "optax._src.transform.bias_correction": optax.tree.bias_correction,
    "optax._src.transform.add_decayed_weights": optax.add_decayed_weights,
    "optax._src.transform.trace": optax.trace,
    "optax._src.clipping.clip_by_global_norm": optax.clip_by_global_norm,
    "optax._src.clipping.clip_by_block_rms": optax.clip_by_block_rms,
    "optax._src.alias.ScalarOrSchedule": optax.ScalarOrSchedule,
    "optax._src.alias._scale_by_learning_rate": lambda learning_rate, flip_sign=True: (
        optax.scale_by_learning_rate(learning_rate, flip_sign=flip_sign)
    ),
}


def _with_old_keywords(function: Callable[..., Any], **renamed: str) -> Callable[..., Any]:
    """Wraps a function of jax.numpy so that it accepts the former names of its arguments."""

    @functools.wraps(function)
    def old_function(*arguments: Any, **keywords: Any) -> Any:
        array = [keywords.pop("a")] if "a" in keywords else []
        return function(*array, *arguments, **{renamed.get(k, k): v for k, v in keywords.items()})

    return old_function


def restore_removed_names(undo: contextlib.ExitStack) -> None:
    """Puts back the names and keywords that JAX, optax and NumPy have removed."""
    patching.restore_removed_names(_REMOVED_NAMES | patching.NUMPY, undo)
    patching.patch(jnp, "clip", _with_old_keywords(jnp.clip, a_min="min", a_max="max"), undo)
    patching.patch(jnp, "reshape", _with_old_keywords(jnp.reshape, newshape="shape"), undo)
