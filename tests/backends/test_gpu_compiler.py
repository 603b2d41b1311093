"""Checks JAX's GPU programs without a GPU: their memory, collectives and number of kernels."""

import json

import pytest

from algoperf import rules
from algoperf.diagnose.worker import ON_THE_CPU, Worker, environment
from tests import support
from tests.backends import compiled_steps
from tests.diagnose.common import on_the_rules_hardware, request

pytestmark = pytest.mark.slow

PLUGIN = support.ROOT / ".venv-cuda"
DEEPSPEECH_KERNELS_WITH_A_LOOP_FOR_EACH_DIRECTION = 251_633
IN_EVERY_RUN = [("ogbg", "4xA100")]


@pytest.fixture(scope="session")
def with_plugin():
    support.need((PLUGIN / "installed").exists(), "XLA's plugin, from `make .venv-cuda/installed`")
    return ON_THE_CPU | {"PYTHONPATH": f"{environment({})['PYTHONPATH']}:{PLUGIN}"}


@pytest.fixture(scope="session")
def compile_step(with_plugin):
    workers = {}

    def call(trace_request, with_eval=False):
        worker = workers.setdefault(trace_request.devices, Worker(with_plugin))
        return worker.call(compiled_steps.compile_step, trace_request, with_eval, timeout_sec=1800)

    yield call
    for worker in workers.values():
        worker.close()


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param(*case, marks=() if case in IN_EVERY_RUN else pytest.mark.full)
        for case in on_the_rules_hardware()
        if case[1] == "8xV100" or case[0] in rules.load().base_workloads  # A100s have more room.
    ],
)
def test_a_step_fits_the_pool_with_a_tenth_to_spare_and_gathers_nothing(compile_step, name, preset):
    trace_request = request("jax", name, preset, tuning_ruleset="self")  # This point has dropout.
    step = compile_step(trace_request, with_eval=(name, preset) not in IN_EVERY_RUN)
    print(name, preset, step)
    assert 0 < step.peak_bytes <= 0.9 * step.pool_bytes
    assert step.collectives.keys() == {"all-reduce"}
    if name == "librispeech_deepspeech":
        frames = 500
        assert 12 * frames < step.kernels <= DEEPSPEECH_KERNELS_WITH_A_LOOP_FOR_EACH_DIRECTION / 2


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["sam", "muon", "schedule_free"])
def test_other_algorithms_gather_nothing(compile_step, algorithm):
    step = compile_step(request("jax", "ogbg", submission=algorithm, workload_config="tiny"))
    assert step.collectives.keys() == {"all-reduce"}


def test_planted_faults_are_seen(compile_step, tmp_path):
    path = support.submission(
        tmp_path / "s.py",
        """
        import jax
        @jax.jit
        def wasteful(inputs):
            square = jax.numpy.outer(*[jax.numpy.arange(100_000.0) + inputs.sum()] * 2)
            sines = jax.lax.fori_loop(0, 700, lambda _, x: jax.numpy.sin(x @ x), inputs[0, ..., 0])
            return square, sines, jax.numpy.sort(inputs, axis=0)[1:]
        """,
        update='optimizer_state = wasteful(batch["inputs"])',
    )
    step = compile_step(request("jax", "mnist", submission=path, tuning_ruleset="self"))
    assert step.peak_bytes > step.pool_bytes
    assert step.collectives.keys() - {"all-reduce"}
    assert step.kernels > 1400


def test_estimate_uses_the_gpus_compiler_where_it_is_installed(with_plugin, capsys, monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    arguments = "nadamw", "--framework=jax", "--workloads=mnist", "--hardware=8xH100", "--json"
    forecast = json.loads(support.command(capsys, "estimate", *arguments).out)["workloads"]["mnist"]
    assert (forecast["method"], forecast["caveats"]) == ("XLA's GPU compiler", [])
