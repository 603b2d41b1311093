"""Measures what the harness adds to a step and to a launch.

Run it with `python -m benchmarks.harness_cost`.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import ROOT, STEPS_ONLY, harness_command, write_mnist
from benchmarks.measure import at_most, check

STEP_LIMITS = {"pytorch": at_most(1.26, goal=1.2), "jax": at_most(1.67)}
EMPTY_STEP_LIMITS = {"pytorch": at_most(0.095), "jax": at_most(0.49)}
LAUNCH_LIMITS = {"pytorch": at_most(1.3), "jax": at_most(1.16)}
MEMORY_LIMIT = at_most(1.3)
LAUNCHES = 15


def run_probe(command: list[str]) -> Any:
    """Runs the command, and returns the figures that its probe printed."""
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"Nothing was measured, because the run failed:\n{process.stderr}")
    return json.loads(process.stdout)


def check_steps(framework: str, folder: Path) -> Iterator[bool]:
    """Compares an AdamW step in the harness, and then an empty one, with a bare AdamW step."""
    for title, update, limits in (
        ("an AdamW step with its input", "update_params", STEP_LIMITS),
        ("a step with an empty update_params", "probes.empty_update", EMPTY_STEP_LIMITS),
    ):
        probe = f"probes.beside_bare_loop({update}, wait, {framework!r})"
        command = harness_command(framework, folder, probe, *STEPS_ONLY)
        harness_us, bare_us = 1e6 * np.array(run_probe(command))
        title = f"{framework}: {title}, against a bare AdamW step"
        yield check(title, harness_us, bare_us, "us", limits[framework])


def check_launch(framework: str, folder: Path) -> Iterator[bool]:
    """Compares the time and the memory that it takes to reach the first step."""

    def launch(command: list[str]) -> tuple[float, float]:
        launched_at = time.time()
        stepped_at, peak_mib = run_probe(command)
        return stepped_at - launched_at, peak_mib

    harness = harness_command(framework, folder, "probes.until_first_step(update_params, wait)")
    script = [sys.executable, "-m", f"benchmarks.mnist.bare_{framework}"]
    rounds = [(*launch(harness), *launch(script)) for _ in range(LAUNCHES)]
    harness_sec, harness_mib, bare_sec, bare_mib = np.transpose(rounds)
    title = f"{framework}: time from launch to the first step, against a bare script"
    yield check(title, harness_sec, bare_sec, "s", LAUNCH_LIMITS[framework])
    title = f"{framework}: peak memory up to the first step, against a bare script"
    yield check(title, harness_mib, bare_mib, "MiB", MEMORY_LIMIT)


def main() -> bool:
    passed: list[bool] = []
    with tempfile.TemporaryDirectory() as name:
        write_mnist(folder := Path(name))
        for framework in STEP_LIMITS:
            passed += [*check_steps(framework, folder), *check_launch(framework, folder)]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
