"""Tests launches that meet in one folder, folders that are not ours, and a disk that fills."""

import json
import resource
import subprocess

import pytest

from tests import support
from tests.runner.resume.common import as_if_killed, checkpoint_steps, outcome
from tests.support import Processes, submission, write

slow = pytest.mark.slow


@slow
def test_earlier_results_stop_a_launch_without_a_question(run):
    first = run()
    before = first.json()
    refusal = run.in_new_process(expect=2)
    assert all(flag in refusal.err for flag in ("--overwrite", "--resume_last_run"))
    assert first.json() == before
    run(append_timestamp=True)
    assert len(list(run.root.glob("study-20??-??-??-??-??-??/digits_pytorch/trial_1"))) == 1


def test_overwrite_removes_only_what_the_launch_would_write(run):
    folder = run(num_tuning_trials=3).trial().parent
    notes = [write(folder / name, "mine") for name in ("notes.txt", "trial_1/logs/a.txt")]

    def steps():
        summaries = sorted(folder.glob("*/summary.json"))
        return [json.loads(path.read_text())["global_step"] for path in summaries]

    run(num_tuning_trials=3, hparam_start_index=2, overwrite=True, max_global_steps=1)
    assert steps() == [3, 3, 1]
    result = run(overwrite=True, resume_last_run=True, max_global_steps=2)
    assert steps() == [2, 3, 1]
    assert "also has trial_2, trial_3, which this launch does not replace" in result.err
    assert checkpoint_steps(folder / "trial_1") == [1, 2]
    assert all(path.exists() for path in notes)


def test_a_folder_that_is_not_a_trials_is_left_alone(run):
    thesis = write(run.root / "study/digits_pytorch/trial_1/source/thesis.tex", "mine")
    write(thesis.parents[1] / "summary.json", "{}")
    assert "is not a trial's folder: it holds source" in run(overwrite=True, expect=2).err
    assert thesis.exists()


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
@pytest.mark.parametrize("stamped", [False, True])
def test_a_restart_resumes_though_the_command_says_overwrite(run, monkeypatch, variable, stamped):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    flags = {"overwrite": True, "checkpoint_every_steps": 2, "append_timestamp": stamped}
    result = run(**flags)
    if stamped:
        result.root = next(run.root.iterdir()).rename(run.root / "study-2001-01-01-00-00-00")
    as_if_killed(result, 2)
    monkeypatch.setenv(variable, "1")
    assert "resumes from step 2" in run(**flags).err
    monkeypatch.setenv("SLURM_JOB_ID", "8")  # Whose first attempt died before it could overwrite.
    assert "Tuning run 1/1" in (err := run(**flags).err)
    assert "resumes" not in err


@slow
def test_a_second_launch_cannot_touch_a_running_trial_but_another_slice_can_run(run, tmp_path):
    go = tmp_path / "go"
    wait = f"while hyperparameters.a == 1 and not os.path.exists({str(go)!r}): time.sleep(0.05)"
    flags = {"submission_path": submission(tmp_path / "s.py", "import os, time", update=wait)}
    flags |= {"tuning_search_space": write(tmp_path / "space.json", '[{"a": 1}, {"a": 2}]')}
    flags |= {"num_tuning_trials": 2, "workload_config": {"max_allowed_runtime_sec": 600}}
    with Processes([run.command(hparam_end_index=1, **flags)]) as first:
        first.wait_until(lambda: any(run.root.rglob("summary.json")))
        for flag in ("overwrite", "resume_last_run"):
            assert "Another launch is running" in run(expect=2, **flags, **{flag: True}).err
        run(hparam_start_index=1, overwrite=True, **flags)
        go.touch()
        result = run.result_of(first)
    assert [result.json(number=n)["status"] for n in (1, 2)] == ["step_limit"] * 2


GROWING = {"init": "import torch\nreturn [torch.zeros(1)]"}
GROWING["update"] = "optimizer_state[0] = optimizer_state[0].repeat(10)"


@slow
def test_a_full_disk_ends_the_launch_with_the_last_checkpoint_whole(run, tmp_path):
    flags = {"submission_path": submission(tmp_path / "s.py", **GROWING), "max_global_steps": 6}
    flags |= {"tuning_search_space": write(tmp_path / "space.json", "[{}, {}]")}
    flags |= {"checkpoint_every_steps": 1, "save_intermediate_checkpoints": False}
    flags |= {"num_tuning_trials": 2, "resume_last_run": True}

    def limit_files():  # To the writer it is as a quota is, and it needs no mount.
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    process = subprocess.run(
        run.command(**flags), preexec_fn=limit_files, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith("error: The disk is full")
    assert "Traceback" not in process.stderr
    assert checkpoint_steps(run.root) == [4]
    assert not [*run.root.rglob("*.draft"), *run.root.rglob("trial_2")]
    resumed = run(**flags)
    assert "resumes from step 4" in resumed.err
    assert outcome(resumed) == outcome(run(experiment_name="roomy", **flags))


def test_a_trial_of_the_references_is_not_resumed(run):
    folder = run.root / "study/digits_pytorch/trial_1"
    before = write(folder / "eval_measurements.csv", "score\n1\n").read_bytes()
    assert "it has results but no summary.json" in run(resume_last_run=True, expect=2).err
    assert support.contents(folder) == {"eval_measurements.csv": before}
