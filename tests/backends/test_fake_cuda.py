"""Checks PyTorch's CUDA path without a GPU: its devices, host syncs and memory."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from algoperf import algorithms, rules
from algoperf.diagnose.worker import ON_THE_CPU, CallError, Worker
from tests import support
from tests.backends import fake_cuda
from tests.diagnose.common import GIB, on_the_rules_hardware, request

pytestmark = pytest.mark.slow

BASES = rules.load().base_workloads
# cuDNN wants the lengths on the host, as in the reference. CTC does too, but has a stand-in here.
KNOWN_CROSSINGS = {"librispeech_deepspeech": {"packed_lstm"}}


@pytest.fixture(scope="session")
def on_fake_cuda(tmp_path_factory):
    support.need(shutil.which("g++"), "g++")
    if torch.version.cuda:
        pytest.skip("needs a CPU build of torch, since a CUDA build has hooks of its own")
    root, library = Path(torch.__file__).parent, tmp_path_factory.mktemp("cuda") / "absent_gpu.so"
    source = Path(__file__).with_name("absent_gpu.cpp")
    paths = f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", source, *paths, "-lc10", "-ltorch_cpu"]
    subprocess.run([*command, "-o", library], check=True)
    workers = {}

    def call(function, trace_request):
        if trace_request.devices not in workers:
            workers[trace_request.devices] = Worker(ON_THE_CPU | {"LD_PRELOAD": str(library)})
        return workers[trace_request.devices].call(function, trace_request, timeout_sec=900)

    yield call
    for worker in workers.values():
        worker.close()


def fits(usage, trace_request):
    return max(usage.step_peak, usage.eval_peak) <= 0.9 * trace_request.devices.memory_gib * GIB


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param(name, preset, marks=() if is_tightest else pytest.mark.full)
        for name, preset in on_the_rules_hardware()
        for is_tightest in [name in BASES and (preset == "8xV100" or name == "finewebedu_lm")]
    ],
)
def test_a_step_stays_on_the_device_and_fits_with_a_tenth_to_spare(on_fake_cuda, name, preset):
    trace_request = request(
        "pytorch", name, preset, tuning_ruleset="self"
    )  # This point has dropout.
    usage, crossings = on_fake_cuda(fake_cuda.measure, trace_request)
    assert crossings == KNOWN_CROSSINGS.get(rules.load().base_of(name), set())
    assert fits(usage, trace_request)
    assert usage.step_peak > usage.persistent > 0
    if (name, preset) == ("criteo1tb", "8xV100"):
        assert max(usage.step_peak, usage.eval_peak) <= 11.5 * GIB


@pytest.mark.parametrize(
    ("algorithm", "name", "size"),
    [
        *((algorithm, "imagenet_resnet", "tiny") for algorithm in algorithms.BUILT_IN),
        *(
            pytest.param(algorithm, name, None, marks=pytest.mark.full)
            for algorithm in ("sam", "shampoo", "muon", "schedule_free")
            for name in ("imagenet_resnet", "wmt")
        ),
    ],
)
def test_no_algorithm_crosses_to_the_host(on_fake_cuda, algorithm, name, size):
    flags = {"workload_config": size, "global_batch_size": 128 if size else None}
    trace_request = request("pytorch", name, "8xV100", algorithm, **flags)
    assert on_fake_cuda(fake_cuda.measure, trace_request)[1] == set()


@pytest.mark.full
@pytest.mark.parametrize("algorithm", ["lamb", "ademamix", "adafactor", "muon", "adamw"])
def test_other_algorithms_fit_criteo_on_a_v100(on_fake_cuda, algorithm):
    trace_request = request("pytorch", "criteo1tb", "8xV100", algorithm)
    assert fits(on_fake_cuda(fake_cuda.measure, trace_request)[0], trace_request)


def test_shampoos_roots_wait_only_to_see_that_they_are_finite(on_fake_cuda):
    point = json.dumps(support.POINT | {"root_period": 1})
    trace_request = request("pytorch", "mnist", "8xV100", "shampoo", hparams=point)
    assert on_fake_cuda(fake_cuda.measure, trace_request)[1] == {"inverse_root"}


def test_beam_search_keeps_its_arrays_on_one_device(on_fake_cuda):
    trace_request = request("pytorch", "wmt", "1xA100", workload_config="tiny")
    metrics, steps = on_fake_cuda(fake_cuda.translate, trace_request)
    assert (metrics, steps) == (["accuracy", "loss", "references", "translations"], 15)


def test_a_checkpoint_is_compared_on_the_device_and_restored_to_it(on_fake_cuda):
    trace_request = request("pytorch", "mnist", "1xA100")
    largest_copy, devices = on_fake_cuda(fake_cuda.checkpoint, trace_request)
    assert largest_copy == 8
    assert devices == ["cuda:0"] * 3 * 4  # Two moments and a gradient, of four parameters.


def planted(tmp_path, line):
    path = support.submission(tmp_path / "s.py", "import torch", update=line)
    return request("pytorch", "mnist", "8xV100", path, tuning_ruleset="self")


@pytest.mark.parametrize(
    "line",
    [
        'batch["inputs"].sum().item()',
        'batch["targets"].tolist()',
        'batch["inputs"].cpu()',
        'torch.ones(3).to(batch["inputs"].device)',
        'batch["targets"][batch["targets"] > 0]',
    ],
)
def test_a_planted_sync_or_copy_is_seen(on_fake_cuda, tmp_path, line):
    assert on_fake_cuda(fake_cuda.measure, planted(tmp_path, line))[1] == {"update_params"}


def test_a_planted_waste_of_memory_is_seen(on_fake_cuda, tmp_path):
    trace_request = planted(tmp_path, 'batch["inputs"].new_empty(15 * 2**28)')
    usage, _ = on_fake_cuda(fake_cuda.measure, trace_request)
    assert not fits(usage, trace_request)
    assert usage.step_peak == pytest.approx(15 * GIB, rel=0.01)


def test_a_planted_device_mismatch_is_seen(on_fake_cuda, tmp_path):
    with pytest.raises(CallError, match="same device"):
        on_fake_cuda(fake_cuda.measure, planted(tmp_path, 'batch["targets"] + torch.ones(2)'))
