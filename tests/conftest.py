import os

# Before any framework loads. Most keep libraries from calling home or a metadata service.
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "PJRT_DEVICE": "CPU",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    # A URL leads nowhere, unless a test has started a server for it.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}

import subprocess
import sys

import pytest

from algoperf.cli.main import main
from tests import fork_server, real_data, support
from tests.real_data import pytest_terminal_summary  # noqa: F401

pytest_plugins = [
    "tests.fixtures.speech",
    "tests.fixtures.tables",
    "tests.fixtures.text",
]
pytest.register_assert_rewrite("tests.workloads.promises")


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def _warm_process():
    """Gives this process what the fork server has: the frameworks, and the compile cache."""
    from tests import preloaded

    # XLA reads its flags once, and must do so before `quick_compiles` changes them.
    preloaded.jax.jit(lambda x: x + 1)(0)


@pytest.fixture(autouse=True, scope="session")
def _fork_new_processes():
    fork_server.start_server()
    usual_popen, subprocess.Popen = subprocess.Popen, fork_server.ForkingPopen
    yield
    subprocess.Popen = usual_popen


@pytest.fixture
def new_interpreters(monkeypatch):
    """Gives each process that the test starts a new interpreter, in place of a fork."""
    monkeypatch.setattr(subprocess, "Popen", fork_server.ForkingPopen.__base__)


@pytest.fixture(params=["pytorch", "jax"])
def framework(request):
    return request.param


@pytest.fixture
def quick_compiles(monkeypatch):
    """Turns XLA's optimiser off, here and in new processes. Compiling takes a third of the time."""
    from jax._src import compiler

    quick = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}

    def options(*arguments, usual=compiler.get_compile_options, **keywords):
        overrides = keywords.pop("env_options_overrides", None) or {}
        return usual(*arguments, env_options_overrides=overrides | quick, **keywords)

    monkeypatch.setattr(compiler, "get_compile_options", options)
    monkeypatch.setenv("XLA_FLAGS", " ".join(f"--{k}={v}".lower() for k, v in quick.items()))


@pytest.fixture(autouse=True)
def _quick_compiles_by_default(request):
    if not any(map(request.node.get_closest_marker, ("full", "optimised"))):
        request.getfixturevalue("quick_compiles")


@pytest.fixture(scope="session")
def imagenet(tmp_path_factory):
    """Three classes of generated JPEGs: 21 to train on, 21 to validate and 6 to test."""
    return support.write_imagenet(tmp_path_factory.mktemp("imagenet"))


@pytest.fixture(scope="session")
def packed(imagenet, tmp_path_factory):
    """The same in the layout of tensorflow-datasets."""
    folder = tmp_path_factory.mktemp("packed")
    places = f"--data_dir={imagenet}", f"--output_dir={folder}"
    assert main(["data", "pack", *places, "--num_shards=4"]) == 0
    return folder


@pytest.fixture(scope="session")
def real_photos():
    return real_data.real_sample("imagenet-sample")


@pytest.fixture
def run(tmp_path, capsys):
    """Runs `algoperf run` in this process. A test's flags come last, and so win."""
    return support.Runner(tmp_path, capsys)


@pytest.fixture(autouse=True)
def _forget_users_modules():
    """Each real launch is a new process, which has imported no earlier submission."""
    path = list(sys.path)
    yield
    sys.path[:] = path
    support.forget_users_modules()
