"""What the harness adds to a step and to a launch: `python -m benchmarks.harness_cost`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, compare, harness_command, low, write_mnist

STEP_LIMITS = {"pytorch": 1.2, "jax": 2.0}
LAUNCH_LIMIT = 1.3
LAUNCHES = 7


def figures_from(command: list[str]) -> Any:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def step_cost(framework: str, folder: Path) -> bool:
    def microseconds(update: str) -> list[float]:
        probe = f"probes.beside_bare_loop({update}, wait, {framework!r})"
        flags = "--skip_evals", '--workload_config={"max_allowed_runtime_sec": 3600}'
        sides = figures_from(harness_command(framework, folder, probe, *flags))
        return [1e6 * low(side) for side in sides]

    ours, bare = microseconds("update_params")
    title = f"{framework}: an AdamW step with its input"
    met = compare(title, ours, bare, "us", STEP_LIMITS[framework])
    empty, bare = microseconds("probes.idle")
    title = f"{framework}: a step with an empty update_params"
    print(f"{title:52}{empty:9.2f} against {bare:8.2f} us")
    return met


def launch_cost(framework: str, folder: Path) -> Iterator[bool]:
    def launch(command: list[str]) -> tuple[float, float]:
        started = time.time()
        stepped, peak_mib = figures_from(command)
        return stepped - started, peak_mib

    harness = harness_command(framework, folder, "probes.until_first_step(update_params, wait)")
    script = [sys.executable, "-m", f"benchmarks.mnist.bare_{framework}"]
    rounds = [(*launch(harness), *launch(script)) for _ in range(LAUNCHES)]
    our_sec, our_mib, bare_sec, bare_mib = map(low, zip(*rounds, strict=True))
    yield compare(
        f"{framework}: time from launch to first step", our_sec, bare_sec, "s", LAUNCH_LIMIT
    )
    yield compare(f"{framework}: peak memory by then", our_mib, bare_mib, "MiB", LAUNCH_LIMIT)


def main() -> bool:
    results = []
    with tempfile.TemporaryDirectory() as name:
        write_mnist(folder := Path(name))
        for framework in STEP_LIMITS:
            results += [step_cost(framework, folder), *launch_cost(framework, folder)]
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())
