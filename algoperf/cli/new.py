"""`algoperf new`."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from algoperf import algorithms
from algoperf.errors import DONE, UsageError, require_writable
from algoperf.fields import REQUIRED, flag, same_flag
from algoperf.runner.settings import Settings as RunSettings


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: Path = flag(REQUIRED, "NAME: the folder to make.", positional="NAME")
    like: str = flag("nadamw", "The algorithm to start from.", choices=tuple(algorithms.BUILT_IN))
    framework: str = same_flag(RunSettings, "framework", default="pytorch")


def main(settings: Settings) -> int:
    folder, algorithm = settings.name, algorithms.BUILT_IN[settings.like]
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists already. Choose another NAME.")
    require_writable(folder, "NAME")
    folder.mkdir(parents=True, exist_ok=True)
    submission, space = folder / "submission.py", folder / algorithms.SPACE
    submission.write_bytes(algorithm.submission_path("external", settings.framework).read_bytes())
    space.write_bytes(algorithm.search_space_path.read_bytes())
    run = [f"--framework={settings.framework}", "--workload=digits"]
    run += [f"--submission_path={submission}", f"--tuning_search_space={space}"]
    run += ["--experiment_dir=experiments", f"--experiment_name={folder.resolve().name}/study_0"]
    print(f"Wrote {submission} and {space}, a copy of {settings.like}. Edit them, and then:\n")
    print(f"  algoperf check {shlex.quote(str(submission))}\n  algoperf run {shlex.join(run)}")
    return DONE
