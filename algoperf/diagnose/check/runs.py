"""Runs a list of trials in new processes, which a submission may crash or hang."""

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

_TIMEOUT_SEC = 300  # For each run.


@dataclass(kw_only=True)
class CheckRun:
    purpose: str  # watch, points, steps, resume or ranks.
    flags: dict[str, Any]
    report: dict[str, Any] = field(default_factory=dict)  # Empty if it was never reached.

    @property
    def workload(self) -> str:
        return self.flags["workload"]

    @property
    def trials(self) -> list[dict[str, Any]]:
        return self.report.get("trials", [])


def execute(runs: list[CheckRun], scratch: Path, ranks: int = 1) -> None:
    """Fills in the reports."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    plan, report, output = (folder / name for name in ("plan", "report", "output"))
    plan.write_text(
        json.dumps([{"purpose": r.purpose, "flags": r.flags} for r in runs], default=str)
    )
    report.touch()
    command = [sys.executable, "-m", f"{__package__}.probe", str(plan), str(report)]
    with output.open("a") as file:
        processes = [
            subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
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
    for run in runs[len(lines) :][:1]:
        last = output.read_text(errors="replace").strip().splitlines()[-1:]
        ending = f"died with status {processes[0].returncode}. {''.join(last)}".rstrip()
        run.report = {"crash": f"made no progress in {_TIMEOUT_SEC} s." if is_hung else ending}


def _wait_for_exit(processes: "list[subprocess.Popen[bytes]]", report: Path) -> bool:
    size, since = 0, time.monotonic()
    while any(process.poll() is None for process in processes):
        if report.stat().st_size != size:
            size, since = report.stat().st_size, time.monotonic()
        if time.monotonic() - since > _TIMEOUT_SEC:
            return False
        time.sleep(0.05)
    return True


def _fast_compile_flag() -> str:
    """They compile in half the time. XLA aborts at a flag that it does not know."""
    is_known = machine.version_of("jaxlib") in ("0.10.0", "0.10.1", "0.10.2")
    return " --xla_cpu_use_fusion_emitters=false" * is_known


def _environments(ranks: int, scratch: Path) -> list[dict[str, str]]:
    env = worker.environment(worker.ON_THE_CPU) | {
        "JAX_NUM_CPU_DEVICES": "2",
        "OMP_NUM_THREADS": "1",
        # The programs run for a few steps, and are then compiled again for the resume.
        "XLA_FLAGS": "--xla_backend_optimization_level=0" + _fast_compile_flag(),
        "JAX_COMPILATION_CACHE_DIR": str(scratch / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    }
    if ranks == 1:
        return [env]
    with socket.create_server(("127.0.0.1", 0)) as free:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    return [env | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(ranks)]
