"""Tests trials whose files are changed or removed, while they run or before they resume."""

import json
import shutil
import subprocess

import numpy as np
import pytest

from algoperf.records.checkpoints import Checkpoints
from tests import support
from tests.runner.resume.common import as_if_killed, checkpoint_steps, outcome
from tests.support import submission, write

pytestmark = pytest.mark.slow

STEPPED = {"max_global_steps": 8, "eval_every_steps": 2}
EVAL_STEPS = [1, 2, 4, 6, 8]
FORMATS = support.ROOT / "tests" / "formats"


def meddling(run, command, **flags):
    """Returns the flags of a run in which a shell command runs in trial 1's folder in step 5."""
    update = f"""
        workload.metrics_logger.append_scalar_metrics({{"step": global_step}}, global_step)
        if global_step == 4 and hyperparameters.meddles:
            subprocess.run({command!r}, shell=True, check=True, cwd={str(trial_of(run))!r})
    """
    path = submission(run.root.with_name("s.py"), "import subprocess", update=update)
    return {"submission_path": path, "hparams": {"meddles": True}} | STEPPED | flags


def trial_of(run):
    return run.root / "study/digits_pytorch/trial_1"


@pytest.mark.parametrize(
    "command",
    [
        "sed -i '' *.csv *.jsonl events.* logs/*",
        "sed -i 2d *.csv *.jsonl *.json source/*",
        "truncate -s 9 *.csv *.json* events.* source/*",
        "for f in *.csv *.json* source/*; do printf X | dd of=$f bs=1 seek=9 conv=notrunc; done",
        "rm -r *.* source logs",
        'rm -r "$PWD"',
        "mv ../../../study ../../../../moved",
    ],
)
def test_whatever_happens_to_a_running_trials_files_they_end_up_whole(run, command):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = meddling(run, command)
    result = run(**flags)
    folder = result.trial()
    assert "while its trial ran" in result.err
    assert [row["global_step"] for row in result.rows()] == EVAL_STEPS
    assert result.rows() == Checkpoints(folder).open(8).progress["logs"]["evals"]
    assert result.rows() == list(map(json.loads, (folder / "evals.jsonl").read_text().splitlines()))
    rows = result.rows("measurements.csv")
    assert [row["step"] for row in rows if "step" in row] == list(range(8))
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars("step")] == list(range(8))
    assert result.json("hparams.json") == {"meddles": True}
    assert result.json("flags_0.json")["rng_seed"] == result.json("meta_data_0.json")["rng_seed"]
    assert (folder / "source/s.py").read_bytes() == flags["submission_path"].read_bytes()
    assert (folder / "logs/rank_0.log").read_text().count("Time since start") == len(EVAL_STEPS)
    assert "has finished already" in run(resume_last_run=True, **flags).err


def test_an_undisturbed_trial_and_its_resume_mend_nothing(run):
    first = run(**STEPPED)
    as_if_killed(first, 4)
    later = [run(resume_last_run=True, **STEPPED) for _ in range(2)]
    assert not any("changed or removed" in result.err for result in (first, *later))


def test_a_launch_fails_if_its_earlier_trials_were_removed(run, tmp_path):
    space = write(tmp_path / "space.json", '[{"meddles": false}, {"meddles": true}]')
    flags = meddling(run, "rm -rf ../../digits_pytorch", hparams=None, tuning_search_space=space)
    result = run(num_tuning_trials=2, expect=1, **flags)
    assert "error: The results of trial_1 were removed" in result.err
    assert [row["global_step"] for row in result.rows(number=2)] == EVAL_STEPS
    resumed = run(num_tuning_trials=2, resume_last_run=True, **flags)
    assert [resumed.json(number=n)["status"] for n in (1, 2)] == ["step_limit"] * 2


def test_a_launch_writes_nothing_over_a_trial_that_another_has_put_in_its_place(run):
    other = run(experiment_name="other").trial()
    expected = support.contents(other)
    command = f"cd ../../..; rm -r study; cp -r {other.parents[1]} study"
    result = run(expect=1, **meddling(run, command))
    assert "another launch has since taken it over" in result.err
    assert support.contents(result.trial()) == expected


def test_the_lock_comes_back_with_a_removed_folder(run, tmp_path):
    go, parent = tmp_path / "go", str(run.root)
    update = f"""
        if global_step == 1: shutil.rmtree({parent!r})
        while global_step == 2 and not os.path.exists({str(go)!r}): time.sleep(0.05)
    """
    path = submission(tmp_path / "s.py", "import os, shutil, time", update=update)
    flags = {"submission_path": path, "hparams": "{}", "eval_every_steps": 1}
    with support.Processes([run.command(**flags)]) as first:
        first.wait_until((trial_of(run) / "checkpoint_2").exists)
        assert "Another launch is running" in run(overwrite=True, expect=2, **flags).err
        go.touch()
        assert [row["global_step"] for row in run.result_of(first).rows()] == [1, 2, 3]


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "sed -i '3,$d' eval_measurements.csv",
        "rm eval_measurements.csv",
        "sed -i 1s/0/1/ evals.jsonl",
        "rm evals.jsonl",
    ],
)
def test_a_resume_gets_the_evals_from_whichever_file_has_them(run, command, is_finished):
    result = run(**STEPPED)
    expected, folder = outcome(result), result.trial()
    rows, early_lines = result.rows(), (folder / "evals.jsonl").read_text().splitlines()[:4]
    if not is_finished:
        as_if_killed(result, 6)
    subprocess.run(command, shell=True, check=True, cwd=folder)
    resumed = run(resume_last_run=True, **STEPPED)
    assert ("has finished already" if is_finished else "resumes from step 6") in resumed.err
    assert outcome(resumed) == expected
    assert resumed.rows()[:4] == rows[:4]
    stored_rows = Checkpoints(folder).open(8).progress["logs"]["evals"]
    assert list(map(json.dumps, stored_rows[:4])) == early_lines


def test_with_both_files_cut_a_trial_goes_back_to_a_checkpoint_whose_evals_they_have(run):
    result = run(**STEPPED)
    expected = outcome(result)
    as_if_killed(result, 6)
    subprocess.run("sed -i '4,$d' eval*.*", shell=True, check=True, cwd=result.trial())
    resumed = run(resume_last_run=True, **STEPPED)
    assert "neither evals.jsonl nor eval_measurements.csv has its evals whole" in resumed.err
    assert "resumes from step 4" in resumed.err
    assert outcome(resumed) == expected


@pytest.mark.parametrize("command", ["truncate -s 999", "sed -i 3s/0/1/", "sed -i 1d", "rm"])
def test_a_resume_says_that_earlier_measurements_are_damaged(run, command):
    as_if_killed(result := run(**STEPPED), 6)
    subprocess.run(f"{command} measurements.csv", shell=True, check=True, cwd=result.trial())
    resumed = run(resume_last_run=True, **STEPPED)
    assert "measurements.csv was changed or removed after the checkpoint" in resumed.err
    assert resumed.rows()[-1] in resumed.rows("measurements.csv")


def test_a_manifest_does_not_grow_with_the_evals(run):
    folder = run(max_global_steps=12, eval_every_steps=1).trial()
    early, late = ((folder / f"checkpoint_{n}/checkpoint.json").stat().st_size for n in (2, 12))
    assert late - early < 100  # One eval's row takes about 500 bytes.


@pytest.mark.parametrize("is_finished", [False, True])
def test_the_next_launch_removes_the_drafts_that_a_kill_left(run, is_finished):
    result = run(**STEPPED)
    if not is_finished:
        as_if_killed(result, 6)
    for name in (".summary.json.77.draft", ".checkpoint_8.draft/model.npz", ".notes"):
        write(result.trial() / name, "half")
    run(resume_last_run=True, **STEPPED)
    assert [path.name for path in result.trial().glob(".*")] == [".notes"]
    assert checkpoint_steps(result.trial()) == EVAL_STEPS


def test_a_stored_trial_of_format_2_resumes(run):
    shutil.copytree(FORMATS / "checkpoint_2", run.root / "study")
    flags = {"submission_path": FORMATS / "checkpoint_1/submission.py", "hparams": "{}"}
    flags |= {"max_global_steps": 4, "eval_every_steps": 2}
    flags |= {"workload_config": {"hidden_widths": [2]}}
    (trial_of(run) / "eval_measurements.csv").unlink()
    resumed, unbroken = run(resume_last_run=True, **flags), run(experiment_name="new", **flags)
    assert "resumes from step 2" in resumed.err
    assert [row["global_step"] for row in resumed.rows()] == [1, 2, 4]
    weights, expected = (np.load(r.trial() / "checkpoint_4/model.npz") for r in (resumed, unbroken))
    for name, values in expected.items():
        np.testing.assert_allclose(weights[name], values, atol=1e-6)
