"""Takes the train step of the PyTorch algorithms, with any optimizer."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from algoperf import spec
from algoperf.training import harness
from algoperf.training.passes.pytorch import Passes, gradients
from algoperf.training.step import logs

# This is called with the loss after each backward pass. It clips and measures the gradient.
FinishGradient: TypeAlias = Callable[[Tensor], None]

_LOGGED_GROUPS = 4


def optimizer_state(
    optimizer: torch.optim.Optimizer,
    schedule: Callable[[int], float] | None,
    gradient: Callable[[Passes], Tensor] | None = None,
) -> spec.OptimizerState:
    """Builds the state that this module's `update_params` needs.

    Args:
        optimizer: Any optimizer of the model's parameters.
        schedule: A function from the step to the learning rate, or None to leave the optimizer's
            rate alone. A parameter group's `lr_factor`, if it has one, multiplies the rate.
        gradient: A function to call in place of `Passes.backward`, for an algorithm that needs
            other passes. It must set each `.grad` and return the loss.
    """
    for group in optimizer.param_groups:
        if group.get("fused") and group["params"][0].device.type == "xla":
            group["fused"] = False  # XLA has no fused optimizer kernels, and fuses by itself.
    state = {"optimizer": optimizer, "schedule": schedule}
    return state | {"gradient": gradient} if gradient else state


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: spec.Batch,
    optimizer_state: spec.OptimizerState,
    global_step: int,
    rng: spec.RandomState,
    **_: Any,
) -> spec.UpdateReturn:
    """Takes one step, and returns (optimizer_state, model, model_state).

    It logs the loss, the gradient's norm and the learning rate. It does so at each step up to 100,
    and then every 500 steps. The flag --log_every_steps changes that.

    Args:
        workload: The problem to train on.
        current_param_container: The model, which is updated in place.
        model_state: The model's state besides its parameters.
        hyperparameters: The trial's values. The step reads `label_smoothing`, `dropout_rate` and
            `grad_clip`, each of which is optional.
        batch: This rank's share of the step's batch.
        optimizer_state: The result of this module's `optimizer_state`.
        global_step: The number of steps taken so far.
        rng: The step's random key.
        **_: The harness's other arguments, which are ignored.
    """
    model = current_param_container
    passes = Passes(workload, model, model_state, hyperparameters, batch, rng, global_step)

    def advance(finish_gradient: FinishGradient) -> None:
        finish_gradient(optimizer_state.get("gradient", Passes.backward)(passes))
        optimizer_state["optimizer"].step()

    return take_step(passes, optimizer_state, advance)


def take_step(
    passes: Passes, optimizer_state: spec.OptimizerState, advance: Callable[[FinishGradient], None]
) -> spec.UpdateReturn:
    """Sets the learning rate, calls `advance` to update the parameters, and logs the step."""
    workload, model, global_step = passes.workload, passes.model, passes.global_step
    if schedule := optimizer_state["schedule"]:
        for group in optimizer_state["optimizer"].param_groups:
            group["lr"] = schedule(global_step) * group.get("lr_factor", 1)
    logger = workload.metrics_logger
    is_due = logger is not None and logs.is_logged(
        global_step, global_step <= 100 or global_step % 500 == 0
    )
    # On XLA every step computes the norms. A step with extra results would be compiled separately.
    on_xla = harness.options().device == "xla"
    computes_all_norms = (on_xla or is_due) and harness.options().log_norms
    named_params = dict(model.named_parameters()) if computes_all_norms else {}
    before = [p.detach().clone() for p in named_params.values()]
    rates = _learning_rates(optimizer_state["optimizer"].param_groups)

    metrics: dict[str, Tensor] = {}

    def finish_gradient(loss: Tensor) -> None:
        if (clip := getattr(passes.hyperparameters, "grad_clip", None)) is not None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        # Of several passes, the first is logged.
        if (is_due or harness.keeps_steps(logger)) and not metrics:
            metrics.update(loss=loss, grad_norm=get_total_norm(gradients(model)))
            if computes_all_norms:
                grads = ((name, p.grad) for name, p in named_params.items() if p.grad is not None)
                metrics.update(logs.norms("grad_norm", grads, get_total_norm))

    advance(finish_gradient)
    if computes_all_norms:
        after = [p.detach() for p in named_params.values()]
        for name, tensors in (
            ("update_norm", torch._foreach_sub(after, before)),
            ("param_norm", after),
        ):
            metrics[name] = get_total_norm(tensors)
            metrics |= logs.norms(name, zip(named_params, tensors, strict=True), get_total_norm)
    if on_xla:
        optimizer_state["metrics"] = metrics
        if is_due:
            harness.flush()
    if "loss" in metrics:
        logs.log(logger, metrics | rates, global_step, is_due)
    return optimizer_state, model, passes.model_state


def _learning_rates(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the first parameter group's rate, and those of the next few under their numbers."""
    return {
        f"learning_rate/group_{number}" if number else "learning_rate": group["lr"]
        for number, group in enumerate(groups[:_LOGGED_GROUPS])
        if group.get("lr") is not None
    }
