"""Real jobs on a real Slurm."""

import json

import pytest

from tests import support
from tests.distributed.slurm import ask
from tests.suites.common import TRIALS
from tests.suites.test_beaten import racing  # noqa: F401 - a fixture

pytestmark = pytest.mark.slow


def handle(bench, name):
    return bench.records()[name]["handle"]


def test_a_suite_survives_both_kinds_of_requeue_with_the_same_results(bench, cluster):
    expected = bench.unbroken_hashes()
    bench.file("hold").touch()
    with bench.start("--executor=slurm", "--slurm_args=--comment='a $(b)'") as driver:
        # A preemption, and then the warning that comes before the end of an allocation.
        for event in (["scontrol", "requeue"], ["scancel", "--signal=USR2"]):
            driver.wait_until(bench.file("held").exists)
            job = handle(bench, TRIALS[1])
            ask(*event, job)
            support.wait_until(lambda job=job: ask("squeue", "-hj", job, "-o%T") == "PENDING")
            assert bench.summary(TRIALS[1])["status"] == "interrupted"
            assert bench.states()[1] == "queued"
            assert ask("squeue", "-hj", job, "-o%k") == "a $(b)"
            bench.file("held" if "requeue" in event else "hold").unlink()
            ask("scontrol", "update", f"JobId={job}", "StartTime=now")  # Or it waits two minutes.
        statuses, _, err = driver.finish()
    assert statuses == [0], err
    assert bench.hashes() == expected
    assert bench.summary(TRIALS[1])["goodput"]["restarts"] == 2


@pytest.mark.full
def test_a_queued_job_refuses_edited_code_with_no_driver_watching(bench, cluster):
    more = "--executor=slurm", "--trials=1", "--slurm_args=--hold --wait"
    with bench.start(*more) as driver:
        record = bench.root / "_suite/suite.json"
        driver.wait_until(lambda: record.exists() and handle(bench, TRIALS[0]))
        driver[0].terminate()
        assert "The jobs keep running" in driver.finish()[2]
    bench.submission.write_text(bench.submission.read_text().replace("0.9", "0.8"))
    assert "has changed since that job was submitted" in bench.run(*more, expect=2).err
    ask("scontrol", "release", handle(bench, TRIALS[0]))
    support.wait_until(lambda: bench.states() == ["stopped"])
    (log,) = bench.root.rglob("*_log.err")
    assert "is not as it was when the suite started" in log.read_text()
    assert not (bench.root / "sgd").exists()


@pytest.mark.full
def test_a_job_of_two_ranks_outlives_its_driver_until_it_is_cancelled(bench, cluster):
    bench.run_by_hand("--trials=1")
    bench.file("hold").touch()
    refusal = bench.run("--executor=slurm", "--slurm_partition=x", "--ranks=2", expect=1).err
    assert "invalid partition" in refusal
    with bench.start("--executor=slurm", "--trials=2", "--ranks=2") as driver:
        driver.wait_until(bench.file("held").exists)
        driver[0].terminate()
        assert driver.finish()[0] == [143]
    assert bench.states() == ["done", "running"]
    assert "still has jobs on slurm" in bench.run("--trials=2", "--ranks=2", expect=2).err
    assert bench.ask("cancel") == {"stopped": [TRIALS[1]]}
    support.wait_until(lambda: bench.states() == ["done", "stopped"])
    summary = bench.summary(TRIALS[1])
    assert (summary["status"], summary["process_count"]) == ("interrupted", 2)


@pytest.mark.full
def test_a_job_of_an_array_is_beaten_and_is_later_resumed(racing, cluster):  # noqa: F811
    winner, loser = TRIALS[:2]
    support.write(racing.path, racing.path.read_text().replace("accuracy = 0.999", ""))
    scores = json.loads(racing.run("--executor=slurm", "--json").out)["scores"]
    beaten, hit_sec = racing.summary(loser), racing.summary(winner)["time_to_target_sec"]
    assert beaten["status"] == "beaten"
    assert beaten["submission_sec"] > hit_sec
    assert racing.states() == ["done", "done"]

    limit = max(beaten["global_step"], racing.summary(winner)["global_step"]) + 20
    more = "--executor=slurm", "--nostop_beaten_trials", f"--max_global_steps={limit}", "--json"
    assert json.loads(racing.run(*more).out)["scores"]["times"] == scores["times"]
    resumed = racing.summary(loser)
    assert (resumed["status"], resumed["global_step"]) == ("step_limit", limit)
    assert [job["launches"] for job in racing.ask("status")["jobs"].values()] == [1, 2]


@pytest.mark.full
def test_a_job_on_two_nodes_gives_what_its_ranks_give_under_torchrun(bench, start_cluster):
    start_cluster(nodes=2)
    more = "--trials=1", "--max_global_steps=30"
    bench.run(*more, "--ranks=2", "--cores=2", f"--experiment_dir={bench.folder / 'torchrun'}")
    bench.run(*more, "--executor=slurm", "--nodes=2")
    assert ask("squeue", "-h", "--states=all", "-o%N %T") == "node[0-1] COMPLETED"
    summary, peer = bench.summary(TRIALS[0]), bench.summary(TRIALS[0], bench.folder / "torchrun")
    assert summary["process_count"] == 2
    for name in ("params_sha256", "best_validation_value"):
        assert summary[name] == peer[name]
