"""Builds and calls the Flax model of a workload from `make_workload`, in Linen or in NNX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from flax import linen as nn
from flax import nnx, traverse_util

from algoperf import spec
from algoperf.data.pipeline.batches import nested
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.workloads.custom.arguments import ModelArguments, parameters_of
from algoperf.workloads.custom.base import CustomWorkload, model_error
from algoperf.workloads.custom.definition import require_module
from algoperf.workloads.custom.losses import Operations
from algoperf.workloads.jax import (
    JaxWorkload,
    LayerClasses,
    Pass,
    masked_losses,
    recording_layers,
    token_losses,
)


def _switches(forward_pass: Pass) -> dict[str, Any]:
    """Returns a pass's settings under each name by which Flax models commonly take them."""
    switches: dict[str, Any] = dict.fromkeys(
        ("train", "training", "is_training"), forward_pass.training
    )
    switches["deterministic"] = not forward_pass.training
    switches["use_running_average"] = forward_pass.use_running_average
    return switches | ({"dtype": forward_pass.dtype} if forward_pass.dtype else {})


def _call_arguments(module: Any, inputs: Any, forward_pass: Pass) -> tuple[Any, dict[str, Any]]:
    arguments = ModelArguments(parameters_of(module.__call__))
    return arguments.for_inputs(inputs, forward_pass=forward_pass, **_switches(forward_pass))


@dataclasses.dataclass(frozen=True)
class _LinenModel:
    """Calls a Linen module with the arguments that it names, or sets them as its fields."""

    module: nn.Module

    def init(self, key: jax.Array, inputs: Any, classes: LayerClasses) -> Any:
        # Some layers, such as an auxiliary head, exist only in training.
        module, arguments, keywords = self._for_pass(inputs, Pass(training=True))
        with recording_layers(classes):
            return nn.unbox(module.init(key, *arguments, **keywords))

    def apply(self, variables: Any, inputs: Any, forward_pass: Pass, rng: Any) -> tuple[Any, Any]:
        module, arguments, keywords = self._for_pass(inputs, forward_pass)
        state_names = [name for name in variables if name != "params"]
        # Flax draws from the stream "params" for any other that it is not given, such as "dropout".
        return module.apply(
            variables, *arguments, **keywords, rngs={"params": rng}, mutable=state_names
        )

    def _for_pass(self, inputs: Any, forward_pass: Pass) -> tuple[Any, Any, dict[str, Any]]:
        arguments, keywords = _call_arguments(self.module, inputs, forward_pass)
        names = {field.name for field in dataclasses.fields(self.module)} - keywords.keys()
        fields = {k: v for k, v in _switches(forward_pass).items() if k in names}
        _require_precision(forward_pass, {*fields, *keywords})
        return self.module.clone(**fields), arguments, keywords


@dataclasses.dataclass(frozen=True)
class _NnxModel:
    """Presents an NNX module as Linen does, with its arrays in nested dicts outside the module."""

    build: Callable[[jax.Array], nnx.Module]

    def init(self, key: jax.Array, inputs: Any, classes: LayerClasses) -> Any:
        module = self.build(key)
        layers = {tuple(map(str, path)): type(layer) for path, layer in nnx.iter_modules(module)}
        order = list(vars(module))  # The order of definition stands in for that of the calls.
        for path in sorted(
            layers, key=lambda path: order.index(path[0]) if path and path[0] in order else -1
        ):
            classes[path] = layers[path]
        return self._variables(module)

    def apply(self, variables: Any, inputs: Any, forward_pass: Pass, rng: Any) -> tuple[Any, Any]:
        # The compiler drops the new module's initial values. Its key is fixed, so that any array
        # that is not a variable is the same in every pass.
        module = _reseeded(self.build(jax.random.key(0)), rng)
        arrays = traverse_util.flatten_dict(variables)
        for path, variable in _variables_of(module).items():
            variable.set_value(arrays[path])
        module.set_attributes(
            deterministic=not forward_pass.training,
            use_running_average=forward_pass.use_running_average,
            raise_if_not_found=False,
            **({"dtype": forward_pass.dtype} if forward_pass.dtype else {}),
        )
        arguments, keywords = _call_arguments(module, inputs, forward_pass)
        outputs = module(*arguments, **keywords)
        return outputs, {k: v for k, v in self._variables(module).items() if k != "params"}

    def _variables(self, module: nnx.Module) -> Any:
        arrays = {path: variable.get_value() for path, variable in _variables_of(module).items()}
        return traverse_util.unflatten_dict(arrays)


def _variables_of(module: nnx.Module) -> dict[tuple[str, ...], Any]:
    """Returns the variables that an NNX module has to keep, by their paths in Linen's form."""
    return {
        ("params" if isinstance(node, nnx.Param) else "state", *map(str, path)): node
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState | nnx.Intermediate)
    }


def _require_precision(forward_pass: Pass, names_taken: set[str]) -> None:
    if forward_pass.dtype and names_taken.isdisjoint(("dtype", "forward_pass")):
        raise UsageError(
            "--precision=bfloat16 needs a Flax module with a field `dtype`, which it passes on to "
            "its layers."
        )


class Workload(CustomWorkload, JaxWorkload):
    """Trains any Flax module that a user's factory returns."""

    _ops = Operations(
        arrays=jnp,
        as_float=lambda array: array.astype(jnp.float32),
        log_softmax=jax.nn.log_softmax,
        token_losses=token_losses,
        masked_losses=masked_losses,
        tree_map=jax.tree.map,
        vmap=jax.vmap,
        to_numpy=np.asarray,
    )

    @functools.cached_property
    def _model(self) -> _LinenModel | _NnxModel:
        factory = self.definition.model
        if isinstance(factory, nn.Module):
            return _LinenModel(factory)
        if "rngs" in parameters_of(factory):
            return _NnxModel(lambda key: factory(rngs=nnx.Rngs(key)))
        require_module(module := factory(), self.framework)
        if isinstance(module, nn.Module):
            return _LinenModel(module)
        logging.warning(
            "model() seeds its own layers, so all trials start from the same weights. To give each "
            "its own, write model=lambda rngs: MyModel(..., rngs=rngs)."
        )
        return _NnxModel(lambda key: nnx.clone(factory()))

    def build_model(self) -> Any:
        return self._model

    def example_inputs(self) -> spec.Tensor:
        return nested(jax.tree.map(jnp.asarray, self._sample))["inputs"]

    def _init_variables(self, key: jax.Array, classes: LayerClasses) -> Any:
        variables = self._model.init(key, self.example_inputs(), classes)
        if not variables.get("params"):
            raise UsageError("The model has no parameters to train.")
        # Only a top-level key can be named, and one that holds the first layer too is no head.
        top_names = [path[0] for path in classes if path and path[0] in variables["params"]]
        is_head = len(top_names) == 1 or top_names[:1] != top_names[-1:]
        self._output_names = frozenset(top_names[-1:] if is_head else ())
        return variables

    def _call_model(self, variables: Any, inputs: Any, forward_pass: Pass, rng: Any) -> Any:
        key = jax.random.key(0) if rng is None else rng
        outputs, state = self._model.apply(variables, inputs, forward_pass, key)
        return self._kept_outputs(outputs), state

    def _untrained_model(self) -> Callable[[Arrays], tuple[Any, Any]]:
        self.build_model()

        @jax.jit
        def predict(params: Any, state: Any, arrays: Any) -> tuple[Any, Any]:
            batch = nested(arrays)
            return self._eval_logits(params, state, batch, None), batch["targets"]

        try:
            params, state = self.init_model_fn(jax.random.key(0))
            predict(params, state, self._sample)
        except UsageError:
            raise
        except Exception as error:
            raise model_error(error, self._sample) from error
        return functools.partial(predict, params, state)


def _reseeded(module: nnx.Module, key: jax.Array) -> nnx.Module:
    """Gives each of a module's random streams, such as a dropout's, a key of its own from `key`."""
    streams = (node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngKey))
    for number, stream in enumerate(streams):
        stream.set_value(jax.random.key(jax.random.bits(jax.random.fold_in(key, number))))
    return module
