"""The places where jobs can run."""

from pathlib import Path

from algoperf.launch.executors.base import Executor
from algoperf.launch.executors.local import Local
from algoperf.launch.executors.slurm import Slurm
from algoperf.launch.executors.xpk import Xpk
from algoperf.launch.options import Options

_BY_NAME: dict[str, type[Executor]] = {"local": Local, "slurm": Slurm, "xpk": Xpk}


def make_executor(options: Options, logs: Path) -> Executor:
    return _BY_NAME[options.executor](options, logs)
