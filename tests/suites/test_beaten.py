"""Tests stop_beaten_trials and score_only across the jobs of a suite."""

import json
import re
import shutil

import pytest

from algoperf.cli.main import main
from algoperf.suites.results import read_results
from tests import support
from tests.runner.test_beaten import RACING

SUITE = """
    submissions = ["sgd/submission.py"]
    workloads = ["digits"]
    trials = 2
    hardware = "cpu"
    parallel = 1
    score_only = true

    [flags]
    max_global_steps = 2000
    eval_every_steps = 15
    workload_config = {validation_target_value = 0.3, max_allowed_runtime_sec = 600}

    [expect]
    target = true
    accuracy = 0.999
"""
STUDY = "sgd/study_{}/digits_pytorch"


@pytest.fixture
def racing(bench):
    support.write(bench.path, SUITE)
    support.write(bench.submission, RACING)
    support.write(bench.file("tuning_search_space.json"), '[{"rate": 0.01}, {"rate": 1e-6}]')
    return bench


def test_score_only_stands_for_three_flags_that_others_override(racing):
    names = ("stop_beaten_trials", "validation_only", "save_intermediate_checkpoints")
    for more, expected in [
        ((), ["true", "true", "false"]),
        (("--novalidation_only",), ["true", "false", "false"]),
        (("--noscore_only", "--stop_beaten_trials"), ["true", None, None]),
    ]:
        for flags in racing.flags(*more).values():
            assert list(map(flags.get, names)) == expected


def test_only_a_suite_that_ranks_by_time_can_stop_beaten_trials(racing, capsys):
    assert "but this suite ranks by steps" in racing.run("--by=steps", expect=2).err
    arguments = racing.path, f"--experiment_dir={racing.root}", "--dry_run"
    assert "compares whole trials" in support.command(capsys, "calibrate", *arguments, expect=2).err


@pytest.mark.slow
def test_jobs_stop_with_no_driver_and_count_as_done_while_they_are_beaten(racing):
    racing.run_by_hand()
    winner, loser = (f"{STUDY.format(0)}/trial_{number}" for number in (1, 2))
    assert racing.summary(loser)["status"] == "beaten"
    assert racing.commands() == {}
    checks = json.loads(racing.run("--json").out)["checks"]
    assert {check["check"]: check["outcome"] for check in checks} == {
        "finishes": "passed",
        "target": "passed",
        "accuracy": "skipped",
    }
    assert racing.states() == ["done", "done"]
    assert list(racing.commands("--nostop_beaten_trials")) == [loser]

    record = racing.root / "_suite/suite.json"
    with_flag = record.read_text()
    record.write_text(re.sub(r'(?<="stop_beaten_trials": )true', "false", with_flag))
    assert racing.states() == ["done", "stopped"]
    record.write_text(with_flag)

    shutil.rmtree(racing.root / winner)
    assert list(racing.commands()) == [winner, loser]
    job = racing.ask("status")["jobs"][loser]
    assert (job["state"], job["remark"]) == ("stopped", "beaten, but due to be resumed")


@pytest.mark.slow
def test_a_winner_that_the_suite_no_longer_lists_beats_nothing(racing):
    support.write(racing.file("tuning_search_space.json"), '[{"rate": 1e-6}, {"rate": 0.01}]')
    for flags in reversed(racing.flags().values()):
        assert main(["run", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    loser = f"{STUDY.format(0)}/trial_1"
    assert racing.summary(loser)["status"] == "beaten"
    assert read_results(racing.root, [loser])[loser].has_lost_its_winner


@pytest.mark.full
def test_a_suite_runs_the_last_studys_winner_first(racing):
    support.write(racing.file("tuning_search_space.json"), '[{"rate": 1e-6}, {"rate": 0.01}]')
    support.write(racing.path, SUITE.replace("accuracy = 0.999", ""))
    printed = racing.run("--studies=2", "--max_global_steps=400")
    assert re.findall(r"Started sgd/study_(\d)/\w+/trial_(\d)", printed.err) == [
        *(("0", "1"), ("0", "2"), ("1", "2"), ("1", "1"))
    ]
    assert racing.summary(f"{STUDY.format(1)}/trial_1")["status"] == "beaten"
