"""Tests signals, restarts by torchrun, and the watchdog."""

import os
import signal
import time

import psutil
import pytest

from algoperf.runner import evaluation
from tests import support
from tests.runner.resume.common import RESTLESS, checkpoint_steps, outcome
from tests.support import POINT, Processes, submission, write

slow = pytest.mark.slow
FLAGS = {"max_global_steps": 12, "eval_every_steps": 4, "checkpoint_every_steps": 100}
SIGNALLED = """
    import os, time
    from algoperf.algorithms.baselines.external_tuning import pytorch_nadamw_full_budget as base
    from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import *
    def update_params(**arguments):
        if [str(arguments["global_step"])] == (order := os.environ.get("SIGNAL", "").split())[:1]:
            if os.environ.get("RANK", "1") == "1":
                os.kill(os.getppid() if order[2:] else os.getpid(), int(order[1]))
                time.sleep(0.5 * len(order[2:]))
        return base.update_params(**arguments)
    def prepare_for_eval(optimizer_state, current_param_container, model_state, **_):
        next(current_param_container.parameters()).data.mul_(0.9)
        return optimizer_state, current_param_container, model_state
"""


@pytest.fixture
def flags(tmp_path):
    return {"submission_path": write(tmp_path / "s.py", SIGNALLED), "hparams": POINT, **FLAGS}


@pytest.mark.parametrize(
    ("number", "step"), [(signal.SIGTERM, 5), (signal.SIGUSR2, 0), (signal.SIGINT, 7)]
)
@pytest.mark.slow
def test_a_signal_saves_at_the_next_step_and_the_resume_is_exact(
    run, flags, monkeypatch, tmp_path, number, step
):
    space = write(tmp_path / "space.json", f"[{POINT}, {POINT}]".replace("'", '"'))
    flags |= {"hparams": None, "tuning_search_space": space, "num_tuning_trials": 2}
    monkeypatch.setenv("SIGNAL", f"{step} {number.value}")
    stopped = run(expect=143, **flags)
    assert (stopped.json()["status"], checkpoint_steps(stopped.root)) == ("interrupted", [step + 1])
    assert "To go on, add --resume_last_run" in stopped.err
    assert not stopped.trial().with_name("trial_2").exists()
    monkeypatch.delenv("SIGNAL")
    resumed = run(resume_last_run=True, **flags)
    assert outcome(resumed) == outcome(run(experiment_name="unbroken", **flags))


def test_a_long_eval_gives_way_to_the_checkpoint_and_is_done_again(run, flags, monkeypatch):
    expected = outcome(run(experiment_name="unbroken", eval_batch_size=100, **flags))
    between = evaluation.Evaluator.between_batches

    def signalling(self):
        if self.batches == 13:
            os.kill(os.getpid(), signal.SIGTERM)
        between(self)

    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "_GRACE_SEC", 0)
        patch.setattr(evaluation.Evaluator, "between_batches", signalling)
        stopped = run(expect=143, eval_batch_size=100, **flags)
    assert ([r["global_step"] for r in stopped.rows()], checkpoint_steps(stopped.root)) == (
        [1],
        [4],
    )
    assert outcome(run(resume_last_run=True, eval_batch_size=100, **flags)) == expected


@slow
def test_a_signal_to_torchrun_or_to_one_rank_saves_all_ranks(run, flags):
    expected = outcome(run.as_ranks(2, experiment_name="unbroken", **flags))
    command = run.command(launcher=support.torchrun(2), **flags)
    with Processes([command], [{"SIGNAL": f"1 {signal.SIGTERM.value} to torchrun"}]) as torchrun:
        _, _, err = torchrun.finish()
    assert "forcefully" not in err
    flags["resume_last_run"] = True
    stopped = run.as_ranks(2, expect=143, env={"SIGNAL": f"8 {signal.SIGUSR2.value}"}, **flags)
    assert checkpoint_steps(stopped.root) == [4, 11]  # The ranks agree two steps later.
    assert outcome(run.as_ranks(2, **flags)) == expected


@pytest.mark.full
def test_torchrun_recovers_by_itself_from_two_kills(run):
    flags = {**RESTLESS, "max_global_steps": 150, "eval_every_steps": 50, "overwrite": True}
    flags |= {"checkpoint_every_steps": 10, "workload_config": {"max_allowed_runtime_sec": 600}}
    command = run.command(launcher=support.torchrun(2, "--max-restarts=2"), **flags)
    with Processes([command]) as torchrun:
        for victim in (1, 0):
            step = max(checkpoint_steps(run.root), default=0) + 20
            torchrun.wait_until(lambda: step in checkpoint_steps(run.root))  # noqa: B023
            sorted(psutil.Process(torchrun[0].pid).children(), key=lambda p: p.pid)[victim].kill()
            time.sleep(1)
        result = run.result_of(torchrun)
    assert result.err.count("--overwrite is ignored") == result.json()["goodput"]["restarts"] == 2
    assert outcome(result) == outcome(run.as_ranks(2, experiment_name="unbroken", **flags))


@slow
def test_a_second_ctrl_c_does_not_wait_for_the_step(run, tmp_path):
    path = submission(
        tmp_path / "s.py", "import time", update="print('in', flush=True); time.sleep(99)"
    )
    with Processes([run.command(submission_path=path, hparams="{}")]) as process:
        process.wait_until(lambda: any("in\n" in p.read_text() for p in run.root.rglob("*.log")))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGINT):
            assert not process.have_ended()
            process[0].send_signal(number)
            time.sleep(1.1)
        assert run.result_of(process, expect=143).json()["status"] == "interrupted"


@slow
def test_the_watchdog_shows_every_thread_of_a_hung_step_once(run, tmp_path):
    body = """
        import threading, time
        def stuck_loader():
            time.sleep(2.5)
    """
    select = """
        if step == 2:
            (thread := threading.Thread(target=stuck_loader, name="mine")).start()
            thread.join()
        return next(input_queue)
    """
    path = submission(tmp_path / "s.py", body, select=select)
    result = run(submission_path=path, hparams="{}", watchdog_sec=1)
    (report,) = result.err.split("s in 'Data selection' at step 2. It may be hung")[1:]
    assert all(part in report for part in ("Thread mine", "in stuck_loader", "in data_selection"))
    assert result.json()["status"] == "step_limit"
