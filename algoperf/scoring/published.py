"""Loads the times of the published v0.5 external-tuning entries, for --against=published."""

import json
import math
from collections.abc import Collection
from pathlib import Path

from algoperf.errors import UsageError
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.notes import Notes
from algoperf.scoring.times import Cell, CellKey, StudyTime


def published_cells(
    benchmark: Benchmark, own_entries: Collection[str], excluded: Collection[str], notes: Notes
) -> dict[CellKey, Cell]:
    """Returns each published entry's time on each workload, and notes how far they compare.

    A published entry that shares a name with one of `own_entries` gets " (published)" added.
    """
    leaderboard = json.loads(Path(__file__).with_name("published.json").read_bytes())
    if unknown := [w for w in benchmark.scored if w not in leaderboard["workloads"]]:
        raise UsageError(
            f"The published entries have no time on {unknown[0]}. Drop it from --workloads."
        )
    notes.add(
        "The published entries were tuned externally, and timed by MLCommons' harness on "
        f"{leaderboard['hardware']}. Seconds compare only within one ruleset, harness and kind of "
        "hardware, so take this ranking as a rough guide. Only their median times are used, so "
        "the error bars leave out the noise in their studies.",
        Caveat.NOT_COMPARABLE,
    )
    return {
        (f"{name} (published)" if name in own_entries else name, workload): Cell(
            {"median": StudyTime(math.inf if time is None else time, None)}, is_published=True
        )
        for name, times in leaderboard["times_to_target_sec"].items()
        if name not in excluded
        for workload, time in zip(leaderboard["workloads"], times, strict=True)
    }
