"""DDP's communication hook and the order in its buckets come back from a checkpoint."""

import textwrap

import pytest

from tests import support
from tests.runner.resume.common import as_if_killed, outcome

HEAD = """
    import contextlib, torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
    from torch.distributed.optim import ZeroRedundancyOptimizer
    def compress(model):
        state = power.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, power.powerSGD_hook)
        return state
    def ramp(state, bucket):  # What it does to a gradient depends on its place in the bucket.
        state["calls"] += 1
        values = bucket.buffer().mul_(torch.linspace(0, 1 / state["calls"], len(bucket.buffer())))
        future = torch.distributed.all_reduce(values, async_op=True).get_future()
        return future.then(lambda result: result.value()[0])
    def sgd(model):
        return {"optimizer": torch.optim.SGD(model.parameters(), 0.1, 0.9)}
"""
# The penalty comes before the forward pass, so the gradients are not ready in the model's order.
STEP = """
    model = current_param_container
    penalty = sum(p.square().sum() for p in reversed(list(model.parameters()))) / 1000
    with model.no_sync() if global_step < {unsynced_steps} else contextlib.nullcontext():
        logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        (workload.loss_fn(batch["targets"], logits)["per_example"].mean() + penalty).backward()
    if global_step >= {unsynced_steps}:
        optimizer_state["optimizer"].step()
        model.zero_grad()
"""
OWN_HOOK = "params.register_comm_hook({'calls': 0}, ramp)\nreturn sgd(params)"
# Each is `init_optimizer_state`, the start of a step, and the steps that only accumulate.
CASES = {
    "PowerSGD": ("return sgd(params) | {'state': compress(params)}", "", 0),
    "a state that only DDP holds": ("compress(params)\nreturn sgd(params)", "", 0),
    "a hook that is registered later": (
        "return sgd(params)",
        "if global_step == 2: current_param_container.register_comm_hook({'calls': 0}, ramp)",
        0,
    ),
    "no gradient averaged yet": (OWN_HOOK, "", 2),
    "a model that replaces the first": (
        "return sgd(params)",
        """
        if global_step == 1:
            current_param_container, _ = workload.init_model_fn(rng)
            current_param_container.register_comm_hook({'calls': 0}, ramp)
            optimizer_state = sgd(current_param_container)
        """,
        0,
    ),
    "no hook": ("return sgd(params)", "", 0),
    "ZeRO": (
        "return {'optimizer': ZeroRedundancyOptimizer(params.parameters(), torch.optim.Adam)}",
        "",
        0,
    ),
}
FLAGS = {"hparams": "{}", "max_global_steps": 6, "eval_every_steps": 6, "checkpoint_every_steps": 1}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in list(CASES)[:2]),
        *(pytest.param(name, 1, marks=pytest.mark.full) for name in list(CASES)[2:5]),
        *(pytest.param(name, 2, marks=pytest.mark.full) for name in ("PowerSGD", "ZeRO")),
        pytest.param("no hook", 4, marks=pytest.mark.full),
    ],
)
def test_a_trial_in_ddp_resumes_exactly(run, tmp_path, name, ranks):
    init, update, unsynced_steps = CASES[name]
    update = textwrap.dedent(update) + textwrap.dedent(STEP.format(unsynced_steps=unsynced_steps))
    path = support.submission(tmp_path / "s.py", HEAD, init=init, update=update)

    def launch(**flags):
        flags |= FLAGS | {"submission_path": path}
        return run(**flags) if ranks == 1 else run.as_ranks(ranks, **flags)

    expected = outcome(launch(experiment_name="whole", save_checkpoints=False))
    result = launch()
    assert outcome(result) == expected
    for step in (4, 1):
        as_if_killed(result, step)
        result = launch(resume_last_run=True)
        assert f"resumes from step {step}" in result.err
        assert outcome(result) == expected
        assert "was resumed" not in result.err
