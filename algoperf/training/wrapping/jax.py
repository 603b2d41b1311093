"""Builds a whole submission around an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.jax_sharding_utils import replicate
from algoperf.training import common
from algoperf.training.batch_norm import jax as batch_norm
from algoperf.training.batch_norm import keep_latest
from algoperf.training.harness import UsageError
from algoperf.training.needs import jax as needs
from algoperf.training.step.jax import optimizer_state, update_params
from algoperf.training.wrapping import arguments


class LatestBatches(NamedTuple):
    """Holds the batches from which batch norm's statistics are measured before an eval."""

    batches: list[spec.Batch]


def wrap(
    transformation: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
    *,
    schedule: Callable[..., Any] | None = None,
    eval_params: Callable[[Any, Any], Any] | None = None,
) -> common.Wrapped:
    """Builds a whole submission around an optax optimizer. Name the result `submission`.

    Its `update` gets the keywords `value`, `grad`, `value_fn`, `obj_fn` and `grad_fn`, if it takes
    any. Lookahead is evaluated at its slow weights, and a schedule-free optimizer at its average.

    Args:
        transformation: The optimizer, or a function that returns it. The function's arguments ask
            by name for any of `rate`, `h` (the hyperparameters), `params`, `param_types`,
            `is_hidden_matrix`, `workload` and `step_hint`. Under other names, the first two get
            `rate` and `h`. `rate` is the hyperparameter `learning_rate`. If there is also a
            `warmup_factor`, it is a schedule: a warm-up, and a cosine decay over the step hint.
        schedule: A function from the step to the learning rate, to be passed as `rate`. It may
            also ask for `h`, `workload` and `step_hint`, or build the schedule from those alone.
        eval_params: A function from the optimizer's state and the parameters to the parameters
            to evaluate. Training goes on from the original ones.

    >>> submission = wrap(lambda rate, h: optax.lion(rate, weight_decay=h.weight_decay))
    >>> submission.get_batch_size("ogbg")
    512
    """

    def init_optimizer_state(
        workload: spec.Workload, params: Any, model_state: Any, h: spec.Hyperparameters, rng: Any
    ) -> spec.OptimizerState:
        rule_at, rate_at, rate = _build_rule(transformation, schedule, workload, params, h)
        rule = needs.supplied(rule_at)
        pair = optimizer_state(
            workload, params, h, rule, rate_at, needs.gradient, applies_rate=True, logged_rate=rate
        )
        has_batch_norm = "batch_stats" in (model_state or {})
        if has_batch_norm and (eval_params or needs.trains_elsewhere(pair[0])):
            return *pair, LatestBatches([])
        return pair

    # After the usual pair, the optimizer state may hold the `LatestBatches`. From an eval until the
    # next step, it may also end with the parameters to train on.
    def update(
        optimizer_state: Any, current_param_container: Any, **others: Any
    ) -> spec.UpdateReturn:
        pair, batches, params = _unpack(optimizer_state, current_param_container)
        pair, params, model_state = update_params(
            optimizer_state=pair, current_param_container=params, **others
        )
        if batches is not None:
            pair = (*pair, LatestBatches(keep_latest(batches, others["batch"])))
        return pair, params, model_state

    def prepare_for_eval(
        workload: spec.Workload,
        current_param_container: Any,
        model_state: Any,
        hyperparameters: spec.Hyperparameters,
        optimizer_state: Any,
        rng: spec.RandomState,
        **_: Any,
    ) -> spec.UpdateReturn:
        (state, _), batches, params = _unpack(optimizer_state, current_param_container)
        judged = (eval_params or needs.averaged_params)(state, params)
        if judged is not params:
            optimizer_state = (*optimizer_state, params)
        if batches:
            model_state = replicate(
                batch_norm.refreshed(workload, judged, model_state, hyperparameters, batches, rng)
            )
        return optimizer_state, judged, model_state

    return common.Wrapped(init_optimizer_state, update, prepare_for_eval)


def _unpack(optimizer_state: Any, params: Any) -> tuple[Any, list[spec.Batch] | None, Any]:
    """Returns the pair that `update_params` takes, the latest batches, and the trained weights."""
    state, step, *extras = optimizer_state
    batches = extras.pop(0).batches if extras and isinstance(extras[0], LatestBatches) else None
    return (state, step), batches, extras[0] if extras else params


def _build_rule(
    transformation: Any,
    schedule: Callable[..., Any] | None,
    workload: spec.Workload,
    params: Any,
    h: spec.Hyperparameters,
) -> tuple[Callable[[Any], Any], Callable[[int], float], Callable[[int], Any]]:
    """Returns a function from a step's rate to the optimizer, and one from the step to that rate.

    The rate matters only for a schedule in plain Python, which has to be computed on the host.
    Any other is compiled into the optimizer. The third result gives the rate to log, in any case.
    """
    offers = arguments.trial_offers(workload, h) | {
        "params": lambda: params,
        "param_types": lambda: workload.model_params_types,
        "is_hidden_matrix": lambda: _is_hidden_matrix(workload, params),
    }
    make = functools.partial(_make_optimizer, transformation, offers)
    if schedule is None:
        default_rate = functools.cache(lambda: _default_rate(workload, h))
        rule = make(default_rate)
        rate = default_rate() if default_rate.cache_info().misses else None
        return (
            lambda rate: rule,
            lambda step: 0,
            jax.jit(rate) if callable(rate) else lambda _: rate,
        )
    rate_at = arguments.build_schedule(schedule, offers)
    arguments.check_schedule(rate_at, offers)
    offer = functools.cache(lambda: rate_at)  # The cache shows whether the rate was asked for.
    rule = make(offer)
    if not offer.cache_info().misses:
        raise UsageError(
            "wrap() has a schedule, but the optimizer would not get it. Pass a function with the "
            "argument `rate`, such as `lambda rate: optax.adam(rate)`."
        )
    try:
        jax.eval_shape(rate_at, jnp.int32(0))
    except (TypeError, IndexError):  # It cannot be traced.

        def rule_at(rate: Any) -> Any:
            def constant(count: Any) -> Any:
                return rate_at(0) if rate is None else rate

            return make(lambda: constant)

        return rule_at, rate_at, rate_at
    return lambda rate: rule, lambda step: 0, jax.jit(rate_at)


def _make_optimizer(transformation: Any, offers: arguments.Offers, rate: Callable[[], Any]) -> Any:
    rule = transformation
    if callable(transformation):
        # The second argument of optax's own functions is never meant for the hyperparameters.
        module = str(getattr(transformation, "func", transformation).__module__)
        is_from_optax = module.partition(".")[0] == "optax"
        if is_from_optax and arguments.required_arguments(transformation) and rate() is None:
            raise UsageError(
                "The optimizer given to wrap() needs a learning rate. Add the hyperparameter "
                "learning_rate, or pass a schedule."
            )
        offers, at_least = {"rate": rate, **offers}, 1 if is_from_optax else 2
        rule = arguments.call_by_name(transformation, offers, ("rate", "h"), at_least)
    if not (hasattr(rule, "init") and hasattr(rule, "update")):
        raise UsageError(
            f"wrap() needs an optax transformation, but got {rule!r:.80}. To use several, combine "
            "them with optax.chain or optax.partition."
        )
    return rule


def _default_rate(workload: spec.Workload, h: spec.Hyperparameters) -> Any:
    """Returns the rate that the hyperparameters ask for: a schedule, a constant, or None."""
    peak, warmup_factor = getattr(h, "learning_rate", None), getattr(h, "warmup_factor", None)
    if peak is None or warmup_factor is None:
        return peak
    warmup = int(warmup_factor * workload.step_hint)
    return optax.warmup_cosine_decay_schedule(0, peak, warmup, max(workload.step_hint, warmup + 1))


def _is_hidden_matrix(workload: spec.Workload, params: Any) -> Any:
    """Returns a tree that is true for each matrix that is no embedding and not in the head."""

    def is_hidden(path: Any, param: Any) -> bool:
        is_embedding = "embed" in jax.tree_util.keystr(path).lower()
        return param.ndim == 2 and not is_embedding and not workload.is_output_params(path[0].key)

    return jax.tree.map_with_path(is_hidden, params)
