"""Executors start and stop a suite's jobs: on this machine, on Slurm or through XPK."""

from pathlib import Path

from algoperf.suites.executors.base import Executor
from algoperf.suites.executors.local import Local
from algoperf.suites.executors.slurm import Slurm
from algoperf.suites.executors.xpk import Xpk
from algoperf.suites.options import SuiteOptions

_BY_NAME: dict[str, type[Executor]] = {"local": Local, "slurm": Slurm, "xpk": Xpk}


def make_executor(options: SuiteOptions, logs: Path) -> Executor:
    """Returns the executor that --executor names, with `logs` as its folder for job logs."""
    return _BY_NAME[options.executor](options, logs)
