"""Gives an optax transformation the functions and the parameters of its own that it needs."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from algoperf.training.passes.jax import Gradient, Passes


class WithFastWeights(NamedTuple):
    """Holds the state of `optax.lookahead` and its fast weights. The model holds the slow ones."""

    inner_state: Any
    fast: Any


def supplied(rule_at: Callable[[Any], Any]) -> optax.GradientTransformationExtraArgs:
    """Returns a transformation that supplies the needs of `rule_at(rate)`, at each step's rate.

    The rate is None for `init`. The state is that of the rule, with any fast weights.
    """

    def init(params: Any) -> Any:
        # Lookahead accepts plain parameters here, as any rule in a chain with it must, but warns.
        logger = logging.getLogger("absl")
        logger.addFilter(_is_not_about_fast_weights)
        try:
            state = rule_at(None).init(params)
        finally:
            logger.removeFilter(_is_not_about_fast_weights)
        if _find(state, optax.LookaheadState):
            state = WithFastWeights(state, params)

        def next_state() -> Any:
            loss = jnp.zeros(())
            extra = {"value": loss, "grad": params, "value_fn": lambda params, rate=0: loss}
            return update(params, state, params, rate=0.0, **extra)[1]

        return _typed_like(state, jax.eval_shape(next_state))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        rule = optax.with_extra_args_support(rule_at(extra["rate"]))
        if not isinstance(state, WithFastWeights):
            return _update_with_objective(rule, grads, state, params, extra)
        pair = optax.LookaheadParams(state.fast, params)
        updates, inner_state = _update_with_objective(rule, grads, state.inner_state, pair, extra)
        fast = optax.apply_updates(state.fast, updates.fast)
        return updates.slow, WithFastWeights(inner_state, fast)

    return optax.GradientTransformationExtraArgs(init, update)


def gradient(passes: Passes, params: Any, state: Any) -> Gradient:
    """Takes the gradient at the fast weights if there are any, and otherwise at the model's."""
    return passes.backward(state.fast if isinstance(state, WithFastWeights) else params)


def trains_elsewhere(state: Any) -> bool:
    """Returns whether gradients are taken at other weights than those that are evaluated."""
    return bool(_find(state, WithFastWeights | optax.contrib.ScheduleFreeState))


def averaged_params(state: Any, params: Any) -> Any:
    """Returns the parameters, with a schedule-free optimizer's average for those that have one."""
    for rule_state in _find(state, optax.contrib.ScheduleFreeState):

        def average(y: Any, z: Any, rule_state: Any = rule_state) -> Any:
            if isinstance(z, optax.MaskedNode):
                return y
            return optax.contrib.schedule_free_eval_params(rule_state._replace(z=z), y)

        params = jax.tree.map(average, params, rule_state.z)
    return params


def _update_with_objective(
    rule: Any, grads: Any, state: Any, params: Any, extra: dict[str, Any]
) -> tuple[Any, Any]:
    """Calls `update`, with the objective also under the names that Sophia and SAM have for it."""
    objective = extra["value_fn"]
    keywords = extra | {"obj_fn": objective, "grad_fn": lambda p, *_: jax.grad(objective)(p)}
    while True:
        try:
            return rule.update(grads, state, params, **keywords)
        except TypeError as error:
            # Some rules refuse the keywords that they have no use for. So far it was only traced.
            refused = {name for name in keywords if repr(name) in str(error)}
            if not refused or "unexpected keyword" not in str(error).lower():
                raise
            keywords = {name: keywords[name] for name in keywords if name not in refused}


def _typed_like(state: Any, next_state: Any) -> Any:
    """Gives a fresh state the types that a step will, so that the step is compiled only once."""

    def cast(leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
        fresh = jax.typeof(leaf)
        if fresh.shape != like.shape or (fresh.dtype, fresh.weak_type) == (
            like.dtype,
            like.weak_type,
        ):
            return leaf
        if like.weak_type:  # That is the type of a Python number.
            return jnp.full(like.shape, like.dtype.type().item()).at[...].set(leaf)
        return jnp.asarray(leaf, like.dtype)

    structure: Any = jax.tree.structure(state)
    is_alike = structure == jax.tree.structure(next_state)
    return jax.tree.map(cast, state, next_state) if is_alike else state


def _find(state: Any, cls: Any) -> list[Any]:
    """Returns the outermost nodes of a state that are instances of a class."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, cls))
    return [node for node in nodes if isinstance(node, cls)]


def _is_not_about_fast_weights(record: logging.LogRecord) -> bool:
    return "no attribute `fast`" not in str(record.msg)
