"""Executes the runs of a check in child processes, because a submission may crash or hang."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoperf.diagnose import worker
from algoperf.records import machine

_TIMEOUT_SEC = 300  # A run that takes longer than this is assumed to hang.


@dataclass(kw_only=True)
class CheckRun:
    """Holds the flags of one run of the check, and afterwards the report of what happened.

    `purpose` is one of these:

    - "watch" takes over 100 steps, and looks for host syncs and recompilations.
    - "points" tries several sets of hyperparameters.
    - "steps" trains and evaluates one workload, and writes checkpoints.
    - "resume" repeats the end of a "steps" run from a checkpoint.
    - "ranks" trains in two processes.
    - "export" takes a few steps for `algoperf export`, and reports the submission's functions.
    """

    purpose: str
    flags: dict[str, Any]
    report: dict[str, Any] = field(default_factory=dict)  # It is empty if the run never started.

    @property
    def workload(self) -> str:
        return self.flags["workload"]

    @property
    def trials(self) -> list[dict[str, Any]]:
        return self.report.get("trials", [])


def execute(runs: list[CheckRun], scratch: Path, ranks: int = 1, cwd: Path | None = None) -> None:
    """Executes the runs in order, in `ranks` new processes, and fills in each run's report.

    If the processes crash or hang, the report of the current run says so, and the later runs never
    start.
    """
    folder = Path(tempfile.mkdtemp(dir=scratch))
    plan, report, output = (folder / name for name in ("plan", "report", "output"))
    plan.write_text(
        json.dumps([{"purpose": run.purpose, "flags": run.flags} for run in runs], default=str)
    )
    report.touch()
    command = [sys.executable, "-m", f"{__package__}.probe", str(plan), str(report)]
    with output.open("a") as file:
        processes = [
            subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file, cwd=cwd
            )
            for env in _environments(ranks, scratch)
        ]
    try:
        is_hung = not _wait_for_exit(processes, report)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    lines = report.read_text().splitlines()
    for run, line in zip(runs, lines, strict=False):
        run.report = json.loads(line)
    if len(lines) < len(runs):
        last_line = "".join(output.read_text(errors="replace").strip().splitlines()[-1:])
        crash = f"died with status {processes[0].returncode}. {last_line}".rstrip()
        if is_hung:
            crash = f"made no progress in {_TIMEOUT_SEC} s."
        runs[len(lines)].report = {"crash": crash}


def _wait_for_exit(processes: "list[subprocess.Popen[bytes]]", report: Path) -> bool:
    """Returns True once all processes have exited, or False if the report stops growing."""
    size, last_progress = 0, time.monotonic()
    while any(process.poll() is None for process in processes):
        if report.stat().st_size != size:
            size, last_progress = report.stat().st_size, time.monotonic()
        if time.monotonic() - last_progress > _TIMEOUT_SEC:
            return False
        time.sleep(0.05)
    return True


def _fast_compile_flag() -> str:
    """Returns the flag for XLA's older CPU emitters, which compile in half the time, or "".

    It is given only to versions of jaxlib that have it, because XLA aborts at an unknown flag.
    """
    is_known = machine.version_of("jaxlib") in ("0.10.0", "0.10.1", "0.10.2")
    return " --xla_cpu_use_fusion_emitters=false" if is_known else ""


def _environments(ranks: int, scratch: Path) -> list[dict[str, str]]:
    """Returns the environment of each rank's process."""
    env = worker.environment(worker.ON_THE_CPU) | {
        "JAX_NUM_CPU_DEVICES": "2",
        "OMP_NUM_THREADS": "1",
        # A program runs for only a few steps, so compile it quickly, and cache it for the resume.
        "XLA_FLAGS": "--xla_backend_optimization_level=0" + _fast_compile_flag(),
        "JAX_COMPILATION_CACHE_DIR": str(scratch / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    if ranks == 1:
        return [env]
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_socket.getsockname()[1])}
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [env | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]
