"""What all JAX workloads share."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf import param_utils, spec
from algoperf.backends.jax import JaxBackend
from algoperf.workloads.base import Workload


@dataclass(frozen=True, kw_only=True)
class Pass:
    """How a model is to run this time. Models are called with (inputs, pass)."""

    training: bool = False
    dropout_rate: float | Array = 0.0  # 0 outside training. It may be a traced value.
    aux_dropout_rate: float | None = None  # The second rate of v0.5, in training.
    use_running_average: bool = True
    dtype: Any = None  # Of the arithmetic, where that is not the parameters' float32.
    fuses_attention: bool = False  # Whether attention may use cuDNN's kernel.

    @property
    def aux_or_dropout_rate(self) -> float | Array:
        return self.dropout_rate if self.aux_dropout_rate is None else self.aux_dropout_rate


def dropout(
    module: nn.Module, x: Array, rate: float | Array, shape: tuple[int, ...] | None = None
) -> Array:
    """Unlike Flax's, it takes a traced rate. The draws have `shape`, and are broadcast."""
    if isinstance(rate, int | float) and rate == 0:
        return x
    keep = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, shape or x.shape)
    return jnp.where(keep, x / (1 - rate), 0).astype(x.dtype)


def masked_losses(loss_B: Array, mask_B: Array | None) -> dict[str, Array]:
    """What `loss_fn` returns."""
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
    """The `loss_fn` of a model of text: cross-entropy, which counts tokens and not rows."""
    label_logit = jnp.take_along_axis(logits_batch, label_batch[..., None], axis=-1)[..., 0]
    smoothed_logit = (1 - label_smoothing) * label_logit + label_smoothing * logits_batch.mean(-1)
    return masked_losses(jax.nn.logsumexp(logits_batch, axis=-1) - smoothed_logit, mask_batch)


def _jit_for_one_call(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """On a CPU, optimising a model's initialiser in full takes many times as long as running it."""
    is_nested = isinstance(jnp.negative(0), jax.core.Tracer)  # Where JAX allows no options.
    if is_nested or jax.default_backend() != "cpu":
        return jax.jit(function)
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 1})


class JaxWorkload(Workload):
    framework = "jax"
    _backend: JaxBackend
    output_layer: ClassVar[str]  # Its top-level key in the parameters.

    @abc.abstractmethod
    def build_model(self) -> nn.Module: ...

    @abc.abstractmethod
    def example_inputs(self) -> spec.Tensor:
        """A batch of inputs from which the model can learn its shapes."""

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        model = self.build_model()
        # Under jit the forward pass is only traced, and never run.
        init = _jit_for_one_call(lambda key: model.init(key, self.example_inputs(), Pass()))
        state = dict(init(rng))
        params = state.pop("params")
        self._param_shapes = param_utils.jax_param_shapes(params)
        self._param_types = param_utils.jax_param_types(self._param_shapes)
        return params, state or None

    @jax.jit(static_argnums=0)
    def example_metrics(self, params: Any, model_state: Any, batch: Any, rng: Any) -> Any:
        return super().example_metrics(params, model_state, batch, rng)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key == self.output_layer

    def pass_for_mode(self, mode: spec.ForwardPassMode, update_batch_norm: bool) -> Pass:
        """Whether it trains, and which statistics it uses unless the caller says."""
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
        logits, new_state = self.build_model().apply(
            {"params": params, **(model_state or {})},
            self.model_inputs(augmented_and_preprocessed_input_batch),
            forward_pass,
            rngs=None if rng is None else {"dropout": rng},
            mutable=list(model_state or {}),
        )
        logits = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), logits)
        return logits, (new_state if update_batch_norm else model_state) or None
