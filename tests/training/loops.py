"""Trains a small model in this process: through a wrapped submission, or in a bare loop."""

import contextlib
import functools

import numpy as np
import sklearn.datasets

from algoperf import spec
from algoperf.hyperparameters import make_hyperparameters
from tests import support


class Problem:
    """Holds a real workload, its fresh model, and one batch on which every step trains."""

    def __init__(self, framework, name="digits", batch=None, **overrides):
        overrides = overrides or {"hidden_widths": [16]}
        self.workload = support.make_workload(name, framework, **overrides)
        self.rng = support.to_framework(support.key(1), "jax") if framework == "jax" else [1, 2]
        self.params, self.model_state = self.workload.init_model_fn(self.rng)
        self.batch = {
            k: support.to_framework(v, framework) for k, v in (batch or _digits()).items()
        }
        if framework == "jax":
            from algoperf.jax_sharding_utils import replicate

            self.params, self.model_state = replicate((self.params, self.model_state))

    def loss(self, params=None, mode=spec.ForwardPassMode.TRAIN):
        params, training = params or self.params, mode is spec.ForwardPassMode.TRAIN
        arguments = params, self.batch, self.model_state, mode, self.rng, training
        losses = self.workload.loss_fn(self.batch["targets"], self.workload.model_fn(*arguments)[0])
        return losses["summed"] / losses["n_valid_examples"]

    def eval_loss(self, params=None):
        return float(self.loss(params, spec.ForwardPassMode.EVAL))

    def begin(self, submission, **point):
        self.submission, self.step, self.eval_results = submission, 0, []
        self.point = make_hyperparameters(point) if point else None
        arguments = self.workload, self.params, self.model_state, self.point, self.rng
        self.state = submission.init_optimizer_state(*arguments)
        return self

    def train(self, steps):
        for _ in range(steps):
            self._call(self.submission.update_params, batch=self.batch)
            self.step += 1
        return self

    def evaluate(self):
        self._call(self.submission.prepare_for_eval)
        return self.eval_loss()

    def _call(self, function, **arguments):
        self.state, self.params, self.model_state = function(
            workload=self.workload,
            current_param_container=self.params,
            model_state=self.model_state,
            hyperparameters=self.point,
            optimizer_state=self.state,
            eval_results=self.eval_results,
            global_step=self.step,
            rng=self.rng,
            **arguments,
        )


@functools.cache
def _digits():
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    inputs = (images[:64].reshape(-1, 8, 8, 1) / 8 - 0.6).astype(np.float32)
    return {"inputs": inputs, "targets": labels[:64]}


def bare_pytorch(problem, optimizer, steps, closure=None, create_graph=False):
    """Trains as an optimizer's manual would, and returns the final loss."""
    import torch

    @torch.enable_grad()
    def backward():
        problem.params.zero_grad()
        loss = problem.loss()
        loss.backward(create_graph=create_graph)
        return loss

    with contextlib.suppress(AttributeError):
        optimizer.train()
    for _ in range(steps):
        if closure != "all_passes":
            backward()
        optimizer.step(*[backward] if closure else [])
    with contextlib.suppress(AttributeError):
        optimizer.eval()
    return problem.eval_loss()


def bare_optax(problem, rule, steps, keywords=(), has_pair=False):
    """Trains as optax's manual would, and returns the final loss."""
    import jax
    import optax

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(problem.loss)(params.fast if has_pair else params)
        extra = {"value": value, "grad": grad, "value_fn": problem.loss, "obj_fn": problem.loss}
        extra["grad_fn"] = lambda params, _: jax.grad(problem.loss)(params)
        updates, state = rule.update(grad, state, params, **{key: extra[key] for key in keywords})
        return optax.apply_updates(params, updates), state

    params = optax.LookaheadParams.init_synced(problem.params) if has_pair else problem.params
    state = rule.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    if isinstance(state, optax.contrib.ScheduleFreeState):
        params = optax.contrib.schedule_free_eval_params(state, params)
    return problem.eval_loss(params.slow if has_pair else params)


@contextlib.contextmanager
def jax_compiles():
    """Yields a list that gains an item for each program that JAX prepares for the compiler."""
    import jax

    programs = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            programs.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield programs
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
