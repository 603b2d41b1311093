"""Under a real srun, a run is what it is under torchrun."""

import pytest

from tests import support
from tests.distributed import slurm

SUBMISSION = """
    import os, torch
    from algoperf.algorithms.baselines.self_tuning.pytorch_nadamw_full_budget import *
    from algoperf.pytorch_utils import pytorch_setup
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE"
    print("setup:", *pytorch_setup(), *map(os.environ.get, names), torch.distributed.get_backend())
"""


@pytest.mark.slow
def test_srun_gives_the_setup_and_the_parameters_that_torchrun_gives(run, tmp_path):
    flags = {"submission_path": support.write(tmp_path / "s.py", SUBMISSION)}
    flags |= {"tuning_ruleset": "self"}
    command = ["srun", "--ntasks=2", *run.command(**flags)]
    with slurm.cluster() as env, support.Processes([command], [env]) as srun:
        result = run.result_of(srun)
    peer = run.in_new_process(launcher=support.torchrun(2), experiment_name="peer", **flags)
    assert result.json()["params_sha256"] == peer.json()["params_sha256"]
    for launch in (result, peer):
        for rank in (0, 1):
            log = (launch.trial() / f"logs/rank_{rank}.log").read_text()
            assert f"setup: True {rank} cpu 2 {rank} {rank} 2 gloo" in log
