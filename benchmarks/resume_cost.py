"""Checks that a resume costs about as much late in a trial as early in it.

Run it with `python -m benchmarks.resume_cost`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, STEPS_ONLY, harness_command, write_mnist
from benchmarks.measure import at_most, check

EARLY_STEP, LATE_STEP, ROUNDS = 10, 100_000, 7
LIMIT = at_most(1.45, goal=1.2)


def launch(folder: Path, last_step: int) -> float:
    """Runs the trial in `folder` up to a step, and returns the seconds of set-up and restore."""
    flags = "--overwrite=false", "--resume_last_run", f"--max_global_steps={last_step}"
    command = harness_command("pytorch", folder, "probes.logging_only", *STEPS_ONLY, *flags)
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    seconds = json.loads(next(folder.rglob("launches.json")).read_text())["launches"][-1]["seconds"]
    return seconds["setup"] + seconds["restore"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
        sides = [(Path(late), LATE_STEP), (Path(early), EARLY_STEP)]
        for folder, step in sides:
            write_mnist(folder)
            launch(folder, step)
        rounds = [[launch(folder, step + 1 + n) for folder, step in sides] for n in range(ROUNDS)]
    late_sec, early_sec = np.transpose(rounds)
    title = f"a resume at step {LATE_STEP:,}, against one at step {EARLY_STEP}"
    return check(title, late_sec, early_sec, "s", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
