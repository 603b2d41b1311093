"""Moves the learning rate of wrapped PyTorch optimizers, by a function or by schedulers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from algoperf import spec
from algoperf.training import common
from algoperf.training.harness import UsageError
from algoperf.training.wrapping import arguments


def from_option(
    schedule: Callable[..., Any], optimizers: list[Any], offers: arguments.Offers
) -> tuple[Callable[[int], float] | None, list[Any]]:
    """Returns what `wrap`'s option stands for: a function of the step, or else schedulers.

    The function gives the rate of the first parameter group. The others keep their ratio to it.
    """

    def build(optimizer: Any) -> Any:
        return arguments.build_schedule(schedule, {"optimizer": lambda: optimizer, **offers})

    result = build(optimizers[0])
    if hasattr(result, "step"):
        return None, [result, *map(build, optimizers[1:])]
    arguments.check_schedule(result, ["optimizer", *offers])
    groups = _groups_with_rates(optimizers)
    first_rate = float(groups[0]["lr"])
    for group in groups:
        group["lr_factor"] = float(group["lr"]) / first_rate if first_rate else 1
    return lambda step: float(result(step)), []


def from_hyperparameters(
    optimizers: list[Any], workload: spec.Workload, h: spec.Hyperparameters
) -> Callable[[int], float] | None:
    """Returns a warm-up and cosine decay of each group's rate, if there is a `warmup_factor`."""
    if (warmup_factor := getattr(h, "warmup_factor", None)) is None:
        return None
    for group in _groups_with_rates(optimizers):
        group["lr_factor"] = group["lr"]
    return common.warmup_cosine(1.0, warmup_factor, workload.step_hint)


def step_schedulers(
    schedulers: list[Any], workload: spec.Workload, eval_results: list[Any], global_step: int
) -> None:
    """Moves each scheduler on to this step. ReduceLROnPlateau moves only after an eval."""
    for scheduler in schedulers if global_step else []:
        if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            # A trial may outlast the step hint, and OneCycleLR raises an error past its end.
            if global_step < getattr(scheduler, "total_steps", math.inf):
                scheduler.step()
        elif eval_results and eval_results[-1][0] == global_step:
            metrics = eval_results[-1][1]
            target = metrics[f"validation/{workload.target_metric_name}"]
            loss = metrics.get("validation/loss", target)
            scheduler.step(loss if scheduler.mode == "min" else target)


def _groups_with_rates(optimizers: list[Any]) -> list[dict[str, Any]]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if any(group.get("lr") is None for group in groups):
        raise UsageError(
            "A parameter group of the optimizer has no `lr` to schedule. Give it one, or drop the "
            "hyperparameter warmup_factor and wrap's option schedule."
        )
    return groups
