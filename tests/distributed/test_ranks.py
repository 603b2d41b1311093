"""PyTorch on several ranks: the user's command, agreement, logs and failures."""

import json
import shlex
import sys
import time

import pytest

from algoperf.backends import pytorch
from tests import support
from tests.support import POINT, Processes, submission, write

slow, full = pytest.mark.slow, pytest.mark.full

AS_TYPED = """--redirects 1:0,2:0,3:0 --standalone --nnodes=1 --nproc_per_node=4
submission_runner.py --framework=pytorch --workload=imagenet_vit
--submission_path=algorithms/baselines/external_tuning/pytorch_nadamw_full_budget.py
--data_dir={data} --experiment_dir={root} --experiment_name=x/study_0 --overwrite=true
--save_checkpoints=false --rng_seed=1103287440 --max_global_steps=18666
--imagenet_v2_data_dir={data} --torch_compile=true --tuning_ruleset=external
--tuning_search_space=algorithms/baselines/external_tuning/tuning_search_space.json
--num_tuning_trials=5 --hparam_end_index=1"""

CHEAP_COMPILER = """
    import functools, os
    if "RANK" in os.environ:
        import torch
        def backend(graph, inputs):
            print("compiled:", *(node.target for node in graph.graph.nodes))
            return graph
        torch.compile = functools.partial(torch.compile, backend=backend)
"""


@pytest.mark.full
@pytest.mark.parametrize("cheap", [True, False])
def test_a_users_command_works_as_it_was_typed(run, packed, tmp_path, cheap):
    words = shlex.split(AS_TYPED.format(data=packed, root=run.root))
    small = ["--global_batch_size=8", "--workload_config=tiny", "--max_global_steps=3"]
    site = write(tmp_path / "site" / "sitecustomize.py", CHEAP_COMPILER if cheap else "").parent
    command = [sys.executable, "-m", "torch.distributed.run", *words, *small]
    with Processes([command], [{"PYTHONPATH": site}]) as launcher:
        result = run.result_of(launcher, experiment_name="x/study_0")
    summary = result.json()
    assert (summary["status"], summary["process_count"]) == ("step_limit", 4)
    assert [row["test/num_examples"] for row in result.rows()] == [6, 6]
    assert result.err.count("--- Tuning run 1/5 ---") == result.out.count("Results are in") == 1
    if cheap:
        assert "scaled_dot_product_attention" in result.out
        assert "cross_entropy" in result.out


SKEWED = """
    import json, os, time
    from absl import logging
    RANK = int(os.environ["RANK"])
    print("imported on", RANK)
    def get_batch_size(name):
        return 12
    def init_optimizer_state(workload, params, *_):
        logging.info("logger on %d: %s", RANK, workload.metrics_logger)
        return {}
    def data_selection(workload, queue, *_):
        return next(queue)
    def update_params(workload, optimizer_state, current_param_container, global_step, train_state,
                      eval_results, **_):
        assert (workload.metrics_logger is None) == (RANK > 0)
        time.sleep(0.01 * ((global_step + RANK) % 3))
        seen = [global_step, train_state["accumulated_submission_time"], eval_results[-1:]]
        seen[-1].append(dict(train_state))
        print("seen", json.dumps(seen))
        return optimizer_state, current_param_container, None
"""
SKEW = """
    import os, time
    rank, real = int(os.environ["RANK"]), time.monotonic
    time.monotonic = lambda: (1 + rank / 2) * real() - 1000 * rank
"""


@slow
def test_ranks_with_skewed_clocks_and_unequal_steps_read_one_time_and_stop_together(run, tmp_path):
    site = write(tmp_path / "site" / "sitecustomize.py", SKEW).parent
    result = run.as_ranks(
        3,
        env={"PYTHONPATH": site},
        submission_path=write(tmp_path / "skewed.py", SKEWED),
        hparams="{}",
        max_global_steps=None,
        eval_batch_size=30,
        rng_seed=None,
        append_timestamp=False,
        workload_config={"max_allowed_runtime_sec": 3, "eval_period_time_sec": 0.4},
    )
    logs = [(result.trial() / f"logs/rank_{rank}.log").read_text() for rank in range(3)]
    seen = [[json.loads(ln[5:]) for ln in log.splitlines() if ln[:5] == "seen "] for log in logs]
    assert seen[0] == seen[1] == seen[2]
    summary, scores = result.json(), [row["score"] for row in result.rows()]
    assert (summary["status"], summary["global_step"]) == ("budget_spent", len(seen[0]))
    assert len(scores) > 2
    assert max(scores) < 3 <= summary["submission_sec"]
    # The time is that of the fastest clock, which is twice rank 0's.
    own_sec = sum(summary["seconds"][name] for name in ("first_step", "input_wait", "update"))
    assert summary["submission_sec"] == pytest.approx(2 * own_sec, rel=0.2)
    times = [time for _, time, _ in seen[0]]
    assert all(before < later for before, later in zip(times, times[4:], strict=False))

    for rank, log in enumerate(logs):
        assert f"imported on {rank}" in log
        assert f"logger on {rank}" in log
        assert (f"imported on {rank}" in result.out) == (f"on {rank}" in result.err) == (rank == 0)


@slow
def test_no_rank_waits_for_another_at_the_end_of_a_step(run, tmp_path):
    flag = tmp_path / "rank_1_is_ahead"
    update = f"""
        if RANK == 1 and global_step == 6:
            open({str(flag)!r}, "w").close()
        while RANK == 0 and global_step == 5 and not os.path.exists({str(flag)!r}):
            assert time.monotonic() < DEADLINE
    """
    body = "import os, time\nRANK, DEADLINE = int(os.environ['RANK']), time.monotonic() + 30"
    path = submission(tmp_path / "s.py", body, update=update)
    result = run.as_ranks(
        2, submission_path=path, hparams="{}", max_global_steps=9, eval_every_steps=9
    )
    assert result.json()["status"] == "step_limit"


@slow
def test_batch_norm_is_per_rank_and_a_split_may_have_fewer_examples_than_ranks(run, tmp_path):
    update = """
        model, mode = current_param_container, spec.ForwardPassMode.TRAIN
        assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
        logits, _ = workload.model_fn(model, batch, None, mode, rng, True)
        logits.sum().backward()
        print("mean", model.module.bn1.running_mean.sum().item())
    """
    flags = {"workload": "cifar", "fake_data": True, "hparams": "{}", "max_global_steps": 1}
    flags |= {"workload_config": {"tiny": True, "num_validation_examples": 1}}
    path = submission(tmp_path / "s.py", "import torch", update=update)
    result = run.as_ranks(2, submission_path=path, precision="bfloat16", trace_steps="0:1", **flags)
    logs = [(result.trial() / f"logs/rank_{rank}.log").read_text() for rank in (0, 1)]
    assert len({log.partition("mean ")[2].split()[0] for log in logs}) == 2
    assert result.rows()[0]["validation/num_examples"] == 1
    assert result.rows()[0]["validation/loss"] > 0
    for rank in (0, 1):
        trace = result.trial().with_name("traces") / f"of_trial_1/rank_{rank}.pt.trace.json"
        assert "aten::convolution" in trace.read_text()


FAULTY = """
    import os, signal, time
    from algoperf import spec
    from algoperf.algorithms.baselines.external_tuning import pytorch_nadamw_full_budget as base
    from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import *
    def update_params(**arguments):
        result = base.update_params(**arguments)
        if arguments["global_step"] == 2 and os.environ["RANK"] in {ranks!r}:
            print("at", time.time(), file=open({stamp!r}, "w"))
            {fault}
        return result
"""


@slow
@pytest.mark.parametrize(
    ("ranks", "fault", "expected"),
    [
        ("1", "raise ValueError('bad luck')", "Rank 1 failed, so all ranks stop. ValueError: bad"),
        ("1", "os.kill(os.getpid(), signal.SIGKILL)", "Rank 1 failed, so all ranks stop. It was"),
        ("0", "os.kill(os.getpid(), signal.SIGKILL)", "[rank 1] Rank 0 failed"),
        pytest.param("1", "raise spec.TrainingCompleteError", "not all ranks did", marks=full),
    ],
    ids=["error", "kill", "kill rank 0", "lone stop"],
)
def test_a_fault_on_one_rank_is_shown_and_ends_all_promptly(run, tmp_path, ranks, fault, expected):
    stamp = tmp_path / "stamp"
    path = write(tmp_path / "s.py", FAULTY.format(ranks=ranks, fault=fault, stamp=str(stamp)))
    command = run.command(submission_path=path, hparams=POINT, max_global_steps=50)
    with Processes([command] * 2, support.rank_variables(2)) as processes:
        statuses, _, err = processes.finish()
    assert set(statuses) <= {1, -9}
    assert expected in err
    assert time.time() - stamp.stat().st_mtime < (60 if "Complete" in fault else 20)
    if ranks == "1":
        summary = json.loads(next(run.root.rglob("summary.json")).read_text())
        assert (summary["status"], summary["error"][:7]) == ("failed", "Rank 1:")


@slow
def test_an_error_on_all_ranks_fails_that_trial_and_the_next_one_runs(run, tmp_path):
    fault = "assert arguments['hyperparameters'].beta2 == 0.99, 'no such beta'"
    path = write(tmp_path / "s.py", FAULTY.format(ranks="01", fault=fault, stamp="/dev/null"))
    space = write(tmp_path / "space.json", json.dumps([POINT | {"beta2": 0.5}, POINT]))
    flags = {"tuning_search_space": space, "num_tuning_trials": 2, "max_global_steps": 5}
    result = run.as_ranks(2, expect=1, submission_path=path, **flags)
    assert [result.json(number=n)["status"] for n in (1, 2)] == ["failed", "step_limit"]
    assert result.err.count("AssertionError: no such beta") == 1


@slow
def test_a_rank_that_exits_as_it_loads_ends_the_others(run, tmp_path):
    path = submission(
        tmp_path / "s.py", "import os, sys\nif os.environ['RANK'] == '1': sys.exit('no')"
    )
    result = run.as_ranks(2, expect=2, submission_path=path, hparams="{}")
    assert "Rank 1 failed, so all ranks stop. Importing" in result.err


@slow
def test_a_refusal_is_printed_once_and_ends_all_ranks_with_nothing_deleted(run):
    before = support.contents(run().root)
    refusal = run.as_ranks(3, expect=2).err
    assert refusal.count("--overwrite") == refusal.count("--resume_last_run") == 1
    assert support.contents(run.root / "study") == before

    commands = [run.command(rng_seed=seed) for seed in (1, 2)]
    with Processes(commands, support.rank_variables(2)) as ranks:
        assert "on rank 1 --rng_seed is 2, not 1" in run.result_of(ranks, expect=2).err
    refusal = run.as_ranks(2, expect=2, global_batch_size=7, overwrite=True).err
    assert refusal.count("Batch size 7 does not divide among 2 devices; use 6 or 8.") == 1


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (["submission_runner.py"], "submission_runner.py"),
        (["/env/bin/algoperf", "run"], "-m algoperf run"),
    ],
)
def test_the_command_for_several_gpus_is_the_users_own(monkeypatch, program, expected):
    monkeypatch.setattr(sys, "argv", [*program, '--hparams={"a": 1}'])
    assert pytorch.torchrun_command(8) == (
        f"""torchrun --standalone --nproc_per_node=8 {expected} '--hparams={{"a": 1}}'"""
    )
