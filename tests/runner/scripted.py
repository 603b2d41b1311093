"""Defines a workload and a submission that spend the time and get the scores that a test sets."""

import itertools
from dataclasses import dataclass, field

import torch

from algoperf import spec
from algoperf.backends.monitors.base import Compilation


@dataclass
class Script:
    """Says how long each call takes on the fake clock, and what each eval returns."""

    now: float = 1000.0
    setup_sec: float = 7
    select_sec: float = 0.25
    update_sec: float = 0.75
    prepare_sec: float = 0
    eval_sec: float = 1  # For each of the three splits.
    validation: dict = field(default_factory=dict)  # The error by step; otherwise 0.9.
    test: dict = field(default_factory=dict)
    others: dict = field(default_factory=dict)  # More metrics, of every split and step.
    on_update: object = None
    on_eval: object = None
    on_prepare: object = None
    calls: list = field(default_factory=list)
    compilations: list = field(default_factory=list)

    def compile(self, program, seconds):
        self.now += seconds
        self.compilations.append(Compilation(program, seconds))

    def take_compilations(self):
        compilations, self.compilations = self.compilations, []
        return compilations


script = Script()


class Scripted(spec.Workload):
    """Is a workload without a task, whose evals follow the script."""

    target_metric_name = "error"
    validation_target_value = test_target_value = 0.5
    loss_type = spec.LossType.MEAN_SQUARED_ERROR
    num_eval_train_examples = num_validation_examples = num_test_examples = eval_batch_size = 4
    eval_period_time_sec = 5

    @property
    def max_allowed_runtime_sec(self):
        return 20

    def init_model_fn(self, rng):
        script.now += script.setup_sec
        self._param_shapes = self._param_types = {}
        return torch.nn.Linear(1, 1), "initial"

    def has_reached_validation_target(self, eval_result):
        return eval_result["validation/error"] < self.validation_target_value

    def has_reached_test_target(self, eval_result):
        return eval_result["test/error"] < self.test_target_value

    def _build_input_queue(self, data_rng, split, data_dir, global_batch_size):
        return ({"inputs": number} for number in itertools.count())

    def _eval_model_on_split(self, split, count, batch_size, params, state, rng, data_dir, step):
        script.now += script.eval_sec
        script.calls.append((split, step, state))
        if script.on_eval:
            script.on_eval(step)
        return {"error": getattr(script, split, {}).get(step, 0.9), **script.others}

    model_fn = loss_fn = is_output_params = None


def get_batch_size(workload_name):
    return 4


def init_optimizer_state(workload, params, model_state, hyperparameters, rng, /):
    assert workload.metrics_logger is None
    return {}


def data_selection(workload, queue, state, params, model_state, hyperparameters, step, rng, /):
    script.now += script.select_sec
    return next(queue)


def update_params(*, train_state, **arguments):
    script.now += script.update_sec
    if script.on_update:
        script.on_update(train_state=train_state, **arguments)
    return arguments["optimizer_state"], arguments["current_param_container"], "updated"


def prepare_for_eval(*, optimizer_state, current_param_container, global_step, **_):
    script.now += script.prepare_sec
    if script.on_prepare:
        script.on_prepare()
    return optimizer_state, current_param_container, f"prepared at {global_step}"
