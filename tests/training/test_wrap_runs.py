"""Runs wrapped optimizers for real: resumed, on two ranks or devices, and in micro-batches."""

import ast

import pytest

from tests import support
from tests.runner.resume.common import as_if_killed, outcome

slow, full = pytest.mark.slow, pytest.mark.full
IMPORTS = {
    "pytorch": "from torch.optim import *\nfrom algoperf.training.pytorch import wrap\n",
    "jax": "import optax\nfrom algoperf.training.jax import wrap\n",
}
LIBRARY = "__import__('pytorch_optimizer')"
SUBMISSIONS = {
    "sam": ("pytorch", f"lambda params: {LIBRARY}.SAM(params, SGD, lr=0.1)"),
    "hessian": ("pytorch", f"lambda params: {LIBRARY}.SophiaH(params, 0.01, update_period=2)"),
    "pair": (
        "pytorch",
        "lambda hidden_matrices, other_params: [Adam(hidden_matrices), SGD(other_params, 0.1)], "
        "schedule=lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, 5)",
    ),
    "sophia": ("jax", "optax.contrib.sophia(0.003, update_interval=2)"),
    "lookahead": (
        "jax",
        "lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5), schedule=lambda t: max(1, t) / 9",
    ),
    "averaged": ("pytorch", "lambda p: __import__('schedulefree').SGDScheduleFree(p, 0.1)"),
    "averaged_jax": ("jax", "optax.contrib.schedule_free_sgd(0.1)"),
}


def flags_for(name, folder):
    framework, arguments = SUBMISSIONS[name]
    path = support.write(folder / "s.py", f"{IMPORTS[framework]}submission = wrap({arguments})")
    flags = {"framework": framework, "submission_path": path, "tuning_ruleset": "self"}
    flags |= {"max_global_steps": 6, "eval_every_steps": 3, "checkpoint_every_steps": 1}
    if name.startswith("averaged"):  # These need a model with batch norm.
        flags |= {"workload": "cifar", "fake_data": True, "workload_config": "tiny"}
        flags |= {"global_batch_size": 8, "validation_only": True}
    return flags


def on_two_devices(run, **flags):
    if flags["framework"] == "pytorch":
        return run.as_ranks(2, **flags)
    return run.in_new_process(
        env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}, **flags
    )


def eval_losses(result):
    return [row["validation/loss"] for row in result.rows()]


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=slow if name in ("pair", "averaged") else full)
        for name in SUBMISSIONS
    ],
)
def test_it_resumes_exactly(run, tmp_path, name):
    flags = flags_for(name, tmp_path)
    result = run(**flags)
    expected = outcome(result)
    assert "heckpoints" not in result.err
    for step in (4, 3):  # The checkpoint of step 3 follows an eval.
        as_if_killed(result, step)
        resumed = run(resume_last_run=True, **flags)
        assert f"resumes from step {step}" in resumed.err
        assert outcome(resumed) == expected


@full
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", SUBMISSIONS)
def test_two_devices_and_micro_batches_take_the_same_steps(run, tmp_path, name):
    flags = flags_for(name, tmp_path)
    split = flags | {"micro_batches": 1 if name == "hessian" else 2}
    result = on_two_devices(run, **split)
    assert not [reason for reason in result.json()["unofficial"] if "differ" in reason]
    if name.startswith("averaged"):  # Batch norm sees other parts, so the steps cannot be the same.
        expected = outcome(result)
        as_if_killed(result, 4)
        assert outcome(on_two_devices(run, resume_last_run=True, **split)) == expected
    else:
        alone = run(experiment_name="alone", **flags)
        assert eval_losses(result) == pytest.approx(eval_losses(alone), rel=1e-4)


@full
def test_micro_batches_are_refused_for_a_gradient_with_a_graph(run, tmp_path):
    assert (
        "Drop --micro_batches"
        in run(micro_batches=2, expect=2, **flags_for("hessian", tmp_path)).err
    )


def test_the_train_step_reaches_the_rest_of_the_package_through_one_module():
    """The reference's harness has only the first two of these, so that module is all to replace."""
    portable = ("algoperf.spec", "algoperf.jax_sharding_utils.", "algoperf.training.")
    importers = {
        path.name
        for path in (support.ROOT / "algoperf/training").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in (f"{getattr(node, 'module', '')}.{a.name}".lstrip(".") for a in node.names)
        if name.startswith("algoperf") and not name.startswith(portable)
    }
    assert importers == {"harness.py"}
