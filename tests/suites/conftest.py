import contextlib

import pytest

from tests.distributed import slurm
from tests.suites.common import Bench


@pytest.fixture
def bench(tmp_path, capsys):
    return Bench(tmp_path, capsys)


@pytest.fixture
def start_cluster(monkeypatch):
    """Returns a function that starts a Slurm cluster for the rest of the test."""
    with contextlib.ExitStack() as stack:

        def start(*settings, nodes=1):
            env = stack.enter_context(slurm.cluster(*settings, nodes=nodes))
            monkeypatch.setenv("SLURM_CONF", env["SLURM_CONF"])

        yield start


@pytest.fixture
def cluster(start_cluster):
    start_cluster()
