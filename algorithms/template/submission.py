"""Shows the functions of a submission, for you to copy and fill in.

`algoperf.spec` describes every argument, and docs/submissions.md has a complete example. Use only
the workload's public members, such as `model_fn`, `loss_fn`, `param_shapes`, `model_params_types`
and `step_hint`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from algoperf import spec


def get_batch_size(workload_name: str) -> int:
    """Returns the batch size over all devices. Raise ValueError for a name that you do not know."""
    raise NotImplementedError("Fill in get_batch_size.")


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    """Returns the optimizer's state. It is called once for each trial, off the clock.

    Under self-tuning, `hyperparameters` is None.
    """
    raise NotImplementedError("Fill in init_optimizer_state.")


def data_selection(
    workload: spec.Workload,
    input_queue: Iterator[spec.Batch],
    optimizer_state: spec.OptimizerState,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    global_step: int,
    rng: spec.RandomState,
) -> spec.Batch:
    """Returns the batch for this step. You may draw any number of batches from the queue."""
    return next(input_queue)


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    current_params_types: spec.ParameterTypeTree,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: spec.Batch,
    loss_type: spec.LossType,
    optimizer_state: spec.OptimizerState,
    eval_results: spec.EvalResults,
    global_step: int,
    rng: spec.RandomState,
    train_state: Mapping[str, Any] | None = None,
) -> spec.UpdateReturn:
    """Takes one training step, and returns (optimizer_state, params, model_state)."""
    raise NotImplementedError("Fill in update_params.")


def prepare_for_eval(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    current_params_types: spec.ParameterTypeTree,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    loss_type: spec.LossType,
    optimizer_state: spec.OptimizerState,
    eval_results: spec.EvalResults,
    global_step: int,
    rng: spec.RandomState,
) -> spec.UpdateReturn:
    """Returns what is evaluated, and then trained on. It is optional, and runs on the clock."""
    return optimizer_state, current_param_container, model_state
