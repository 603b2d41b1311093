"""What a resume costs, early and late in a trial: `python -m benchmarks.resume_cost`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, compare, harness_command, low, write_mnist

EARLY, LATE, ROUNDS, LIMIT = 10, 100_000, 5, 1.2


def launch(folder: Path, steps: int) -> float:
    """Goes on to this step. Returns the seconds from the framework's start to the first step."""
    flags = "--overwrite=false", "--resume_last_run", "--skip_evals", f"--max_global_steps={steps}"
    budget = '--workload_config={"max_allowed_runtime_sec": 3600}'
    command = harness_command("pytorch", folder, "probes.logging_only", budget, *flags)
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    seconds = json.loads(next(folder.rglob("launches.json")).read_text())["launches"][-1]["seconds"]
    return seconds["setup"] + seconds["restore"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
        sides = [(Path(late), LATE), (Path(early), EARLY)]
        for folder, step in sides:
            write_mnist(folder)
            launch(folder, step)
        rounds = [[launch(folder, step + 1 + n) for folder, step in sides] for n in range(ROUNDS)]
    late_sec, early_sec = map(low, zip(*rounds, strict=True))
    return compare(f"a resume at step {LATE:,}, against {EARLY}", late_sec, early_sec, "s", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
