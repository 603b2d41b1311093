"""Implements `algoperf new`, which starts a submission or a workload in a folder for editing."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from algoperf import algorithms
from algoperf.errors import DONE, UsageError, require_writable
from algoperf.fields import REQUIRED, copy_flag, flag
from algoperf.runner.settings import Settings as RunSettings
from algoperf.workloads import registry
from algoperf.workloads.custom.definition import NAME

_WORKLOAD = "workload"
_IMPORT_AND_MODEL = {
    "pytorch": (
        "from torch import nn",
        "nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))",
    ),
    "jax": ("from flax import linen as nn", "nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(4)])"),
}
_WORKLOAD_FILE = '''\
"""Trains a small classifier on made-up data. docs/writing-a-workload.md describes each part."""

import numpy as np
{import_line}

import algoperf


def examples(count, seed):
    """Returns (inputs, labels). Any data set with len() and an index can take their place."""
    inputs = np.random.default_rng(seed).normal(size=(count, 16))
    return inputs, inputs[:, :4].argmax(axis=1)


def model():
    """Returns a new model. Each trial calls this function."""
    return {model}


workload = algoperf.make_workload(
    name="{name}",
    model=model,
    train=examples(8192, seed=0),
    validation=examples(1024, seed=1),
    loss="cross_entropy",  # It can also be "mse", or a function (outputs, targets).
    batch_size=64,
    target_metric_name="accuracy",
    # To time trials to a target, set these three, or let `algoperf calibrate` measure them.
    # validation_target_value=0.95,
    # max_allowed_runtime_sec=60,
    # step_hint=500,
)
'''


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf new`."""

    name: Path = flag(
        REQUIRED,
        "Create the new submission or workload in this folder. You can also give it as the "
        "argument NAME.",
        positional="NAME",
    )
    like: str = flag(
        "nadamw",
        "Copy this built-in algorithm, with its search space. With the word workload, start a "
        "workload for your own model and data instead.",
        choices=(*algorithms.BUILT_IN, _WORKLOAD),
    )
    framework: str = copy_flag(RunSettings, "framework", default="pytorch")


def main(settings: Settings) -> int:
    folder = settings.name
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Choose another NAME.")
    require_writable(folder, "NAME")
    folder.mkdir(parents=True, exist_ok=True)
    if settings.like == _WORKLOAD:
        _start_workload(folder, settings.framework)
    else:
        _start_submission(folder, settings)
    return DONE


def _start_workload(folder: Path, framework: str) -> None:
    name = re.sub(r"[^\w.+-]", "_", folder.resolve().name)
    if not NAME.fullmatch(name) or name in registry.TASKS:
        name = f"my_{name}"[:100]
    import_line, model = _IMPORT_AND_MODEL[framework]
    path = folder / "workload.py"
    path.write_text(
        _WORKLOAD_FILE.format(name=name, import_line=import_line, model=model), encoding="utf-8"
    )
    run_flags = [f"--framework={framework}", f"--workload={path}", "--submission_path=nadamw"]
    run_flags += ["--max_global_steps=500", "--experiment_dir=experiments/first"]
    run_flags += ["--experiment_name=nadamw/study_0"]
    print(f"Wrote {path}, which trains a small model on made-up data. Edit it, and then run:\n")
    print(f"  algoperf run {shlex.join(run_flags)}")


def _start_submission(folder: Path, settings: Settings) -> None:
    algorithm = algorithms.BUILT_IN[settings.like]
    submission, search_space = folder / "submission.py", folder / algorithms.SPACE
    submission.write_bytes(algorithm.submission_path("external", settings.framework).read_bytes())
    search_space.write_bytes(algorithm.search_space_path.read_bytes())
    run_flags = [f"--framework={settings.framework}", "--workload=digits"]
    run_flags += [f"--submission_path={submission}", f"--tuning_search_space={search_space}"]
    run_flags += [
        "--num_tuning_trials=5",
        "--experiment_dir=experiments/first",
        f"--experiment_name={folder.resolve().name}/study_0",
    ]
    print(
        f"Wrote {submission} and {search_space} as a copy of {settings.like}.\n"
        "It imports algoperf.training, so MLCommons can run it only after `algoperf export`.\n"
        "Edit the files, and then run:\n"
    )
    print(
        f"  algoperf check {shlex.quote(str(submission))}\n  algoperf run {shlex.join(run_flags)}"
    )
