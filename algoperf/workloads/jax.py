"""Provides the base class of JAX workloads, and the dropout and losses that they share.

In the names of arrays, B is the batch.
"""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax import Array

from algoperf import param_utils, spec
from algoperf.backends.jax import JaxBackend
from algoperf.workloads.base import Workload

__all__ = ["JaxWorkload", "Pass"]

LayerClasses: TypeAlias = dict[tuple[str, ...], type]  # The key is a layer's path in the model.


@dataclass(frozen=True, kw_only=True)
class Pass:
    """Says how to run one forward pass. A Flax module is called with its inputs and a `Pass`.

    Args:
        training: Whether this pass is for training.
        dropout_rate: The rate of dropout, which is 0 outside training. It may be a traced value.
        aux_dropout_rate: The second dropout rate that some models had under rules 0.5. It is None
            outside training, and under later rules.
        use_running_average: Whether batch norm uses its running statistics, and not the batch's.
        dtype: The type to compute in. None means float32, the type of the parameters.
        fuses_attention: Whether attention may use cuDNN's fused kernel.

    Example:
        >>> class Head(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, x, forward_pass):
        ...         return nn.Dense(2, dtype=forward_pass.dtype)(x)
        >>> x, forward_pass = jnp.ones((1, 3)), Pass(dtype=jnp.bfloat16)
        >>> logits, _ = Head().init_with_output(jax.random.key(0), x, forward_pass)
        >>> logits.dtype.name
        'bfloat16'
    """

    training: bool = False
    dropout_rate: float | Array = 0.0
    aux_dropout_rate: float | None = None
    use_running_average: bool = True
    dtype: Any = None
    fuses_attention: bool = False

    @property
    def aux_or_dropout_rate(self) -> float | Array:
        return self.dropout_rate if self.aux_dropout_rate is None else self.aux_dropout_rate


def dropout(
    module: nn.Module, x: Array, rate: float | Array, shape: tuple[int, ...] | None = None
) -> Array:
    """Applies dropout, at a rate that may be a traced value, which Flax's does not allow.

    The random key comes from `module`. If `shape` is given, the mask has that shape and is
    broadcast over `x`.
    """
    if isinstance(rate, int | float) and rate == 0:
        return x
    keep = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, shape or x.shape)
    return jnp.where(keep, x / (1 - rate), 0).astype(x.dtype)


def masked_losses(loss_B: Array, mask_B: Array | None) -> dict[str, Array]:
    """Returns the result of a `loss_fn`, given each example's loss and an optional mask."""
    if mask_B is None:
        count = jnp.asarray(loss_B.size)
    else:
        loss_B, count = loss_B * mask_B, mask_B.sum()
    return {"summed": loss_B.sum(), "n_valid_examples": count, "per_example": loss_B}


def token_losses(
    label_batch: Array,
    logits_batch: Array,
    mask_batch: Array | None = None,
    label_smoothing: float = 0.0,
) -> dict[str, Array]:
    """Returns each token's cross-entropy, as the `loss_fn` of a text model.

    Its `n_valid_examples` counts tokens, not rows.
    """
    label_logit = jnp.take_along_axis(logits_batch, label_batch[..., None], axis=-1)[..., 0]
    smoothed_logit = (1 - label_smoothing) * label_logit + label_smoothing * logits_batch.mean(-1)
    return masked_losses(jax.nn.logsumexp(logits_batch, axis=-1) - smoothed_logit, mask_batch)


def _jit_for_one_call(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Compiles a function that will run only once, with less optimisation on a CPU.

    There, fully optimising a model's initialiser takes many times as long as running it.
    """
    # Inside another trace, JAX allows no compiler options.
    is_nested = isinstance(jnp.negative(0), jax.core.Tracer)
    if is_nested or jax.default_backend() != "cpu":
        return jax.jit(function)
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})


def recording_layers(classes: LayerClasses) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which each Flax layer adds its class to `classes` when it is called."""

    def record(method: Callable[..., Any], arguments: Any, keywords: Any, context: Any) -> Any:
        if context.module.scope is not None and context.method_name != "setup":
            classes.setdefault(context.module.path, type(context.module))
        return method(*arguments, **keywords)

    return nn.intercept_methods(record)


class JaxWorkload(Workload):
    """Serves as the base class of a workload whose model is a Flax module.

    A subclass sets `task` and `output_layer`, and defines `build_model`, `example_inputs` and
    `loss_fn`. docs/writing-a-workload.md has a complete example.

    Args:
        task: The task to train on. The default is the class's own `task`.
        inputs: How the data is read, such as the number of workers and the size of the caches.

    Example:
        >>> import optax
        >>> from algoperf.workloads import registry
        >>> class Linear(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, images, forward_pass):
        ...         return nn.Dense(10, name="head")(images.reshape(len(images), -1))
        >>> class LinearMnist(JaxWorkload):
        ...     task = registry.task_for("mnist")
        ...     output_layer = "head"
        ...
        ...     def build_model(self):
        ...         return Linear()
        ...
        ...     def example_inputs(self):
        ...         return jnp.zeros((1, 28, 28, 1))
        ...
        ...     def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        ...         labels = optax.smooth_labels(nn.one_hot(label_batch, 10), label_smoothing)
        ...         loss = optax.softmax_cross_entropy(logits_batch, labels)
        ...         mask = jnp.ones_like(loss) if mask_batch is None else mask_batch
        ...         loss, count = loss * mask, mask.sum()
        ...         return {"summed": loss.sum(), "n_valid_examples": count, "per_example": loss}
        >>> workload = LinearMnist()
        >>> params, model_state = workload.init_model_fn(jax.random.key(0))
        >>> params["head"]["kernel"].shape, workload.is_output_params("head")
        ((784, 10), True)
    """

    framework = "jax"
    _backend: JaxBackend

    output_layer: ClassVar[str]
    """The top-level key of the last layer's parameters, which `is_output_params` looks for."""

    @abc.abstractmethod
    def build_model(self) -> nn.Module:
        """Returns the Flax module, which will be called with the inputs and a `Pass`."""

    @abc.abstractmethod
    def example_inputs(self) -> spec.Tensor:
        """Returns a batch of inputs for initialising the module. Only its shape and type count."""

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        classes: LayerClasses = {}
        # Under jit the forward pass is only traced, and never run.
        state = dict(_jit_for_one_call(lambda key: self._init_variables(key, classes))(rng))
        params = state.pop("params")
        self._param_shapes = param_utils.jax_param_shapes(params)
        arrays = traverse_util.flatten_dict(params)
        if self._prefers_reference_types and param_utils.reference_knows_jax_paths(arrays):
            self._param_types = param_utils.jax_param_types(self._param_shapes)
        else:
            self._param_types = traverse_util.unflatten_dict(
                {path: param_utils.guess_type(path, classes, p.ndim) for path, p in arrays.items()}
            )
        return params, state or None

    def _init_variables(self, key: Array, classes: LayerClasses) -> Any:
        """Returns a new model's variables, and adds the classes of its layers to `classes`."""
        with recording_layers(classes):
            return self.build_model().init(key, self.example_inputs(), Pass())

    @jax.jit(static_argnums=0)
    def example_metrics(self, params: Any, model_state: Any, batch: Any, rng: Any) -> Any:
        return super().example_metrics(params, model_state, batch, rng)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key == self.output_layer

    def pass_for_mode(self, mode: spec.ForwardPassMode, update_batch_norm: bool) -> Pass:
        """Returns a `Pass` that says whether to train, and batch norm's default statistics."""
        training = mode is spec.ForwardPassMode.TRAIN
        return Pass(training=training, use_running_average=not update_batch_norm)

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: spec.Batch,
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        use_running_average_bn: bool | None = None,
        dropout_rate: float | None = None,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        defaults = self.pass_for_mode(mode, update_batch_norm)
        if use_running_average_bn is None:
            use_running_average_bn = defaults.use_running_average
        rate = self.task.default_dropout_rate if dropout_rate is None else dropout_rate
        forward_pass = Pass(
            training=defaults.training,
            dropout_rate=rate if defaults.training else 0.0,
            aux_dropout_rate=self.aux_dropout_rate if defaults.training else None,
            use_running_average=use_running_average_bn,
            dtype=jnp.bfloat16 if self._backend.options.precision == "bfloat16" else None,
            fuses_attention=self._backend.fuses_attention,
        )
        inputs = self.model_inputs(augmented_and_preprocessed_input_batch)
        variables = {"params": params, **(model_state or {})}
        logits, new_state = self._call_model(variables, inputs, forward_pass, rng)
        logits = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), logits)
        return logits, (new_state if update_batch_norm else model_state) or None

    def _call_model(self, variables: Any, inputs: Any, forward_pass: Pass, rng: Any) -> Any:
        """Returns the model's outputs, and its new variables other than the parameters."""
        return self.build_model().apply(
            variables,
            inputs,
            forward_pass,
            rngs=None if rng is None else {"dropout": rng},
            mutable=[name for name in variables if name != "params"],
        )
