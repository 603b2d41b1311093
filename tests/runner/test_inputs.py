"""Tests worker counts, presets, the two benchmarks, and the warning of an input-bound run."""

import json
import os

import pytest

from algoperf.data.pipeline import resources
from algoperf.runner.inputs import PRESETS, read_preset
from tests import support
from tests.support import command, write

TINY = ["--workload=imagenet_vit", "--workload_config=tiny", "--global_batch_size=8"]


@pytest.mark.parametrize(
    ("affinity", "files", "environment", "workers"),
    [
        (64, {}, {}, 63),
        (8, {"cpu.max": "max 100000"}, {}, 7),
        (64, {"cpu.max": "550000 100000"}, {}, 5),
        (64, {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, {}, 3),
        (64, {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, {}, 2),
        (64, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 63),
        (16, {}, {"LOCAL_WORLD_SIZE": "4"}, 3),
        (64, {"cpu.max": "1600000 100000"}, {"LOCAL_WORLD_SIZE": "4"}, 3),
        (8, {}, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 7),
        (64, {}, {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, 15),
        (2, {}, {"LOCAL_WORLD_SIZE": "4"}, 1),
    ],
)
def test_the_workers_of_all_ranks_fit_the_jobs_cores(
    tmp_path, monkeypatch, affinity, files, environment, workers
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", write(tmp_path / "self", "0::/job/step\n"))
    for name, text in files.items():
        write(tmp_path / name, text)
    assert resources.default_worker_count() == workers


@pytest.mark.parametrize("name", PRESETS)
def test_a_built_in_preset_says_where_its_figures_come_from(run, name):
    assert read_preset(name)["source"].startswith(("Measured", "Not measured"))
    flags = run(preset=name, input_workers=None, prefetch_batches=3).json("flags_0.json")
    assert (flags["input_workers"], flags["prefetch_batches"]) == (
        read_preset(name)["input_workers"],
        3,
    )


def test_bench_input_measures_and_its_tuned_preset_runs(imagenet, tmp_path, capsys, run):
    flags = ["bench", "input", *TINY, "--data_dir", imagenet, "--seconds=0"]
    speed = json.loads(
        command(capsys, *flags, "--json", "--decoder=pillow", "--input_workers=0").out
    )
    assert speed["images"] == 24
    assert min(speed["images_per_sec"], speed["cpu_ms_per_image"]) > 0

    users_file = write(tmp_path / "mine.json", "{}")
    assert (
        "not from --tune" in command(capsys, *flags, "--tune", "--output", users_file, expect=2).err
    )
    preset = tmp_path / "new" / "preset.json"
    assert "chosen" in command(capsys, *flags, "--tune", "--output", preset).out
    workers = run(preset=preset, input_workers=None).json("flags_0.json")["input_workers"]
    assert workers == json.loads(preset.read_text())["input_workers"]


def sleepy(tmp_path, on_real_input, in_update):
    select = f"""
    time.sleep({on_real_input} if workload.num_train_examples < 1000 else 0)
    return next(input_queue)
    """
    return support.submission(
        tmp_path / "s.py", "import time", select=select, update=f"time.sleep({in_update})"
    )


@pytest.mark.full
@pytest.mark.parametrize(("seconds", "bottleneck"), [((0.2, 0), "input"), ((0, 0.3), "model")])
def test_bench_step_names_the_bottleneck(imagenet, tmp_path, capsys, seconds, bottleneck):
    flags = ["--submission_path", sleepy(tmp_path, *seconds), "--hparams={}", "--steps=3", "--json"]
    result = json.loads(command(capsys, "bench", "step", *TINY, "--data_dir", imagenet, *flags).out)
    assert result["bottleneck"] == bottleneck
    assert result["real"]["step_ms"] >= 1000 * sum(seconds)


@pytest.mark.parametrize("is_input_bound", [True, False])
def test_an_input_bound_run_says_so_and_what_to_try(run, imagenet, tmp_path, is_input_bound):
    path = sleepy(tmp_path, 0.1 * is_input_bound, 0.05)
    log = run(
        *TINY,
        submission_path=path,
        hparams={},
        data_dir=imagenet,
        decoder="pillow",
        skip_evals=True,
    ).err
    assert ("Waiting for input took" in log, "Try the C kernel" in log) == (
        is_input_bound,
        is_input_bound,
    )
