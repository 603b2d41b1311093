"""Chooses the screening suite from the v0.5 competition's logs, and prints the evidence for it.

python -m benchmarks.screening [PLOT.png]
"""

import collections
import itertools
import math
import sys
from collections.abc import Iterable
from operator import itemgetter

import numpy as np

from algoperf import rules
from algoperf.cli.console import print_table
from algoperf.scoring import Board, bounds
from algoperf.suites.plan import plan_jobs
from algoperf.suites.suite import load_suite
from benchmarks import published_logs
from benchmarks.screening_study import Candidate, ScreeningStudy, Tau

COST_LIMIT = 0.05  # The screening suite is the best candidate within this share of the cost.
_COST_LIMITS = (0.01, 0.02, 0.03, COST_LIMIT, 0.1, 0.2, 0.4)
_SHARES_SPENT = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9)


def main(plot_path: str | None = None) -> None:
    board = published_logs.board_of(*published_logs.LEADERBOARD_05, rules="0.5")
    study = ScreeningStudy(board)
    costs_C = study.cost_shares(seconds_by_workload(board))
    held_out = {limit: study.held_out(costs_C <= limit) for limit in _COST_LIMITS}
    rows = []
    for limit, (tau, choices) in held_out.items():
        best = study.best(costs_C <= limit)
        index = study.candidates.index(best)
        figures = f"{costs_C[index]:.1%}", f"{study.taus[index]:.2f}", str(choices.count(best))
        rows.append([f"{limit:.0%}", str(tau), _describe(best), *figures])
    print_table(
        f"The best of {len(costs_C):,} candidates within each cost",
        ["Limit", "Left-out tau", "Best on all entries", "Cost", "Its tau", "Times chosen"],
        rows,
    )

    suites = {
        "screening": study.best(costs_C <= COST_LIMIT),
        "best within 1%": study.best(costs_C <= _COST_LIMITS[0]),
        "qualification": Candidate(tuple(board.benchmark.rules.qualification_set), 1, 5),
        "one study of all": Candidate(tuple(board.benchmark.base), 1, 5),
    }
    _print_suites(study, suites)
    _print_orders(board)
    if plot_path:
        _plot(
            study, costs_C, {limit: tau for limit, (tau, _) in held_out.items()}, suites, plot_path
        )


def seconds_by_workload(board: Board, accounts: Iterable[str] = ()) -> dict[str, float]:
    """Returns all trials' submission time, or else their time in the accounts that some logged."""
    seconds = dict.fromkeys(board.benchmark.scored, 0.0)
    for trial in board.scored_trials:
        assert trial.curve
        parts = [trial.curve.accounts.get(name, 0) for name in accounts] or trial.curve.seconds[-1:]
        seconds[trial.place.workload] += sum(parts)
    return seconds


def _describe(candidate: Candidate) -> str:
    return f"{candidate.studies} x {candidate.trials} of {', '.join(candidate.workloads)}"


def _print_suites(study: ScreeningStudy, suites: dict[str, Candidate]) -> None:
    """Prints how some fixed candidates do on all entries."""
    board, newest = study.board, rules.load()
    costs_C = study.cost_shares(seconds_by_workload(board))
    with_evals_C = study.cost_shares(seconds_by_workload(board, ("submission", "eval")))

    def budgets_sec(names: Iterable[str]) -> float:
        return sum(newest.workloads[name]["max_allowed_runtime_sec"] for name in names)

    whole_sec = newest.studies * newest.trials_per_study * budgets_sec(newest.base_workloads)
    rows = []
    for name, candidate in suites.items():
        index = study.candidates.index(candidate)
        budget_sec = candidate.studies * candidate.trials * budgets_sec(candidate.workloads)
        shares = costs_C[index], with_evals_C[index], budget_sec / whole_sec
        figures = str(study.tau_of(candidate)), f"{study.score_error(candidate):.2f}"
        rows.append([name, *(f"{share:.1%}" for share in shares), *figures])
    columns = ["Suite", "Cost", "With evals", f"Of budgets {newest.version}", "Tau", "Score error"]
    print_table("Fixed suites, on all entries", columns, rows)


def _print_orders(board: Board) -> None:
    """Replays the competition as one suite, and prints how fast the scores' ranges narrow."""
    jobs = plan_jobs(load_suite("official_0.5_external", {}, {}), "results")
    planned_order = list(dict.fromkeys((job.workload, f"study_{job.study}") for job in jobs))
    orders = {
        "As planned": planned_order,
        "Study by study": sorted(planned_order, key=itemgetter(1)),
    }
    seconds = collections.defaultdict[tuple[str, str], float](float)
    for trial in board.scored_trials:
        assert trial.curve
        seconds[trial.place.workload, trial.place.study] += sum(trial.curve.seconds[-1:])
    rows = []
    for name, order in orders.items():
        spent = np.cumsum([seconds[key] for key in order]) / sum(seconds.values())
        cells = [_ranges_after(board, itertools.compress(order, spent <= s)) for s in _SHARES_SPENT]
        rows.append([name, *cells])
    print_table(
        "The mean width of a score's range (and the entries that cannot win), by the cost spent",
        ["Order", *(f"{share:.0%}" for share in _SHARES_SPENT)],
        rows,
    )


def _ranges_after(board: Board, finished: Iterable[tuple[str, str]]) -> str:
    """Describes the scores' ranges once all entries have finished these studies of workloads."""
    finished, study_times = set(finished), board.study_times
    studies = [f"study_{number}" for number in range(board.benchmark.rules.studies)]

    def medians(unknown_time: float) -> np.ndarray:
        times = [
            study_times[e].get(w, {}).get(s, math.inf) if (w, s) in finished else unknown_time
            for e, w, s in itertools.product(board.entries, board.scorer.workloads, studies)
        ]
        return np.median(np.reshape(times, (len(board.entries), -1, len(studies))), -1)

    ranges = bounds.score_bounds(board.scorer, medians(0), medians(math.inf))
    beaten_count = sum(ends.high < max(other.low for other in ranges) for ends in ranges)
    return f"{np.mean([ends.high - ends.low for ends in ranges]):.2f} ({beaten_count})"


def _plot(
    study: ScreeningStudy,
    costs_C: np.ndarray,
    held_out: dict[float, Tau],
    suites: dict[str, Candidate],
    path: str,
) -> None:
    """Draws each candidate's cost against its tau, and the tau on entries that were left out."""
    from matplotlib.figure import Figure
    from PIL import Image

    figure = Figure(figsize=(7.2, 4.2), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.plot(
        100 * costs_C, study.taus, ".", ms=2, color="0.75", label="A candidate, on all entries"
    )
    values, lows, highs = np.array(list(held_out.values())).T
    label = "The best within this cost, on the entry left out (95% interval)"
    errors = [values - lows, highs - values]
    axes.errorbar(100 * np.array([*held_out]), values, errors, fmt="o", capsize=3, label=label)
    for (name, candidate), marker in zip(suites.items(), "*^sD", strict=True):
        index, size = study.candidates.index(candidate), 14 if marker == "*" else 6
        axes.plot(100 * costs_C[index], study.taus[index], marker, ms=size, label=name, zorder=3)
    axes.set(
        xscale="log", xlim=(0.3, 50), ylim=(0, 1), ylabel="Kendall's tau with the full ranking"
    )
    axes.set_xlabel("Cost, as a share of the whole benchmark's submission time")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 40], [f"{x}%" for x in (0.5, 1, 2, 5, 10, 20, 40)])
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8.5)
    figure.savefig(path)
    Image.open(path).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(
        path, optimize=True
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
