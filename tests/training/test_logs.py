"""Tests what the shared train step logs, also about a trial that diverges."""

import math

import pytest
import torch

import algoperf
from algoperf.records.recent_steps import RecentSteps, Step
from algoperf.training.step import logs
from tests.support import POINT, write

pytestmark = pytest.mark.slow

WRAPPED = {
    "pytorch": """
        import torch
        from algoperf.training.pytorch import wrap
        submission = wrap(torch.optim.SGD, schedule=lambda step: RATE)
    """,
    "jax": """
        import jax.numpy as jnp, optax
        from algoperf.training.jax import wrap
        submission = wrap(optax.sgd, schedule=lambda step: RATE)
    """,
}


def training_rows(result):
    rows = (row for row in result.rows("measurements.csv") if "loss" in row)
    return {int(row["global_step"]): row for row in rows}


def test_the_rate_and_the_norms_of_each_layer_are_logged_at_the_chosen_period(run, framework):
    flags = {"framework": framework, "max_global_steps": 7}
    flags |= {"hparams": POINT | {"warmup_factor": 0.5}, "workload_config": {"step_hint": 12}}
    result = run(log_every_steps=3, log_norms=True, **flags)
    rows = training_rows(result)
    rates = {step: row["learning_rate"] for step, row in rows.items()}
    assert rates == pytest.approx({0: 0, 3: 0.005, 6: 0.01})
    for name in ("grad_norm", "update_norm", "param_norm"):
        parts = [value for key, value in rows[3].items() if key.startswith(f"{name}/")]
        assert (len(parts), math.hypot(*parts)) == (3, pytest.approx(rows[3][name]))
    usual = run(experiment_name="usual", **flags)
    assert usual.json()["params_sha256"] == result.json()["params_sha256"]


def test_the_steps_before_a_divergence_are_logged_and_its_own_step_is_recorded(
    run, tmp_path, framework
):
    rate = {"pytorch": "0.01 if step != 150 else 3e38", "jax": "jnp.where(step != 150, 0.01, 3e38)"}
    path = write(tmp_path / "s.py", WRAPPED[framework].replace("RATE", rate[framework]))
    flags = {"max_global_steps": 400, "eval_every_steps": 400, "log_every_steps": 120}
    result = run(framework=framework, submission_path=path, tuning_ruleset="self", **flags)
    rows = training_rows(result)
    assert sorted(rows) == [0, *range(52, 152), 240, 360]
    assert result.json()["diverged_at_step"] == 400
    assert [trial.diverged_at_step for trial in algoperf.score(result.root).trials] == [151]
    assert rows[150]["learning_rate"] == pytest.approx(3e38)
    assert math.isfinite(rows[150]["loss"] + rows[150]["grad_norm"])
    assert "That began in step 151." in result.err


def test_ordinary_steps_are_not_read_and_a_passing_infinity_is_forgotten():
    recent, read_steps = RecentSteps(), []

    def add(number, loss=1.0, is_logged=False):
        def read():
            read_steps.append(number)
            return {"loss": torch.tensor(loss), "grad_norm": 1}

        recent.add(Step(number, read, is_logged))

    for number in range(2000):
        add(number)
    assert read_steps == [1000, 1901]
    add(2000, math.inf, is_logged=True)
    add(2001)
    assert [step.number for step in recent.last_steps()] == list(range(1902, 2002))


@pytest.mark.parametrize(
    ("path", "group"),
    [
        ("_orig_mod.module.encoder.layers.12.attention.weight", "encoder.layers.12"),
        ("Block_3.Dense_0.kernel", "Block_3"),
        ("head.dense.bias", "head"),
        ("w1", "w1"),
    ],
)
def test_a_group_of_layers_is_a_numbered_block_or_a_top_level_layer(path, group):
    assert logs.norms("norm", [(path, 2)], sum) == {f"norm/{group}": 2}
