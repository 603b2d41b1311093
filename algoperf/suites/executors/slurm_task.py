"""Runs on a compute node, once for each rank of a Slurm job, and supervises `algoperf run`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from algoperf.errors import STOPPED
from algoperf.records.slurm_files import read_tasks
from algoperf.suites.executors import slurm_client


def main() -> None:
    """Runs this job's command from the task file that the batch script names."""
    task_file = Path(sys.argv[1])
    if not task_file.exists():
        raise SystemExit(
            f"error: {task_file} does not exist. Either this node does not share the suite's file "
            "system, or Slurm accepted this job so late that the suite had withdrawn it."
        )
    SlurmCommand(**read_tasks(task_file)[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))])()


class SlurmCommand:
    """Runs a job's command, and passes signals on to it.

    When an allocation is about to end, it lets the job write a checkpoint and then requeues it, as
    long as there have been fewer than `max_renewals` restarts. After more than `max_restarts`, it
    refuses to run. The command is a list, so no shell ever interprets it.

    Earlier releases queued jobs as pickles of this class, so its attributes must keep their names.
    """

    def __init__(self, command: list[str], max_restarts: int, max_renewals: int) -> None:
        self._command, self._max_restarts, self._max_renewals = command, max_restarts, max_renewals

    def __call__(self) -> None:
        restarts, signals = int(os.environ.get("SLURM_RESTART_COUNT", 0)), []
        if restarts > self._max_restarts:
            raise SystemExit(
                f"error: Slurm has restarted this job {restarts} times, which is more than "
                "--max_restarts allows."
            )
        run = subprocess.Popen(self._command, stdin=subprocess.DEVNULL)

        def pass_on(number: int, frame: object) -> None:
            signals.append(number)
            run.send_signal(signal.SIGTERM)

        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, pass_on)
        status = run.wait()
        out_of_time = set(signals) == {signal.SIGUSR2} and status in (STOPPED, -signal.SIGUSR2)
        if out_of_time and os.environ["SLURM_PROCID"] == "0" and restarts < self._max_renewals:
            slurm_client.call("scontrol", "requeue", _own_handle())
        elif status and not out_of_time:
            raise SystemExit(status if status > 0 else 128 - status)


def _own_handle() -> str:
    """Returns this job's handle. In an array, SLURM_JOB_ID may stand for the whole array."""
    if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
    return os.environ["SLURM_JOB_ID"]
