"""Tests the files of a trial."""

import contextlib
import csv
import getpass
import hashlib
import json
import math
import os
import shutil
import subprocess

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import algoperf
from algoperf.errors import UsageError
from algoperf.records import machine
from algoperf.records.summary import read_summary
from algoperf.records.trial_writer import Provenance, TrialWriter
from algoperf.storage.files import write_json
from tests import support

NOTHING = Provenance(flags={}, meta_data={}, hyperparameters=None, sources={})


@pytest.fixture
def writer(tmp_path):
    writer = TrialWriter(tmp_path, NOTHING)
    yield writer
    writer.close()


def test_a_row_is_on_disk_at_once_and_new_columns_go_on_the_right(writer, tmp_path):
    writer.append_scalar_metrics({"loss": 1.5, "b": 2}, 0)
    writer.append_scalar_metrics({"z": math.nan, "a": 0.1}, 1, preemption_count=0)
    assert (tmp_path / "measurements.csv").read_text().splitlines() == [
        "b,global_step,loss,a,preemption_count,z",
        "2,0,1.5,,,",
        ",1,,0.1,0,nan",
    ]


def test_a_row_with_known_columns_is_appended_to_the_same_file(writer, tmp_path):
    writer.append_scalar_metrics({"loss": 1, "b": 2}, 0)
    with (tmp_path / "measurements.csv").open() as file:
        file.read()
        writer.append_scalar_metrics({"loss": 3}, 1)
        assert file.read() == ",1,3\n"


def test_a_cell_of_any_size_survives_a_new_column_and_a_resume(tmp_path):
    path, values = tmp_path / "measurements.csv", np.arange(8000) / 7
    with contextlib.closing(TrialWriter(tmp_path, NOTHING)) as writer:
        writer.append_scalar_metrics({"array": values, "text": 'a"\n,\r'}, 0)
        writer.append_scalar_metrics({"new": 1}, 1)
        marks = writer.marks() | {"evals": []}
        writer.append_scalar_metrics({'later, "odd"\n': 2, "too": 3}, 2)
    with contextlib.closing(TrialWriter(tmp_path, NOTHING, marks)) as writer:
        writer.append_scalar_metrics({"last": 4}, 3)
    assert path.read_bytes().decode() == (
        f'array,global_step,text,new,last\n"{values.tolist()}",0,"a""\n,\r",,\n,1,,1,\n,3,,,4\n'
    )


def test_a_draft_is_removed_only_once_it_is_surely_abandoned(tmp_path):
    old, fresh, other = (
        support.write(tmp_path / name, "half")
        for name in (".a[1].json.12.draft", ".a[1].json.13.draft", ".b.json.12.draft")
    )
    for path in (old, other):
        os.utime(path, (0, 0))
    write_json(tmp_path / "a[1].json", {})
    assert [path.exists() for path in (old, fresh, other)] == [False, True, True]


def test_scalars_of_any_framework_are_numbers_and_text_stays_text(writer, tmp_path):
    values = {
        "torch": torch.tensor(0.5, requires_grad=True).bfloat16(),
        "jax": jnp.array([0.25]),
        "numpy": np.float32(-2),
        "=name": '=HYPERLINK("x"),\n',
    }
    writer.append_scalar_metrics(values, np.int64(3), is_eval=True)
    with (tmp_path / "measurements.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    numbers = {"torch": "0.5", "jax": "0.25", "numpy": "-2.0", "global_step": "3"}
    assert row == numbers | {"'=name": '\'=HYPERLINK("x"),\n'}
    assert not (tmp_path / "eval_measurements.csv").exists()


def test_tensorboard_reads_the_events(writer, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logged = [(0, 0.5), (300, 1e300), (2**40, -3)]
    for step, value in logged:
        writer.append_scalar_metrics({"train/é": value, "note": "text"}, step)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in events.Scalars("train/é")] == [
        logged[0],
        (300, math.inf),
        logged[2],
    ]


def test_two_launches_cannot_write_one_trial(writer, tmp_path):
    with pytest.raises(UsageError, match="Another launch"):
        TrialWriter(tmp_path, NOTHING)


def test_a_trial_has_the_references_files_and_says_what_it_ran(run):
    result = run(rng_seed=0, experiment_name="a/study_0", max_global_steps=2)
    trial = result.trial()
    assert trial == run.root / "a/study_0/digits_pytorch/trial_1"
    assert sorted(path.name.split(".")[0] for path in trial.iterdir()) == [
        *["checkpoint_1", "checkpoint_2", "eval_measurements", "evals", "events", "flags_0"],
        *["hparams", "launches", "logs", "measurements", "meta_data_0", "source", "summary"],
    ]
    assert (trial / "eval_measurements.csv").read_text().splitlines()[0] == (
        "accumulated_eval_time,accumulated_logging_time,accumulated_submission_time,global_step,"
        "preemption_count,score,test/accuracy,test/loss,test/num_examples,total_duration,"
        "train/accuracy,train/loss,validation/accuracy,validation/loss,validation/num_examples"
    )
    assert all(row in result.rows("measurements.csv") for row in result.rows())

    space = support.BASELINES / "external_tuning/tuning_search_space.json"
    assert result.json("hparams.json") == json.loads(space.read_text())[0]
    flags, meta, summary = map(result.json, ["flags_0.json", "meta_data_0.json", "summary.json"])
    assert (flags["rng_seed"], meta["rng_seed"], flags["torch_compile"]) == (0, 0, False)
    assert (meta["workload.validation_target_value"], meta["workload.step_hint"]) == (0.97, 2000)
    assert (meta["version.torch"], meta["cpu_count"]) == (torch.__version__, os.cpu_count())
    source = space.with_name("pytorch_nadamw_full_budget.py")
    assert (trial / "source" / source.name).read_bytes() == source.read_bytes()
    assert meta["submission_sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    assert sum(summary["seconds"].values()) == pytest.approx(summary["wall_sec"])
    assert (summary["format_version"], summary["unofficial"]) == (1, [])


def test_a_summary_from_a_later_format_is_refused(tmp_path):
    support.write(tmp_path / "summary.json", '{"format_version": 2}')
    with pytest.raises(UsageError, match="newer algoperf"):
        read_summary(tmp_path)


@pytest.mark.parametrize("checkout", ["ours", "absent", "dubious", "no git"])
def test_the_commit_is_recorded_where_git_gives_it(tmp_path, monkeypatch, checkout):
    support.need(shutil.which("git"), "git")
    monkeypatch.setattr(algoperf, "__file__", str(tmp_path / "algoperf" / "__init__.py"))
    if checkout != "absent":
        git = ["git", "-C", tmp_path, "-c", f"user.name={getpass.getuser()}", "-c", "user.email=@"]
        subprocess.run([*git, "init", "-qb", "trunk"], check=True)
        subprocess.run([*git, "commit", "-qm", "Start", "--allow-empty"], check=True)
    if checkout == "dubious":
        monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    if checkout == "no git":
        monkeypatch.setenv("PATH", "")
    facts = machine.describe_machine()
    expected = ("trunk", 40) if checkout == "ours" else ("unknown", len("unknown"))
    assert (facts["git_branch"], len(facts["git_commit_hash"])) == expected


def test_gpus_are_described_from_what_nvidia_smi_prints(tmp_path, monkeypatch):
    report = "NVIDIA A100, 550.54, 50, 40960, 10240, 30720, 41\n"
    report += "NVIDIA A100, 550.54, [N/A], 40960, 0, 40960, 43"
    support.write(tmp_path / "nvidia-smi", f"#!/bin/sh\necho '{report}'").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    facts = machine.describe_gpus()
    assert (facts["gpu_count"], facts["gpu_model_name"], facts["gpu_driver"]) == (
        2,
        "NVIDIA A100",
        "550.54",
    )
    assert (
        facts["gpu.0.mem.util"],
        facts["gpu.avg.compute.util"],
        facts["gpu.avg.temp.current"],
    ) == (0.25, 0.5, 42)


@pytest.mark.slow
def test_wandb_gets_the_rows_and_the_settings_even_under_self_tuning(run, tmp_path):
    folders = {
        name: str(tmp_path) for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    }
    result = run.in_new_process(use_wandb=True, tuning_ruleset="self", env=folders)
    (log,) = result.trial().glob("wandb/offline-run-*/*.wandb")
    assert log.name == f"run-{(result.trial() / 'wandb/run_id').read_text().strip()}.wandb"
    for text in ("validation/accuracy", "grad_norm", "tuning_ruleset", "digits"):
        assert text.encode() in log.read_bytes()
