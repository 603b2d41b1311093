"""Measures the time of `algoperf report` on the v0.5 competition's logs, and the page's size.

Run it with `python -m benchmarks.report_cost [ARCHIVE]`.
"""

import functools
import os
import subprocess
import sys
from pathlib import Path

from algoperf import scoring
from benchmarks.common import published_logs
from benchmarks.measure import at_most, check, time_rounds

ROUNDS = 3
# Where the scores take 5 s, the goals are 10 s for the page and 30 s for everything.
PAGE_LIMIT = at_most(2.1, goal=2)
EVERYTHING_LIMIT = at_most(7.7, goal=6)
SIZE_LIMIT, SIZE_LIMIT_MB = at_most(1), 10
GROWTH_LIMIT = at_most(1.1)  # The entries differ a little in how many evals their trials have.


def run(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "algoperf", *arguments], check=True, capture_output=True)


def children_cpu_sec() -> float:
    times = os.times()
    return times.children_user + times.children_system


def check_times(logs: Path, output: Path) -> list[bool]:
    """Times whole commands, so that the imports count too."""
    flags = (str(logs), "--rules=0.5", f"--output_dir={output}")
    commands = (("score", "--nofigures"), ("report", "--nofigures"), ("report",))
    sides = [functools.partial(run, *command, *flags) for command in commands]
    scores_sec, page_sec, everything_sec = time_rounds(sides, ROUNDS, children_cpu_sec)
    title = "against the scores and their intervals alone"
    return [
        check(f"CPU time for the page, {title}", page_sec, scores_sec, "s", PAGE_LIMIT),
        check(f"CPU time with figures, {title}", everything_sec, scores_sec, "s", EVERYTHING_LIMIT),
    ]


def page_size(logs: Path, output: Path, entries: list[str]) -> tuple[float, int]:
    """Returns the megabytes of these entries' page, and their number of trials."""
    board = scoring.score(logs, rules="0.5", include_submissions=entries)
    page = scoring.write_report(board, output, figures=False)
    return page.stat().st_size / 1e6, len(board.trials)


def check_size(logs: Path, output: Path) -> list[bool]:
    """Checks the page's size, and that the last trials add no more to it than the first ones.

    The page of one entry is taken off both sides, or Plotly's size would hide any growth.
    """
    entries = sorted(path.name for path in logs.iterdir())
    sizes = [page_size(logs, output, entries[:count]) for count in (1, 4, len(entries))]
    (first_mb, first_trials), *others = sizes
    few_kb, all_kb = (1e3 * (mb - first_mb) / (trials - first_trials) for mb, trials in others)
    title = "size that a trial adds to the page, with all entries against four"
    return [
        check("size of the page, against its limit", sizes[-1][0], SIZE_LIMIT_MB, "MB", SIZE_LIMIT),
        check(title, all_kb, few_kb, "kB", GROWTH_LIMIT),
    ]


def main() -> bool:
    with published_logs() as logs:
        output = logs.with_name("output")
        return all([*check_times(logs, output), *check_size(logs, output)])


if __name__ == "__main__":
    sys.exit(not main())
