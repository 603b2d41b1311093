"""What a process makes of its launcher's environment variables."""

import pytest

from algoperf.distributed.env import read_launch
from algoperf.errors import UsageError

SRUN = {
    "SLURM_JOB_ID": 7,
    "SLURM_STEP_NUM_TASKS": 11,
    "SLURM_PROCID": 9,
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 2,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "gpu[007-008,012]-ib,login1",
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1}
TORCHRUN |= {"LOCAL_WORLD_SIZE": 4, "MASTER_ADDR": "head", "MASTER_PORT": 1}
POD = {"TPU_WORKER_HOSTNAMES": "w0,w1", "TPU_WORKER_ID": 1}
SLICES = {
    "MEGASCALE_NUM_SLICES": 3,
    "MEGASCALE_SLICE_ID": 2,
    "MEGASCALE_COORDINATOR_ADDRESS": "c:8",
}
ALONE = (None, 0, 1, 0, 1, "127.0.0.1")


@pytest.fixture
def launch_with(monkeypatch):
    def read(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return read_launch()

    return read


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, ("srun", 9, 11, 1, 3, "gpu007-ib")),
        (SRUN | {"MASTER_ADDR": "other"}, ("srun", 9, 11, 1, 3, "other")),
        (SRUN | TORCHRUN, ("torchrun", 5, 8, 1, 4, "head")),
        (SRUN | {"WORLD_SIZE": 1}, ALONE),
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}, ALONE),  # sbatch, no srun.
        (POD, ("TPU", 1, 2, 0, 1, "w0")),
        (POD | SLICES, ("TPU", 5, 6, 0, 1, "c")),
        (POD | {"JAX_PLATFORMS": "proxy"}, ALONE),
    ],
)
def test_a_process_knows_its_place(launch_with, variables, expected):
    launch = launch_with(variables)
    ranks = launch.rank, launch.size, launch.local_rank, launch.local_size
    assert (launch.launcher, *ranks, launch.host) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"WORLD_SIZE": 2}, "RANK, MASTER_ADDR, MASTER_PORT must be set too"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two', not a whole number"),
        (TORCHRUN | {"RANK": 8}, "RANK is 8, but must be below WORLD_SIZE"),
    ],
)
def test_half_a_launch_is_refused(launch_with, variables, expected):
    with pytest.raises(UsageError, match=expected):
        launch_with(variables)
