"""A real Slurm as sites have it: with their variables, their limits and their outages.

These tests are about scheduling, so a shell script stands in for the jobs' Python interpreter.
"""

import itertools
import os
import shutil
import sys

import pytest

from algoperf.suites.executors.base import JobState, TransientError
from algoperf.suites.executors.slurm import Slurm, SlurmCommand
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import plan_jobs
from algoperf.suites.suite import load_suite
from tests import support
from tests.distributed.slurm import ask, frozen_controller
from tests.suites.common import AWKWARD_NAME

pytestmark = pytest.mark.slow

TIMED_OUT = "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation"


def interpreter(bench, body):
    """Returns the flags for a suite whose jobs each run `body`, and then fail."""
    path = bench.program("job", f'[ "$1" = -c ] && exit\ncd {bench.folder}\n{body}')
    return "--executor=slurm", f"--python={path}", "--max_restarts=0"


def executor_and_jobs(bench, **options):
    suite = load_suite(str(bench.path), {"executor": "slurm"} | options, {})
    return Slurm(suite.options, bench.root / "logs"), plan_jobs(suite, bench.root)


def submit(executor, jobs, running=()):
    handles = []
    for batch in executor.submit(jobs, running):
        handles += [handle for _, handle in batch]
        executor.confirm()
    return handles


def all_jobs():
    return sorted(ask("squeue", "-hr", "--states=all", "-o%i").split())


def wrap_sbatch(bench, monkeypatch, first_call):
    """Makes the first call of sbatch run `first_call`, in which `submit` is the real one."""
    marker = bench.folder / "called"
    body = f"""
        arguments=("$@"); submit() {{ {shutil.which("sbatch")} "${{arguments[@]}}"; }}
        if [ -e {marker} ]; then submit; else touch {marker}; {first_call}; fi"""
    monkeypatch.setenv("PATH", f"{bench.program('sbatch', body).parent}:{os.environ['PATH']}")


def test_variables_hide_no_job_and_leave_the_sites_defaults(bench, cluster, monkeypatch):
    variables = {
        **dict.fromkeys(("SQUEUE_PARTITION", "SCANCEL_PARTITION"), "debug"),
        **dict.fromkeys(("SQUEUE_NAMES", "SQUEUE_ACCOUNT", "SCANCEL_NAME", "SCANCEL_ACCOUNT"), "x"),
        **dict.fromkeys(("SQUEUE_STATES", "SCANCEL_STATE"), "running"),
        **dict.fromkeys(("SBATCH_WAIT", "SBATCH_NO_REQUEUE", "SCANCEL_INTERACTIVE"), "1"),
        **{"SQUEUE_FORMAT2": "name", "SBATCH_ARRAY_INX": "5-9", "SBATCH_TIMELIMIT": "1"},
        **{"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "other"},
    }
    executor, jobs = executor_and_jobs(bench, slurm_args="--hold", slurm_time="2h")
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        handles = submit(executor, jobs[:2]) + submit(executor, jobs[2:])
        assert set(executor.states(handles).values()) == {JobState.QUEUED}
        executor.stop(handles[:1])
        assert list(executor.states(handles).values()) == ["ended", "queued", "queued"]
    rows = ask("squeue", "-hr", "-o%i %a %P %l").splitlines()
    assert sorted(rows) == [f"{handle} lab other 2:00:00" for handle in handles[1:]]
    assert "Requeue=1" in ask("scontrol", "show", "job", handles[2])
    assert executor.states(["999"]) == {"999": JobState.ENDED}


def test_the_jobs_of_another_user_have_not_ended(bench, cluster, monkeypatch):
    executor, jobs = executor_and_jobs(bench, slurm_args="--hold")
    handles = submit(executor, jobs)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: 65534)
        assert set(executor.states(handles).values()) == {JobState.QUEUED}


@pytest.mark.parametrize(
    "body", ["exit 1", "kill -9 $$", "echo Down for maintenance", "echo Socket timed out >&2"]
)
def test_a_broken_squeue_ends_no_job(bench, monkeypatch, body):
    monkeypatch.setenv("PATH", f"{bench.program('squeue', body).parent}:{os.environ['PATH']}")
    with pytest.raises(OSError, match="squeue"):
        Slurm(SuiteOptions(), bench.root).states(["1_0"])


def test_a_controller_that_answers_late_gets_each_job_once(bench, start_cluster):
    start_cluster("MessageTimeout=1")
    executor, jobs = executor_and_jobs(bench, slurm_args="--hold")
    with frozen_controller():
        with pytest.raises(TransientError, match="timed out"):
            submit(executor, jobs)
        with pytest.raises(TransientError, match="timed out"):
            executor.states(["1_0"])
    support.wait_until(all_jobs)
    restarted_executor, _ = executor_and_jobs(bench, slurm_args="--hold")
    assert submit(restarted_executor, jobs) == all_jobs() == ["1_0", "1_1", "1_2"]


@pytest.mark.parametrize(
    "first_call",
    [
        f"echo {TIMED_OUT} >&2; exit 1",
        pytest.param(f"submit >/dev/null; echo {TIMED_OUT} >&2; exit 1", marks=pytest.mark.full),
    ],
)
def test_the_driver_tries_again_to_submit(bench, cluster, monkeypatch, first_call):
    wrap_sbatch(bench, monkeypatch, first_call)
    printed = bench.run(*interpreter(bench, "echo ran >>runs"), "--trials=1", expect=1)
    assert "will try again in 1 s" in printed.err
    assert (all_jobs(), (bench.folder / "runs").read_text()) == (["1"], "ran\n")


@pytest.mark.full
def test_a_driver_that_is_killed_while_it_submits_leaves_no_duplicates(bench, cluster, monkeypatch):
    wrap_sbatch(bench, monkeypatch, "submit; kill -9 $PPID")
    more = *interpreter(bench, ""), "--slurm_args=--hold"
    with bench.start(*more) as driver:
        assert driver.finish()[0] == [-9]
    with bench.start(*more) as driver:
        driver.wait_until(bench.handles)
    assert bench.handles() == all_jobs() == ["1_0", "1_1", "1_2"]


@pytest.mark.full
def test_jobs_that_were_cancelled_just_after_sbatch_are_not_taken_up(bench, cluster, monkeypatch):
    wrap_sbatch(bench, monkeypatch, "kill -INT $PPID; submit")
    more = *interpreter(bench, "echo ran >>runs"), "--trials=1"
    bench.run(*more, "--slurm_args=--hold", expect=143)
    bench.ask("cancel")
    bench.run(*more, expect=1)
    assert (all_jobs(), (bench.folder / "runs").read_text()) == (["1", "2"], "ran\n")


@pytest.mark.full
def test_jobs_that_can_never_start_get_one_warning(bench, start_cluster, caplog):
    start_cluster("PartitionName=short Nodes=ALL MaxTime=60 State=UP")
    executor, jobs = executor_and_jobs(bench, slurm_partition="short")
    handles = submit(executor, jobs)
    support.wait_until(lambda: ask("squeue", "-ho%r") == "PartitionTimeLimit")
    for _ in range(2):
        assert set(executor.states(handles).values()) == {JobState.QUEUED}
    assert caplog.text.count("PartitionTimeLimit") == 1


@pytest.mark.full
def test_a_job_that_arrives_after_it_was_given_up_runs_nothing(bench, cluster, monkeypatch):
    late_script = bench.folder / "late.sh"
    wrap_sbatch(bench, monkeypatch, f'cp "${{@: -1}}" {late_script}; echo {TIMED_OUT}; exit 1')
    bench.run(*interpreter(bench, "echo ran >>runs"), "--trials=1", expect=1)
    ask("sbatch", "--output=/dev/null", str(late_script))
    support.wait_until(lambda: not ask("squeue", "-h"))
    assert "had withdrawn it" in (bench.root / "_suite/logs/slurm/2_0_log.err").read_text()
    assert (bench.folder / "runs").read_text() == "ran\n"


def test_a_lasting_refusal_is_not_tried_again(bench, cluster):
    printed = bench.run(*interpreter(bench, ""), "--slurm_partition=standby", expect=1)
    assert "invalid partition specified: standby" in printed.err
    assert "try again" not in printed.err


def test_arrays_shrink_to_what_the_site_allows(bench, start_cluster):
    start_cluster("MaxArraySize=2")
    executor, jobs = executor_and_jobs(bench, slurm_args="--hold")
    assert len(submit(executor, jobs)) == len(all_jobs()) == 3


def test_parallel_limits_all_arrays_together(bench, cluster):
    executor, jobs = executor_and_jobs(bench, slurm_args="--hold", parallel=2)
    handles = submit(executor, jobs)
    assert "ArrayTaskThrottle=2" in ask("scontrol", "show", "job", "1")
    assert submit(executor, jobs, running=handles[:2]) == []
    assert len(submit(executor, jobs, running=handles[:1])) == 1
    executor.stop(handles[:1])
    executor_and_jobs(bench, parallel=1)[0].apply_parallel(handles[1:])
    assert "ArrayTaskThrottle=1" in ask("scontrol", "show", "job", handles[2])


@pytest.mark.full
def test_parallel_holds_across_arrays_retries_and_drivers(bench, start_cluster):
    start_cluster(nodes=2)
    support.write(bench.path, 'submissions = ["nadamw"]\nworkloads = ["digits"]\ntrials = 3')
    # The two frameworks need different resources, and so cannot share an array.
    more = interpreter(bench, "[ $SLURM_PROCID = 0 ] || exit; echo 1 >>log; sleep 2; echo -1 >>log")
    more += "--frameworks=pytorch,jax", "--ranks=2", "--parallel=2", "--max_restarts=1"
    with bench.start(*more) as driver:
        driver.wait_until((bench.folder / "log").exists)
    bench.run(*more, expect=1)
    changes = list(map(int, (bench.folder / "log").read_text().split()))
    assert changes.count(1) >= 12
    assert max(itertools.accumulate(changes)) == 2


@pytest.mark.parametrize(
    "name", [AWKWARD_NAME, pytest.param(f"{AWKWARD_NAME} \\", marks=pytest.mark.full)]
)
def test_a_folders_name_stays_text(bench, cluster, monkeypatch, name):
    monkeypatch.chdir(bench.folder)
    bench.root = bench.folder / name
    wrap_sbatch(bench, monkeypatch, f"submit >/dev/null; echo {TIMED_OUT}; exit 1")
    more = interpreter(bench, "printf '%s\\0' \"$@\" >arguments; echo error: the end >&2")
    assert "failed: the end" in bench.run(*more, "--trials=1", expect=1).err
    arguments = (bench.folder / "arguments").read_bytes().decode().split("\0")
    assert f"--experiment_dir={bench.root}" in arguments
    assert all_jobs() == ["1"]
    assert {path.name for path in bench.folder.iterdir()} == {
        *(name, "arguments", "bin", "called", "sgd", "suite.toml")
    }


@pytest.mark.parametrize(
    "launcher",
    [
        ["srun"],
        pytest.param(["salloc"], marks=pytest.mark.full),
        pytest.param(
            ["sbatch", "--wait", "--array=7", "--output=/dev/null"], marks=pytest.mark.full
        ),
    ],
)
def test_a_driver_in_an_allocation_passes_none_of_it_on(bench, cluster, launcher):
    more = *interpreter(bench, "env >env$SLURM_PROCID"), "--trials=1", "--cores=3"
    script = bench.program("driver", 'export RANK=0 WORLD_SIZE=1 CUDA_VISIBLE_DEVICES=5\nexec "$@"')
    resources = "--ntasks=1", "--cpus-per-task=1", "--mem-per-cpu=0", "--job-name=driver"
    command = [*launcher, *resources, script, sys.executable, "-m", "algoperf"]
    site = {"SBATCH_EXPORT": "NONE"} if launcher == ["srun"] else {}
    with support.Processes([[*command, *bench.arguments(*more)]], [site | {"KEPT": 1}]) as driver:
        driver.wait_until((bench.folder / "env0").exists)
        driver.finish()
    lines = (bench.folder / "env0").read_text().splitlines()
    assert {"SLURM_CPUS_PER_TASK=3", "SLURM_CPUS_ON_NODE=3", "KEPT=1"} <= set(lines)
    inherited = "RANK=", "WORLD_SIZE=", "CUDA_VISIBLE_DEVICES=5", "SLURM_ARRAY", "SLURM_MEM_PER_CPU"
    assert not [line for line in lines if line.startswith(inherited)]


def test_srun_gives_each_rank_its_cores(bench, cluster):
    more = interpreter(bench, "scontrol show step $SLURM_JOB_ID.0 >step")
    # The job has all four of the node's cores, which a step takes unless srun is told a number.
    bench.run(*more, "--trials=1", "--slurm_args=--cpus-per-task=3 --exclusive", expect=1)
    assert " CPUs=3 " in (bench.folder / "step").read_text()


def test_a_job_that_an_earlier_release_has_queued_still_runs(bench, cluster, monkeypatch):
    monkeypatch.setenv("SUBMITIT_LOG_LEVEL", "NOCONFIG")  # Or it closes all log handlers.
    import submitit

    # This is how those releases' pickles name the class and its attributes.
    monkeypatch.setattr(SlurmCommand, "__module__", "algoperf.suites.executors.slurm")
    task = object.__new__(SlurmCommand)
    command = ["touch", str(bench.folder / "ran")]
    vars(task).update(_command=command, _max_restarts=3, _max_renewals=3)
    handle = submitit.SlurmExecutor(bench.root).submit(task).job_id
    executor = Slurm(SuiteOptions(), bench.root)
    support.wait_until(lambda: executor.states([handle]) == {handle: JobState.ENDED})
    assert (bench.folder / "ran").exists()
