"""Replays the v0.5 competition's logs under --stop_beaten_trials and --score_only.

It checks that no study's time changes under either procedure, and prints the hours saved. Run it
with `python -m benchmarks.beaten_replay [ARCHIVE]`. docs/cost.md states its assumptions.
"""

import math
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from algoperf import scoring
from algoperf.records.summary import Status
from algoperf.rules.beaten import Hit, beaten_after_sec
from algoperf.runner.run_order import Wins
from algoperf.scoring import times
from algoperf.scoring.beaten import note_beaten_trials
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.board import Board
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.workloads import registry
from algoperf.workloads.dataset import eval_train_count
from benchmarks.common import REAL_DATA, exit_without_data

SCHEDULES = ("one after another", "likely winners first", "side by side")
WITH_EVAL_TIMES = ("baseline", "shampoo_submission")


def replay(board: Board, schedule: str, *, validation_only: bool = False) -> list[TrialLog]:
    """Returns the board's trials as they would have been left, in the board's order."""
    benchmark, replayed, wins = board.benchmark, {}, {entry: Wins() for entry in board.entries}
    for study in _studies(board):
        place = study[0].place
        if schedule == "likely winners first":
            # The logs lack the hyperparameters, so a trial's number stands for its point.
            rank = wins[place.submission].rank
            study.sort(key=lambda trial: rank(trial.place.workload, {"n": trial.place.number}))
        hits: dict[int, Hit] = {}
        for trial in study:
            # Each hit comes with the time on this trial's clock from which it is known.
            if schedule == "side by side":
                others = (_hit(other, benchmark) for other in study if other is not trial)
                rivals = [(hit.seconds, hit) for hit in others if hit]
            else:
                rivals = [(0.0, hit) for hit in hits.values()]
            replayed[id(trial)] = _run(trial, benchmark, rivals, validation_only)
            if hit := _hit(replayed[id(trial)], benchmark):
                hits[trial.place.number] = hit
        if hits:
            winner = min(hits, key=lambda number: hits[number].seconds)
            wins[place.submission].add(place.workload, {"n": winner})
    return [replayed.get(id(trial), trial) for trial in board.trials]


def changes(board: Board, trials: list[TrialLog]) -> Iterator[str]:
    """Yields each way in which scoring can tell the replayed trials from the board's own."""
    for procedure in ("published", "written"):
        options = replace(board.options, procedure=procedure)
        before, after = (
            replace(
                board,
                options=options,
                trials=logs,
                cells=times.times_to_target(logs, board.benchmark, options),
                notes=Notes(),
            )
            for logs in (board.trials, trials)
        )
        if (before.study_times, before.scores) != (after.study_times, after.scores):
            yield f"The {procedure} procedure gives other times."
        note_beaten_trials(after)
        if any(note.caveat for note in after.notes):
            yield f"The {procedure} procedure does not accept all beaten trials."


def _studies(board: Board) -> list[list[TrialLog]]:
    """Returns the trials of each study by number, with all first studies before the second ones."""
    groups = times.group_by_study(board.trials).values()
    studies = [sorted(s, key=lambda t: t.place.number) for group in groups for s in group.values()]
    return sorted(studies, key=lambda study: (study[0].place.study, study[0].place.workload))


def _hit(trial: TrialLog, benchmark: Benchmark) -> Hit | None:
    assert trial.curve is not None
    row = benchmark.targets[trial.place.workload].first_hit(trial.curve)
    return None if row is None else Hit(row, float(trial.curve.seconds[row]))


def _run(
    trial: TrialLog, benchmark: Benchmark, rivals: list[tuple[float, Hit]], validation_only: bool
) -> TrialLog:
    """Follows a log as the trial loop would, which looks at the other trials after each eval."""
    assert trial.curve is not None
    seconds, values = trial.curve.seconds.tolist(), trial.curve.validation.tolist()
    hit, target = _hit(trial, benchmark), benchmark.targets[trial.place.workload].validation
    for evals in range(1, len(seconds)):
        now_sec = seconds[evals - 1]
        if validation_only and target.is_beaten(values[evals - 1]):
            return _cut(trial, evals, now_sec, Status.TARGET_REACHED)
        own_hit = hit if hit and hit.earlier_evals < evals else None
        known_hits = [rival for known_sec, rival in rivals if known_sec <= now_sec]
        limit_sec = beaten_after_sec(evals, own_hit, known_hits)
        if limit_sec < seconds[evals]:
            stop_sec = max(now_sec, math.nextafter(limit_sec, math.inf))
            return _cut(trial, evals, stop_sec, Status.BEATEN)
    return trial


def _cut(trial: TrialLog, evals: int, stop_sec: float, status: Status) -> TrialLog:
    """Returns the trial as if it had ended at this time, after so many evals."""
    assert trial.curve is not None
    names = ("seconds", "steps", "validation", "test")
    return replace(
        trial,
        curve=replace(trial.curve, **{name: getattr(trial.curve, name)[:evals] for name in names}),
        facts=replace(trial.facts, status=status),
        summary={"submission_sec": stop_sec},
    )


def submission_hours(trials: list[TrialLog]) -> float:
    ends = (max(t.stopped_at[0], t.curve.seconds.max(initial=0)) for t in trials if t.curve)
    return sum(ends) / 3600


def _validation_share(workload: str) -> float:
    """Returns the share of an eval's examples that are of the validation split."""
    task = registry.TASKS[workload]
    count = task.num_validation_examples
    return count / (eval_train_count(task, count) + count + (task.num_test_examples or 0))


def _hours_off_the_clock(trials: list[TrialLog], *, validation_only: bool) -> np.ndarray:
    """Returns the hours of the evals that these trials have kept, and of their logging."""
    seconds = np.zeros(2)
    for trial in trials:
        if trial.curve and len(trial.curve.seconds):
            log = pd.read_csv(f"{trial.path}/eval_measurements.csv")
            row = log.iloc[len(trial.curve.seconds) - 1]
            share = _validation_share(trial.place.workload) if validation_only else 1
            seconds += share * row["accumulated_eval_time"], row["accumulated_logging_time"]
    return seconds / 3600


def main() -> int:
    default_archive = REAL_DATA / "leaderboard-logs" / "v05-external.tar.xz"
    archive = Path(sys.argv[1]) if sys.argv[1:] else default_archive
    if not archive.is_file():
        exit_without_data(archive)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
        return _report(scoring.score(Path(folder, "external_tuning"), rules="0.5"))


def _report(board: Board) -> int:
    """Prints what each schedule saves on the base workloads, and returns 1 if a time changes."""

    def base(trials: list[TrialLog]) -> list[TrialLog]:
        return [trial for trial in trials if trial.place.workload in board.benchmark.base]

    def timed(trials: list[TrialLog]) -> list[TrialLog]:
        return [trial for trial in base(trials) if trial.place.submission in WITH_EVAL_TIMES]

    def machine_hours(trials: list[TrialLog], *, validation_only: bool = False) -> float:
        other_hours = _hours_off_the_clock(timed(trials), validation_only=validation_only)
        return submission_hours(timed(trials)) + other_hours.sum()

    all_hours, timed_hours = submission_hours(base(board.trials)), machine_hours(board.trials)
    eval_hours = _hours_off_the_clock(timed(board.trials), validation_only=False)[0]
    print(f"{len(board.scored_trials):,} trials, with {all_hours:,.0f} h of submission time on the")
    print(f"base workloads. {' and '.join(WITH_EVAL_TIMES)} took {timed_hours:,.0f} machine hours")
    print(f"there, of which evals were {eval_hours / timed_hours:.1%}.")
    faults = []
    for schedule in SCHEDULES:
        stopped, cheapest = (replay(board, schedule, validation_only=v) for v in (False, True))
        faults += [*changes(board, stopped), *changes(board, cheapest)]
        savings = (
            1 - submission_hours(base(stopped)) / all_hours,
            1 - machine_hours(stopped) / timed_hours,
            1 - machine_hours(cheapest, validation_only=True) / timed_hours,
        )
        print(
            f"{schedule}: --stop_beaten_trials saves {savings[0]:.1%} of the submission time, and "
            f"{savings[1]:.1%} of those machine hours. --score_only saves {savings[2]:.1%} of them."
        )
    print(*faults or ["Every study's time is the same, under both procedures."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
