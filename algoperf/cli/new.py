"""Implements `algoperf new`, which copies a built-in algorithm into a folder for editing."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from algoperf import algorithms
from algoperf.errors import DONE, UsageError, require_writable
from algoperf.fields import REQUIRED, copy_flag, flag
from algoperf.runner.settings import Settings as RunSettings


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf new`."""

    name: Path = flag(
        REQUIRED,
        "Create the new submission in this folder. You can also give it as the argument NAME.",
        positional="NAME",
    )
    like: str = flag(
        "nadamw",
        "Copy this built-in algorithm, with its search space.",
        choices=tuple(algorithms.BUILT_IN),
    )
    framework: str = copy_flag(RunSettings, "framework", default="pytorch")


def main(settings: Settings) -> int:
    folder, algorithm = settings.name, algorithms.BUILT_IN[settings.like]
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Choose another NAME.")
    require_writable(folder, "NAME")
    folder.mkdir(parents=True, exist_ok=True)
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
        f"Wrote {submission} and {search_space} as a copy of {settings.like}. Edit them, and then "
        "run:\n"
    )
    print(
        f"  algoperf check {shlex.quote(str(submission))}\n  algoperf run {shlex.join(run_flags)}"
    )
    return DONE
