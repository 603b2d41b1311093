"""Compares every algorithm, in both frameworks, with its update rule in NumPy."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from algoperf import spec
from algoperf.algorithms import BUILT_IN
from algoperf.hyperparameters import make_hyperparameters, unread_names
from algoperf.runner.loading.submission import Submission
from algoperf.training import shampoo
from tests.support import key, to_framework, to_numpy
from tests.training import rules

pytestmark = pytest.mark.usefixtures("quick_compiles")

STEPS = 20
SHAPES = {"kernel": (6, 5), "conv": (2, 2, 1, 3), "bias": (7,), "embedding": (4, 3), "zero": (3,)}
_generator = np.random.default_rng(0)
START = {name: _generator.normal(size=shape) * (name != "zero") for name, shape in SHAPES.items()}
CURVATURE = {name: _generator.uniform(0.5, 2, shape) for name, shape in SHAPES.items()}
BATCHES = [{n: _generator.normal(size=shape) for n, shape in SHAPES.items()} for _ in range(STEPS)]

BASE = {"learning_rate": 0.05, "one_minus_beta1": 0.1, "weight_decay": 0.1, "warmup_factor": 0.2}
ADAM, DECAY = BASE | {"beta2": 0.95}, {"decay_steps_factor": 0.7, "end_factor": 0.25}
TARGET = {"learning_rate": 0.05, "beta1": 0.8, "beta2": 0.9, "warmup_steps": 2, "weight_decay": 0.1}
SHAMPOO = ADAM | {"root_period": 9, "block_size": 4}
MUON = ADAM | {"muon_factor": 0.5, "muon_beta": 0.8, "muon_weight_decay": 0.2, "nesterov": True}
CASES = [
    ("nadamw", rules.adam_family(ahead=True), ADAM),
    ("nadamw", rules.adam_family(ahead=True), ADAM | {"one_minus_beta1": 1.0, "grad_clip": 2.0}),
    ("adamw", rules.adam_family(), ADAM),
    ("lamb", rules.adam_family(trusts=True), ADAM),
    ("sam", rules.adam_family(), ADAM | {"rho": 2.0, "grad_clip": 5.0}),
    ("momentum", rules.sgd(ahead=False), BASE | DECAY),
    ("nesterov", rules.sgd(ahead=True), BASE | DECAY),
    ("nesterov", rules.sgd(ahead=True), BASE | DECAY | {"one_minus_beta1": 1.0}),
    ("adafactor", rules.adafactor, BASE),
    ("ademamix", rules.ademamix, ADAM | {"beta3": 0.99, "alpha": 8.0, "ramp_steps": 10}),
    ("muon", rules.muon, MUON),
    ("muon", rules.muon, MUON | {"nesterov": False}),
    ("schedule_free", rules.schedule_free, ADAM),
    ("schedule_free", rules.schedule_free, ADAM | {"version": 1}),
    ("shampoo", rules.shampoo, SHAMPOO),
    ("shampoo", rules.shampoo, SHAMPOO | {"graft": "sgd", "momentum": 0.5, "root": 2}),
    ("shampoo", rules.shampoo, SHAMPOO | {"one_minus_beta1": 1.0, "step_hint_factor": 1.5}),
    ("target_setting_adamw", rules.adam_family(), TARGET | {"epsilon": 0.1}),
    ("target_setting_nadamw", rules.adam_family(ahead=True), TARGET | {"epsilon": 0.1}),
    ("target_setting_momentum", rules.sgd(ahead=False), TARGET | DECAY),
    ("target_setting_nesterov", rules.sgd(ahead=True), TARGET | DECAY),
    (
        "mnist_adam",
        rules.mnist_adam,
        {"learning_rate": 0.05, "one_minus_beta_1": 0.2, "epsilon": 0.1},
    ),
    (
        "cifar_sgd",
        rules.cifar_sgd,
        {"learning_rate": 0.05, "warmup_epochs": 2, "num_epochs": 6, "momentum": 0.9, "l2": 0.1},
    ),
]


def as_float32(arrays, framework):
    return {name: to_framework(a.astype(np.float32), framework) for name, a in arrays.items()}


def trained(name, framework, values, ruleset="external", hint=rules.HINT):
    """Returns the parameters after some steps on the loss sum(CURVATURE * (p - batch)^2) / 2."""
    curvature = as_float32(CURVATURE, framework)

    def model_fn(params, batch, state, mode, rng, update_batch_norm, dropout_rate=0):
        return sum((curvature[n] * (params[n] - batch[n]) ** 2).sum() for n in SHAPES), None

    workload = SimpleNamespace(step_hint=hint, metrics_logger=None, num_train_examples=3 * 128)
    workload.model_fn = model_fn
    workload.loss_fn = lambda labels, logits, *_: {"summed": logits, "n_valid_examples": 2}
    params = as_float32(START, framework)
    params = torch.nn.ParameterDict(params) if framework == "pytorch" else params
    algorithm = Submission.load(BUILT_IN[name].submission_path(ruleset, framework))
    point = values and make_hyperparameters(values)
    state = algorithm.init_optimizer_state(workload, params, None, point, key(0))
    with contextlib.suppress(spec.TrainingCompleteError):
        for step, batch in enumerate(BATCHES):
            state, params, _ = algorithm.update_params(
                workload=workload,
                current_param_container=params,
                model_state=None,
                hyperparameters=point,
                batch=as_float32(batch, framework) | {"targets": None},
                optimizer_state=state,
                global_step=step,
                rng=key(0),
            )
    assert not point or not unread_names(point)
    return np.concatenate([to_numpy(params[name]).ravel() for name in SHAPES])


def by_the_rule(rule, framework, values):
    params, batch = {name: p.copy() for name, p in START.items()}, {}
    steps = rule(
        params, lambda at: {n: CURVATURE[n] * (at[n] - batch[n]) for n in at}, values, framework
    )
    for next_batch in BATCHES:
        batch.update(next_batch)
        next(steps)
    return np.concatenate([params[name].ravel() for name in SHAPES])


@pytest.mark.parametrize(("name", "rule", "values"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.slow)])
def test_twenty_steps_follow_the_rule(framework, name, rule, values):
    """Only the rules of muon and cifar_sgd depend on the framework, so the rest match in both."""
    is_rough = values.get("version") == 1 or (name, framework) == ("muon", "pytorch")  # bfloat16.
    expected = by_the_rule(rule, framework, values)
    np.testing.assert_allclose(
        trained(name, framework, values), expected, atol=5e-3 if is_rough else 3e-5
    )


def test_every_algorithm_has_a_case():
    assert {case[0] for case in CASES} == BUILT_IN.keys()


@pytest.mark.parametrize(("name", "point"), [("nadamw", 4), ("shampoo", 0)])
def test_the_self_tuning_values_are_a_point_of_the_search(name, point):
    values = json.loads(BUILT_IN[name].search_space_path.read_text())[point]
    self_tuned = trained(name, "pytorch", None, "self", hint=100)
    np.testing.assert_allclose(self_tuned, trained(name, "pytorch", values, hint=100), atol=1e-7)


@pytest.mark.parametrize(
    ("shape", "merged", "blocks"),
    [
        ((64, 3, 7, 7), (192, 49), 1),
        ((2048, 512, 1, 1), (2048, 512), 2),
        ((1, 1, 384), (384,), 1),
        ((512, 512, 3, 3), (512, 512, 9), 1),
        ((4_194_304, 128), (4_194_304, 128), 1),
    ],
)
def test_shampoo_merges_and_cuts_as_published(shape, merged, blocks):
    view, places = shampoo.cut(shape, 1024)
    assert (view, len(places)) == (merged, blocks)
    assert bool(shampoo.sides(merged)) == (shape[0] < 10**6)
