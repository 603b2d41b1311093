"""Real jobs on this machine."""

import json
import os
import signal

import pytest

from algoperf import rules
from tests import support
from tests.suites.common import TRIALS

pytestmark = pytest.mark.slow


def launches(bench):
    return [job["launches"] for job in bench.ask("status")["jobs"].values()]


@pytest.mark.full
def test_after_a_kill_halfway_a_rerun_does_only_the_rest_with_the_same_results(bench):
    expected = bench.unbroken_hashes()
    bench.file("hold").touch()
    with bench.start("--parallel=1") as driver:
        driver.wait_until(bench.file("held").exists)
        assert bench.states() == ["done", "running", "waiting"]
        assert "Another `algoperf suite run`" in bench.run(expect=2).err
    bench.file("hold").unlink()
    first = support.contents(bench.root / TRIALS[0])
    support.wait_until(lambda: bench.states() == ["done", "stopped", "waiting"])

    assert "2 of 3 jobs are to run" in bench.run().out
    assert bench.hashes() == expected
    assert support.contents(bench.root / TRIALS[0]) == first
    assert launches(bench) == [1, 2, 1]
    assert bench.summary(TRIALS[1])["goodput"]["seconds"]["checkpoint_restore"] > 0


def test_a_crash_is_resumed_and_a_failure_is_retried_within_bounds_and_stops_no_other(bench):
    bench.run_by_hand("--trials=1")
    bench.file("crash").touch()
    bench.file("fail").touch()
    printed = bench.run("--max_restarts=1", expect=1).out
    assert f"FAILED {TRIALS[2]}: finishes: ValueError: out of luck" in printed
    assert (bench.states(), launches(bench)) == (["done", "done", "failed"], [0, 2, 2])
    assert list(bench.commands()) == TRIALS[2:]


@pytest.mark.parametrize(
    ("endings", "launch_count", "state"),
    [
        ("raise raise raise raise", 2, "failed"),
        pytest.param("kill kill kill", 4, "done", marks=pytest.mark.full),
        pytest.param("raise kill_early kill_early", 4, "done", marks=pytest.mark.full),
    ],
)
def test_only_an_error_that_repeats_is_not_restarted(bench, endings, launch_count, state):
    support.write(bench.file("endings"), endings)
    source = """
        import os, pathlib, torch
        from algoperf.training.pytorch import wrap

        path = pathlib.Path(__file__).with_name("endings")
        ending, *later_endings = path.read_text().split() or [None]
        path.write_text(" ".join(later_endings))
        if ending == "kill_early":
            os.kill(os.getpid(), 9)

        def make(params, h):
            if ending == "kill":
                os.kill(os.getpid(), 9)
            if ending == "raise":
                raise ValueError(f"{object()} is wrong")
            return torch.optim.SGD(params, h.rate)

        submission = wrap(make)
    """
    support.write(bench.submission, source)
    printed = bench.run("--trials=1", "--max_global_steps=2", expect=int(state == "failed")).out
    assert (bench.states(), launches(bench)) == ([state], [launch_count])
    assert ("It failed in this way twice" in printed) == (state == "failed")


def test_a_job_that_outlives_its_driver_is_taken_up_and_cancel_stops_both(bench):
    bench.run_by_hand("--trials=1")
    bench.file("hold").touch()
    with bench.start("--trials=2") as driver:
        driver.wait_until(bench.file("held").exists)
        record = bench.root / "_suite/suite.json"
        job = int(json.loads(record.read_text())["jobs"][TRIALS[1]]["handle"].split()[1])
        assert len(os.sched_getaffinity(job)) == 1
        driver[0].kill()
        driver[0].wait()
    try:
        refusal = bench.run("--trials=2", "--watchdog_sec=5", expect=2).err
        assert "is under way with watchdog_sec" in refusal
        with bench.start("--trials=2", "--max_restarts=7") as second:
            second.wait_until(lambda: '"max_restarts": 7' in record.read_text())
            assert bench.ask("cancel") == {"stopped": [TRIALS[1]]}
            assert second.finish()[0] == [143]
    except BaseException:
        os.kill(job, signal.SIGKILL)
        raise
    assert bench.summary(TRIALS[1])["status"] == "interrupted"
    assert (bench.states(), launches(bench)) == (["done", "stopped"], [0, 1])


@pytest.mark.full
def test_a_job_can_have_several_ranks(bench):
    support.need(len(os.sched_getaffinity(0)) > 1, "two cores")
    bench.run("--trials=1", "--ranks=2")
    assert bench.summary(TRIALS[0])["process_count"] == 2


@pytest.mark.full
@pytest.mark.parametrize("only", ["imagenet_vit", ""])
@pytest.mark.usefixtures("quick_compiles")
def test_functional_passes_on_each_workload_and_framework(bench, only):
    bench.path = "functional"
    printed = bench.run(f"--xla_python={support.xla_python()}", f"--workloads={only}", "--json").out
    passed = {c["subject"] for c in json.loads(printed)["checks"] if c["check"] == "finite"}
    bases = rules.load().base_workloads
    assert passed == {
        f"{entry}/study_0/{name}_{framework}/trial_1"
        for entry, framework, names in (
            ("nadamw", "pytorch", bases),
            ("nadamw", "jax", bases),
            ("nadamw_xla", "pytorch", bases),
            ("nadamw_xla_spatial", "pytorch", ["imagenet_resnet", "imagenet_vit"]),
        )
        for name in names
        if only in ("", name)
    }


@pytest.mark.parametrize(
    ("version", "jobs"),
    [
        ("1.0", 9),
        pytest.param("0.6", 8, marks=pytest.mark.full),
        pytest.param("0.5", 14, marks=pytest.mark.full),
    ],
)
def test_the_official_suite_runs_on_noise_and_gets_a_score(bench, version, jobs):
    bench.path = f"official_{version}_external"
    small = "--fake_data", "--workload_config=tiny", "--global_batch_size=32", "--hardware=cpu"
    short = "--studies=1", "--trials=1", "--max_global_steps=2", "--stop_at_target=false"
    printed = bench.run(*small, *short, "--json").out
    summaries = [json.loads(path.read_text()) for path in bench.root.rglob("summary.json")]
    assert [(s["rules"], s["global_step"]) for s in summaries] == [(version, 2)] * jobs
    scored = json.loads(printed)["scores"]
    assert set(scored["times"]["nadamw"]) == {s["workload"] for s in summaries}
    assert (bench.root / "_suite/report/scores.csv").read_text().count("nadamw") == 1


def test_a_passed_time_limit_fails_functional_by_name(bench):
    bench.path = "functional"
    more = "--workloads=imagenet_vit", "--frameworks=pytorch", "--max_global_steps=1000000"
    printed = bench.run(*more, "--time_limit=1s", expect=1).out
    assert (
        "imagenet_vit_pytorch/trial_1: time_limit: the job exceeded its time limit of 1s" in printed
    )
    assert 'failures="1"' in (bench.root / "_suite/junit.xml").read_text()
