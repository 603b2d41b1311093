"""Under a real srun or torch.distributed.launch, a run is what it is under torchrun."""

import sys

import pytest

from algoperf.cli.main import main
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
@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.full), 2])
def test_srun_gives_the_setup_and_the_parameters_that_torchrun_gives(run, tmp_path, nodes):
    flags = {"submission_path": support.write(tmp_path / "s.py", SUBMISSION)}
    flags |= {"tuning_ruleset": "self"}
    command = ["srun", "--ntasks=2", f"--nodes={nodes}", *run.command(**flags)]
    with slurm.cluster(nodes=nodes) as env, support.Processes([command], [env]) as srun:
        result = run.result_of(srun)
    peer = run.in_new_process(launcher=support.torchrun(2), experiment_name="peer", **flags)
    assert result.json()["params_sha256"] == peer.json()["params_sha256"]
    for launch, ranks_per_node in ((result, 2 // nodes), (peer, 2)):
        for rank in (0, 1):
            log = (launch.trial() / f"logs/rank_{rank}.log").read_text()
            local_rank = rank % ranks_per_node
            expected = f"setup: True {local_rank} cpu {ranks_per_node} {rank} {local_rank} 2 gloo"
            assert expected in log


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--local-rank=1", "--local_rank=1", "--local_rank -1"])
def test_the_local_rank_is_no_part_of_a_trial(run, flag):
    first_step = run(max_global_steps=1).json()["global_step"]
    assert main([*flag.split(), "run", *run.arguments(resume_last_run=True)]) == 0
    assert (first_step, run(*flag.split(), resume_last_run=True).json()["global_step"]) == (1, 3)


@pytest.mark.full
@pytest.mark.parametrize("program", [["submission_runner.py"], ["-m", "algoperf", "run"]])
def test_torch_distributed_launch_resumes_what_torchrun_began(run, program):
    peer = run.as_ranks(2, experiment_name="peer")
    run.in_new_process(launcher=support.torchrun(2), max_global_steps=1)
    launcher = [sys.executable, "-m", "torch.distributed.launch", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={support.free_port()}"]
    with support.Processes([[*launcher, *program, *run.arguments(resume_last_run=True)]]) as ranks:
        result = run.result_of(ranks)
    assert "resumes from step 1" in result.err
    assert result.json()["params_sha256"] == peer.json()["params_sha256"]
