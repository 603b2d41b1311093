"""Tests the driver when starting a job, polling it or reaching the bucket is slow or fails."""

import time

import pytest

from algoperf.cli.main import main
from algoperf.errors import OutageError
from algoperf.records.suite_folder import SuiteFolder
from algoperf.suites import driver
from algoperf.suites.executors.local import Local
from algoperf.suites.state import SuiteState


def one_job(bench, body):
    """Returns the flags for a suite of one job, which runs `body` and then fails."""
    script = f'[ "$1" = -c ] && exit\ncd {bench.folder}\n{body}\necho error: the end'
    return f"--python={bench.program('job', script)}", "--trials=1", "--max_restarts=0"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (SuiteFolder, "is_cancelled"),
        (SuiteFolder, "write_state"),
        (driver, "read_result"),
        (driver, "require_same_sources"),
    ],
)
def test_the_driver_waits_out_an_outage_wherever_it_meets_one(bench, monkeypatch, owner, name):
    use_bucket, outages = getattr(owner, name), [OutageError("The bucket is out of reach.")]

    def fail_once(*arguments):
        if (bench.root / "_suite/logs").exists() and outages:  # A job has been started.
            raise outages.pop()
        return use_bucket(*arguments)

    monkeypatch.setattr(owner, name, fail_once)
    err = bench.run(*one_job(bench, "echo ran >>runs"), expect=1).err
    assert "the suite waits for the bucket" in err
    assert "failed: the end" in err
    assert (bench.folder / "runs").read_text() == "ran\n"


@pytest.mark.slow
def test_the_time_before_a_job_starts_is_not_charged_to_it(bench, monkeypatch):
    start = Local._start
    monkeypatch.setattr(Local, "_start", lambda *arguments: time.sleep(1.1) or start(*arguments))
    err = bench.run(*one_job(bench, "sleep 0.4"), "--time_limit=1s", expect=1).err
    assert "failed: the end" in err


@pytest.mark.full
def test_a_job_that_finishes_as_the_suite_starts_is_not_launched_again(bench, monkeypatch):
    more = "--trials=1", "--max_global_steps=2"
    (flags,) = bench.flags(*more).values()
    poll = SuiteState.states

    def finish_during_the_poll(*_):
        monkeypatch.setattr(SuiteState, "states", poll)
        assert main(["run", *(f"--{name}={value}" for name, value in flags.items())]) == 0
        return {}

    monkeypatch.setattr(SuiteState, "states", finish_during_the_poll)
    bench.run(*more)
    assert [record["launches"] for record in bench.records().values()] == [0]
