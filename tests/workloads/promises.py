"""Holds the checks that every family of workloads must pass, for each family's tests to apply."""

import numpy as np
import pytest
import torch

from tests.compat.old_styles import PMAP, changed
from tests.runner.resume.common import as_if_killed, checkpoint_steps, outcome
from tests.support import POINT, Processes, key, make_workload, write

STEADY_POINT = POINT | {"learning_rate": 0.001, "dropout_rate": 0}


def cases(names, routine=(), frameworks=("pytorch", "jax"), mark=pytest.mark.slow):
    """Returns each workload in each framework. Only the `routine` pairs run in `make test`."""
    pairs = [(name, framework) for name in names for framework in frameworks]
    return [pytest.param(*p, marks=mark if p in routine else pytest.mark.full) for p in pairs]


def first_batches(name, framework, data_dir, split="train", count=3):
    workload = make_workload(name, framework, data_dir, tiny=True)
    queue = workload._build_input_queue(key(1), split, str(data_dir), 16)
    return workload, [next(queue) for _ in range(count)]


def is_same(a, b):
    return np.allclose(a, b, atol=1e-5)


def assert_close(result, expected, tolerance=1e-5):
    def numbers(result):
        losses = [row["loss"] for row in result.rows("measurements.csv") if "loss" in row]
        return [losses, *({k: v for k, v in row.items() if "/" in k} for row in result.rows())]

    assert result.json()["status"] == "step_limit"
    assert numbers(result) == [pytest.approx(values, abs=tolerance) for values in numbers(expected)]


def assert_resumes_exactly(run, flags, *, at, steps):
    flags |= {"checkpoint_every_steps": at, "eval_every_steps": steps - 1}
    flags |= {"max_global_steps": steps}
    expected = outcome(unbroken := run(**flags))
    assert expected["global_step"] == steps
    as_if_killed(unbroken, at)
    assert outcome(run(resume_last_run=True, **flags)) == expected


def assert_survives_a_kill(run, flags):
    flags |= {"max_global_steps": 150, "eval_every_steps": 70, "checkpoint_every_steps": 9}
    flags |= {"input_workers": 1}
    with Processes([run.command(**flags)]) as processes:
        processes.wait_until(lambda: len(checkpoint_steps(run.root)) > 1)
    assert checkpoint_steps(run.root)[-1] < 150
    resumed = outcome(run(resume_last_run=True, **flags))
    assert resumed == outcome(run(experiment_name="unbroken", **flags))


def assert_compiles_to_one_graph(name, data_dir):
    workload, (batch,) = first_batches(name, "pytorch", data_dir, count=1)
    model, rates = workload.init_model_fn(key(0))[0], len(workload.dropout_rates(None))

    def loss(rate):
        logits = model(workload.model_inputs(batch), *[rate] * rates * workload.uses_dropout)
        return workload.loss_fn(batch["targets"], logits, batch.get("weights"), 0.1)["summed"]

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(torch.tensor(0.0)), loss(0.0))
    if workload.uses_dropout:
        assert compiled(torch.tensor(0.5)).item() != pytest.approx(loss(0.0).item())


def in_both_precisions(run, flags, metric="validation/loss"):
    """Returns the last value of the metric from a run in float32 and from one in bfloat16."""
    flags |= {"validation_only": True}
    results = (run(experiment_name=p, precision=p, **flags) for p in ("float32", "bfloat16"))
    return [result.rows()[-1][metric] for result in results]


def on_xla_and_plain(run, flags, devices):
    plain = run(experiment_name="plain", **flags)
    result = run.in_new_process(device="xla", env={"CPU_NUM_DEVICES": str(devices)}, **flags)
    assert set(result.json()["host_fallbacks"]) <= {"aten::_local_scalar_dense"}
    return result, plain


def under_pmap_on_two_devices_and_one(run, flags, rate):
    masked = 'logits_batch=logits, mask_batch=batch.get("weights")'
    path = write(run.root.with_name("s.py"), changed(PMAP, "logits_batch=logits", masked))
    flags |= {"submission_path": path, "framework": "jax"}
    flags |= {"hparams": {"rate": rate, "dropout_rate": 0, "aux_dropout_rate": 0}}
    return [
        run.in_new_process(env={"JAX_NUM_CPU_DEVICES": n}, experiment_name=n, **flags) for n in "21"
    ]
