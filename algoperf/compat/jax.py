"""The pmap convention of v0.5, and the names that JAX has removed since."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.backends.jax import JaxBackend, Layout, sharding
from algoperf.compat.survey import Survey
from algoperf.errors import UsageError


def _stacked(shards: Sequence[Any], devices: Sequence[Any]) -> Any:
    mesh = jax.sharding.Mesh(np.array(devices), ("batch",))
    by_device = jax.sharding.NamedSharding(mesh, jax.P("batch"))
    return jax.tree.map(lambda *leaves: jax.device_put(jnp.stack(leaves), by_device), *shards)


def _replicated(tree: Any, devices: Sequence[Any]) -> Any:
    return _stacked([tree] * len(devices), devices)


class PmapLayout(Layout):
    """Everything has a leading axis with an entry for each device."""

    def training_batch(self, batch: spec.Batch) -> spec.Batch:
        return jax.tree.map(lambda x: x.reshape(jax.device_count(), -1, *x.shape[1:]), batch)

    def model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        return model  # `init_model_fn` has done it, since submissions call that too.

    def optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        return state  # The submission replicates it.

    def plain(self, model: spec.ModelInitState) -> spec.ModelInitState:
        return jax.jit(_without_device_axis, out_shardings=sharding())(*model)


def _without_device_axis(params: Any, model_state: Any) -> spec.ModelInitState:
    """Each device has batch statistics of its own, and an eval uses their mean."""
    mean = jax.tree.map(lambda x: x.mean(0).astype(x.dtype), model_state)
    return jax.tree.map(lambda x: x[0], params), mean


def use_pmap(backend: Backend) -> None:
    assert isinstance(backend, JaxBackend)
    if backend.team.size > 1:
        raise UsageError(
            "A pmap submission runs on the devices of one process. Start only one, or if it does "
            "not use pmap for its step, pass --jax_convention=jit."
        )
    backend.layout = PmapLayout()


def replicate_fresh_models(workload: spec.Workload) -> None:
    init_model_fn = workload.init_model_fn

    def init_replicated(*arguments: Any, **keywords: Any) -> spec.ModelInitState:
        return _replicated(init_model_fn(*arguments, **keywords), jax.devices())

    vars(workload)["init_model_fn"] = init_replicated


def _removed_names() -> Iterator[tuple[Any, str, Any]]:
    for name in ("map", "leaves", "flatten", "unflatten", "structure", "transpose", "reduce"):
        yield jax, f"tree_{name}", getattr(jax.tree, name)
    yield jax, "tree_multimap", jax.tree.map
    yield jax, "device_put_replicated", _replicated
    yield jax, "device_put_sharded", _stacked
    yield jax.sharding, "PmapSharding", type("PmapSharding", (), {})  # Nothing is one any more.
    yield jax.random, "KeyArray", jax.Array
    yield jax.random, "PRNGKeyArray", jax.Array
    yield jnp, "DeviceArray", jax.Array
    yield jnp, "product", jnp.prod


def _with_old_keywords(clip: Callable[..., Any]) -> Callable[..., Any]:
    def old_clip(*arguments: Any, **keywords: Any) -> Any:
        array = [keywords.pop("a")] if "a" in keywords else []
        return clip(*array, *arguments, **{k.removeprefix("a_"): v for k, v in keywords.items()})

    return old_clip


def prepare(found: Survey, backend: Backend, is_old: bool, undo: contextlib.ExitStack) -> None:
    """Puts the removed names back, for a submission that is old or that uses one of them."""

    def put(owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    removed = [entry for entry in _removed_names() if entry[1] not in vars(entry[0])]
    used = found.all_of("dotted")
    wanted = {f"{owner.__name__.split('.')[-1]}.{name}" for owner, name, _ in removed}
    if not (is_old or used & {*wanted, "jnp.DeviceArray", "lib.xla_bridge"}):
        return
    for entry in removed:
        put(*entry)
    put(jnp, "clip", _with_old_keywords(jnp.clip))
    import jax.extend.backend as extension
    import jax.lib as lib

    bridge = types.ModuleType("jax.lib.xla_bridge")
    vars(bridge).update(get_backend=extension.get_backend, device_count=jax.device_count)
    put(lib, "xla_bridge", bridge)
    sys.modules[bridge.__name__] = bridge
    undo.callback(sys.modules.pop, bridge.__name__, None)
