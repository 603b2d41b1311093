"""Builds a whole submission around one or several PyTorch optimizers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import torch

from algoperf import spec
from algoperf.training import common
from algoperf.training.batch_norm import keep_latest
from algoperf.training.batch_norm import pytorch as batch_norm
from algoperf.training.harness import UsageError
from algoperf.training.needs import pytorch as needs
from algoperf.training.passes.pytorch import Passes, ranks
from algoperf.training.schedules import pytorch as schedules
from algoperf.training.step.pytorch import optimizer_state, take_step
from algoperf.training.wrapping import arguments


class SeveralOptimizers:
    """Steps several optimizers as one, in order. Only the first gets a closure."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.optimizers = optimizers

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, *closure: Callable[[], torch.Tensor]) -> None:
        first, *others = self.optimizers
        first.step(*closure)
        for optimizer in others:
            optimizer.step()


def wrap(
    make_optimizer: Callable[..., Any],
    *,
    schedule: Callable[..., Any] | None = None,
    closure: Literal["all_passes", "later_passes"] | None = None,
    create_graph: bool | None = None,
    refresh_batch_norm: bool | None = None,
) -> common.Wrapped:
    """Builds a whole submission around an optimizer. Name the result `submission`.

    Without a schedule or a scheduler, the hyperparameter `warmup_factor` makes each group's
    learning rate the peak of a warm-up and a cosine decay over the step hint. Without that too, the
    rate is left alone. The last three options are needed only where `wrap` cannot tell by itself.

    Args:
        make_optimizer: A function that returns an optimizer, or a list of optimizers and
            schedulers. Its arguments ask by name for any of `params`, `h` (the hyperparameters),
            `model`, `named_parameters`, `param_types`, `hidden_matrices`, `other_params`,
            `workload` and `step_hint`. Under other names, the first two get `params` and `h`.
        schedule: A function from the step to the learning rate, or one that builds such a function
            or an LRScheduler. It may ask by name for the same values, and for `optimizer`.
        closure: "all_passes" if the closure of `step` is to compute every gradient, or
            "later_passes" if the first gradient must be there before `step`, as for SAM.
        create_graph: Whether the optimizer differentiates the gradient, as AdaHessian does.
        refresh_batch_norm: Whether to measure batch norm's statistics anew before each eval. By
            default that is done for schedule-free optimizers, and any that has a method `eval`.

    >>> submission = wrap(lambda params, h: torch.optim.RAdam(params, h.learning_rate))
    >>> submission.get_batch_size("ogbg")
    512
    """
    if not callable(make_optimizer):
        raise UsageError(
            f"wrap() needs a function that makes the optimizer, but got {make_optimizer!r:.80}."
        )
    if closure not in (None, *needs.CLOSURES):
        raise UsageError(f'wrap\'s closure is {closure!r}. Use "all_passes" or "later_passes".')
    options = {"closure": closure, "create_graph": create_graph}

    def init_optimizer_state(
        workload: spec.Workload, model: Any, model_state: Any, h: spec.Hyperparameters, rng: Any
    ) -> spec.OptimizerState:
        offers = _model_offers(workload, model) | arguments.trial_offers(workload, h)
        result = arguments.call_by_name(make_optimizer, offers, ("params", "h"), at_least=1)
        optimizers, schedulers = _optimizers_and_schedulers(result)
        rate_at = None
        if schedule is not None:
            rate_at, more_schedulers = schedules.from_option(schedule, optimizers, offers)
            schedulers += more_schedulers
        elif not schedulers:
            rate_at = schedules.from_hyperparameters(optimizers, workload, h)
        optimizer: Any = SeveralOptimizers(optimizers) if optimizers[1:] else optimizers[0]
        state = optimizer_state(optimizer, rate_at) | _needs_in_signatures(optimizers)
        state |= {name: value for name, value in options.items() if value is not None}
        refreshes = _trains_elsewhere(state) if refresh_batch_norm is None else refresh_batch_norm
        if refreshes and batch_norm.batch_norms(model):
            state["batches"] = []
        return state | {"schedulers": schedulers} if schedulers else state

    def update(
        workload: spec.Workload,
        current_param_container: Any,
        model_state: Any,
        hyperparameters: spec.Hyperparameters,
        batch: spec.Batch,
        optimizer_state: Any,
        global_step: int,
        rng: spec.RandomState,
        **others: Any,
    ) -> spec.UpdateReturn:
        state, model = optimizer_state, current_param_container
        _set_mode(state, "train")
        if schedulers := state.get("schedulers"):
            schedules.step_schedulers(schedulers, workload, others["eval_results"], global_step)
        if "batches" in state:
            state["batches"] = keep_latest(state["batches"], batch, ranks()[1])
        passes = Passes(workload, model, model_state, hyperparameters, batch, rng, global_step)
        return take_step(passes, state, functools.partial(needs.advance, passes, state))

    return common.Wrapped(init_optimizer_state, update, _prepare_for_eval)


def _prepare_for_eval(
    workload: spec.Workload,
    current_param_container: Any,
    model_state: Any,
    hyperparameters: spec.Hyperparameters,
    optimizer_state: Any,
    global_step: int,
    rng: spec.RandomState,
    **_: Any,
) -> spec.UpdateReturn:
    """Swaps in the weights to evaluate, and gives them batch statistics of their own."""
    model = current_param_container
    _set_mode(optimizer_state, "eval")
    if batches := optimizer_state.get("batches"):
        passes_over = functools.partial(Passes, workload, model, model_state, hyperparameters)
        batch_norm.refresh([passes_over(batch, rng, global_step) for batch in batches])
    return optimizer_state, model, model_state


def _model_offers(workload: spec.Workload, model: Any) -> dict[str, Callable[[], Any]]:
    """Returns what the user's functions may ask to know of the model."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        model = model.module

    def is_hidden_matrix(name: str, param: torch.Tensor) -> bool:
        has_type = workload.model_params_types.get(name) is spec.ParameterType.EMBEDDING
        layer = model.get_submodule(name.rpartition(".")[0])
        is_table = isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)
        is_embedding = has_type or is_table or "embed" in name
        return param.ndim == 2 and not is_embedding and not workload.is_output_params(name)

    def params_where(is_hidden: bool) -> list[torch.Tensor]:
        return [p for name, p in model.named_parameters() if is_hidden_matrix(name, p) == is_hidden]

    return {
        "params": lambda: list(model.parameters()),
        "model": lambda: model,
        "named_parameters": lambda: list(model.named_parameters()),
        "param_types": lambda: workload.model_params_types,
        "hidden_matrices": lambda: params_where(is_hidden=True),
        "other_params": lambda: params_where(is_hidden=False),
    }


def _optimizers_and_schedulers(result: Any) -> tuple[list[Any], list[Any]]:
    """Sorts what the user's function has returned."""
    items = list(result) if isinstance(result, list | tuple) else [result]
    optimizers = [item for item in items if hasattr(item, "param_groups")]
    if not optimizers or not all(hasattr(item, "step") for item in items):
        raise UsageError(
            f"The function given to wrap() returned {result!r:.80}. It must return an optimizer, "
            "or a flat list of optimizers and schedulers."
        )
    return optimizers, [item for item in items if not hasattr(item, "param_groups")]


def _needs_in_signatures(optimizers: list[Any]) -> dict[str, bool]:
    """Returns the keys of `needs` that the signatures of the methods `step` give away."""
    # A scheduler replaces `step` by a function whose signature still has `self`.
    names = {argument.name for argument in arguments.required_arguments(optimizers[0].step)}
    state = {"takes_closure": bool(names - {"self"})}
    # One that could be handed a Hessian estimates it otherwise, though maybe not in the first step.
    if any("hessian" in inspect.signature(optimizer.step).parameters for optimizer in optimizers):
        state["create_graph"] = True
    return state


def _optimizers(state: spec.OptimizerState) -> list[Any]:
    optimizer = state["optimizer"]
    return optimizer.optimizers if isinstance(optimizer, SeveralOptimizers) else [optimizer]


def _set_mode(state: spec.OptimizerState, mode: str) -> None:
    """Calls each optimizer's `train` or `eval`, by which a schedule-free one swaps weights."""
    for optimizer in _optimizers(state):
        if callable(switch := getattr(optimizer, mode, None)):
            try:
                switch()
            except AttributeError as error:  # A wrapper may pass it on to one that has no modes.
                if error.name not in ("train", "eval"):
                    raise


def _trains_elsewhere(state: spec.OptimizerState) -> bool:
    """Returns whether gradients seem to be taken at other weights than those that are evaluated."""
    return any(
        hasattr(optimizer, "eval") or "ScheduleFree" in type(optimizer).__name__
        for optimizer in _optimizers(state)
    )
