"""Reading and scoring the v0.5 logs: `python -m benchmarks.scoring_cost [ARCHIVE]`."""

import shutil
import sys
import tarfile
import tempfile
import time
import tracemalloc
from pathlib import Path

import pandas as pd

from algoperf import scoring
from benchmarks.common import REAL_DATA, compare, interleaved

PANDAS_LIMIT = 0.5
COPIES = 10
NOISE = 1.1


def score(folder: Path) -> None:
    scoring.score(folder, rules="0.5").scores  # noqa: B018 - computed when it is first read


def read_with_pandas(files: list[Path]) -> None:
    for file in files:
        pd.read_csv(file)


def peak_mib(folder: Path) -> float:
    tracemalloc.start()
    score(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def main(archive: Path) -> bool:
    if not archive.is_file():
        print(f"scoring: skipped, as {archive} is absent; see docs/development.md")
        return True
    with tempfile.TemporaryDirectory() as name:
        with tarfile.open(archive) as packed:
            packed.extractall(name, filter="data")
        logs, larger = Path(name, "external_tuning"), Path(name, "larger")
        for submission in logs.iterdir():
            for copy in range(COPIES):
                shutil.copytree(submission, larger / f"{submission.name}_{copy}")
        files = list(logs.rglob("eval_measurements.csv"))
        sides = [lambda: score(logs), lambda: read_with_pandas(files), lambda: score(larger)]
        ours, pandas, tenfold = interleaved(sides, rounds=5, clock=time.process_time)
        memory = peak_mib(larger), peak_mib(logs)
    limit = round(COPIES * NOISE)
    results = [
        compare("scoring: CPU time against pandas.read_csv", ours, pandas, "s", PANDAS_LIMIT),
        compare(f"scoring: CPU time at {COPIES} times the logs", tenfold, ours, "s", limit),
        compare(f"scoring: peak memory at {COPIES} times the logs", *memory, "MiB", limit),
    ]
    return all(results)


if __name__ == "__main__":
    default = REAL_DATA / "leaderboard-logs" / "v05-external.tar.xz"
    sys.exit(not main(Path(sys.argv[1]) if sys.argv[1:] else default))
