"""However a run is spread out, it sees the batches and gets the losses of one process."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from tests import support
from tests.support import POINT, Processes

pytestmark = pytest.mark.slow
STEPS = 4
FLAGS = {
    "workload": "imagenet_vit",  # With mixup, which pairs examples across the processes' shares.
    "workload_config": "tiny",
    "submission_path": Path(__file__).with_name("recorder.py"),
    "hparams": POINT | {"learning_rate": 0.001},
    "global_batch_size": 8,
    "eval_batch_size": 8,
    "max_global_steps": STEPS,
}


def alone(run, env, **flags):
    return run.in_new_process(env=env, **flags)


def two_ranks(run, env, **flags):
    return run.in_new_process(launcher=support.torchrun(2), env=env, **flags)


def four_ranks(run, env, **flags):
    return run.as_ranks(4, env=env, **flags | {"eval_batch_size": 4})


def two_nodes(run, env, **flags):
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={support.free_port()}"]
    launchers = ([*support.TORCHRUN, *meeting, f"--node-rank={node}"] for node in (0, 1))
    with Processes(
        [run.command(launcher=launcher, **flags) for launcher in launchers], [env] * 2
    ) as nodes:
        return run.result_of(nodes, **flags)


def four_devices(run, env, **flags):
    return run.in_new_process(env=env | {"JAX_NUM_CPU_DEVICES": "4"}, **flags)


def two_hosts(run, env, **flags):
    return run.as_ranks(2, env=env | {"JAX_NUM_CPU_DEVICES": "2"}, **flags)


def observe(launch, framework, data_dir, folder):
    """Runs a launch, and returns its global batches, its logged losses and its evals."""
    (folder := folder / f"{framework}_{launch.__name__}").mkdir(exist_ok=True)
    run, env = support.Runner(folder, None), {"RECORDS": str(folder)}
    result = launch(run, env, framework=framework, data_dir=data_dir, **FLAGS)
    batches = {}
    for step, name in itertools.product(range(STEPS), ("inputs", "targets")):
        shares = [np.load(path)[name] for path in sorted(folder.glob(f"{step}_*.npz"))]
        assert {len(share) for share in shares} == {8 // result.json()["process_count"]}
        batches[step, name] = np.concatenate(shares)
    losses = [row["loss"] for row in result.rows("measurements.csv") if "loss" in row]
    evals = [{k: v for k, v in row.items() if "/" in k} for row in result.rows()]
    return batches, losses, evals


@pytest.fixture(scope="module")
def one_process(imagenet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {name: observe(alone, name, imagenet, folder) for name in ("pytorch", "jax")}


@pytest.mark.parametrize(
    ("framework", "launch"),
    [
        ("pytorch", two_ranks),
        ("pytorch", four_ranks),
        pytest.param("pytorch", two_nodes, marks=pytest.mark.full),
        ("jax", four_devices),
        ("jax", two_hosts),
        pytest.param("jax", two_ranks, marks=pytest.mark.full),
    ],
)
def test_batches_losses_and_evals_are_those_of_one_process(
    framework, launch, one_process, imagenet, tmp_path
):
    batches, losses, evals = observe(launch, framework, imagenet, tmp_path)
    _, expected_losses, expected_evals = one_process[framework]
    np.testing.assert_equal(batches, one_process["pytorch"][0])
    assert losses == pytest.approx(expected_losses, abs=1e-5)
    assert [row["validation/num_examples"] for row in evals] == [21, 21]
    assert evals == [pytest.approx(row, abs=1e-5) for row in expected_evals]
