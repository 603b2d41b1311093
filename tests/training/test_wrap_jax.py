"""Tests what `wrap` gives an optax transformation, against bare loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from algoperf.errors import UsageError
from algoperf.training import common
from algoperf.training.jax import wrap
from tests.training.loops import Problem, bare_optax, jax_compiles

slow, full = pytest.mark.slow, pytest.mark.full
UPHILL = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))


def counting_from_a_python_zero():
    """Returns SGD with a state whose type changes in the first step."""

    def update(grads, total, params=None):
        return optax.tree.scale(-0.5 / (1 + total), grads), total + optax.tree.norm(grads)

    return optax.GradientTransformation(lambda params: 0, update)


@pytest.mark.parametrize(
    ("rule", "loop"),
    [
        (counting_from_a_python_zero(), {}),
        (optax.chain(optax.clip(0.1), optax.lookahead(optax.sgd(0.5), 2, 0.5)), {"has_pair": True}),
        pytest.param(optax.contrib.sophia(0.01), {"keywords": ["obj_fn"]}, marks=slow),
        pytest.param(
            optax.contrib.sam(optax.sgd(0.5), UPHILL, opaque_mode=True),
            {"keywords": ["grad_fn"]},
            marks=full,
        ),
        pytest.param(optax.lbfgs(), {"keywords": ["value", "grad", "value_fn"]}, marks=full),
    ],
)
def test_it_takes_the_steps_of_a_bare_loop_and_compiles_once(rule, loop, caplog):
    expected = bare_optax(Problem("jax"), rule, 5, **loop)
    caplog.clear()
    problem = Problem("jax").begin(wrap(rule))
    with jax_compiles() as programs:
        problem.train(5)
    assert len(programs) == 1
    assert problem.evaluate() == pytest.approx(expected, rel=1e-4)
    assert "fast" not in caplog.text


@pytest.mark.parametrize(
    "schedule",
    [
        lambda step_hint: common.warmup_linear(1.0, 0.0, step_hint, 1.0, 0.0),
        pytest.param(lambda step, step_hint: max(0, 1 - step / step_hint), marks=full),
        pytest.param(optax.linear_schedule(1.0, 0.0, 4), marks=full),
    ],
)
def test_any_schedule_is_followed_without_compiling_again(schedule):
    expected = bare_optax(Problem("jax"), optax.sgd(optax.linear_schedule(1.0, 0.0, 4)), 6)
    problem = Problem("jax", hidden_widths=[16], step_hint=4)
    problem.begin(wrap(optax.sgd, schedule=schedule))
    with jax_compiles() as programs:
        problem.train(6)
    assert len(programs) == 1
    assert problem.evaluate() == pytest.approx(expected, rel=1e-5)


@slow
def test_only_the_hidden_matrices_are_trained_and_averaged():
    def make(is_hidden_matrix):
        rules = {True: optax.contrib.schedule_free_sgd(0.5), False: optax.set_to_zero()}
        return optax.partition(rules, is_hidden_matrix)

    problem = Problem("jax")
    before = jax.tree.map(np.copy, problem.params)
    trained = jax.tree.map(np.copy, problem.begin(wrap(make)).train(3).params)
    problem.evaluate()
    for other in before, trained:
        differs = jax.tree.map(lambda a, b: bool((a != b).any()), problem.params, other)
        assert differs["Dense_0"] == {"kernel": True, "bias": False}
        assert differs["Dense_1"] == {"kernel": False, "bias": False}


def test_chosen_weights_are_evaluated_and_not_trained_on():
    submission = wrap(optax.sgd(0.5), eval_params=lambda _, params: optax.tree.zeros_like(params))
    problem = Problem("jax").begin(submission).train(2)
    assert problem.evaluate() == pytest.approx(np.log(10))
    assert problem.train(2).eval_loss() == pytest.approx(
        bare_optax(Problem("jax"), optax.sgd(0.5), 4)
    )


def test_a_second_argument_with_a_default_still_gets_the_hyperparameters():
    points = []
    Problem("jax").begin(
        wrap(lambda lr, hp=None: points.append(hp) or optax.sgd(lr)), learning_rate=1
    )
    assert points[0].learning_rate == 1


@pytest.mark.parametrize(
    ("rule", "options", "text"),
    [
        (lambda: [optax.sgd(1), optax.sgd(1)], {}, "optax.partition"),
        (optax.adam, {}, "needs a learning rate"),
        (optax.sgd(1), {"schedule": lambda step: 1}, "would not get it"),
        (lambda rate, h, model: None, {}, "'model'.*is_hidden_matrix"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(rule, options, text):
    with pytest.raises(UsageError, match=text):
        Problem("jax").begin(wrap(rule, **options))


@full
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    "rule", [optax.contrib.schedule_free_sgd(0.1), optax.lookahead(optax.sgd(0.1), 2, 0.5)]
)
def test_the_evaluated_weights_get_statistics_of_their_own(rule):
    inputs = np.random.default_rng(0).normal(size=(8, 32, 32, 3)).astype("f4")
    problem = Problem("jax", "cifar", {"inputs": inputs, "targets": jnp.arange(8)}, tiny=True)
    stale_loss = problem.begin(wrap(rule)).train(3).eval_loss()
    loss = problem.evaluate()
    # Every step had the same batch, so exact statistics make an eval pass equal a training pass.
    assert loss == pytest.approx(float(problem.loss()), rel=1e-5)
    assert loss != pytest.approx(stale_loss, rel=1e-3)
    with jax_compiles() as programs:
        problem.train(1).evaluate()
        problem.train(1)
    assert programs == []
