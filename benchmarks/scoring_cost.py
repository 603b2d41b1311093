"""Measures the time and memory that it takes to read and score the v0.5 competition's logs.

Run it with `python -m benchmarks.scoring_cost [ARCHIVE]`.
"""

import shutil
import sys
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from algoperf import scoring
from benchmarks.common import published_logs
from benchmarks.measure import at_most, check, time_rounds

COPIES, PANDAS_ROUNDS, GROWTH_ROUNDS = 10, 11, 5
PANDAS_LIMIT = at_most(0.42)
TIME_GROWTH_LIMIT = at_most(15.6, goal=11)
MEMORY_GROWTH_LIMIT = at_most(10.3)


def score(folder: Path) -> None:
    scoring.score(folder, rules="0.5").scores  # noqa: B018 - computed when it is first read


def read_with_pandas(files: list[Path]) -> None:
    for file in files:
        pd.read_csv(file)


def peak_mib(folder: Path) -> float:
    """Returns the most memory that Python has allocated at once while it scores the folder."""
    tracemalloc.start()
    score(folder)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 2**20


def check_against_pandas(logs: Path) -> bool:
    files = list(logs.rglob("eval_measurements.csv"))
    sides = [lambda: score(logs), lambda: read_with_pandas(files)]
    score_sec, pandas_sec = time_rounds(sides, PANDAS_ROUNDS, time.process_time)
    title = "CPU time to read and score, against pandas.read_csv of the same files"
    return check(title, score_sec, pandas_sec, "s", PANDAS_LIMIT)


def check_growth(logs: Path, copies: Path) -> Iterator[bool]:
    """Checks that time and memory grow in proportion to the number of logs."""

    def score_logs_repeatedly() -> None:
        for _ in range(COPIES // 2):
            score(logs)

    # The single copy is scored as many times as there are copies, half before and half after them.
    # Both sides then last equally long, and a drift in the machine's speed cancels out.
    sides = [score_logs_repeatedly, lambda: score(copies), score_logs_repeatedly]
    before_sec, copies_sec, after_sec = time_rounds(sides, GROWTH_ROUNDS, time.process_time)
    logs_sec = (before_sec + after_sec) / COPIES
    title = f"for {COPIES} copies of the logs, against one"
    yield check(f"CPU time {title}", copies_sec, logs_sec, "s", TIME_GROWTH_LIMIT)
    yield check(
        f"peak memory {title}", peak_mib(copies), peak_mib(logs), "MiB", MEMORY_GROWTH_LIMIT
    )


def main() -> bool:
    with published_logs() as logs:
        copies = logs.with_name("copies")
        for submission in logs.iterdir():
            for copy in range(COPIES):
                shutil.copytree(submission, copies / f"{submission.name}_{copy}")
        return all([check_against_pandas(logs), *check_growth(logs, copies)])


if __name__ == "__main__":
    sys.exit(not main())
