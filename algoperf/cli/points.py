"""`algoperf points` prints the hyperparameters that a search will try, and runs nothing."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoperf import algorithms, rules
from algoperf.cli import console
from algoperf.cli.submission_flags import SubmissionFlags
from algoperf.errors import DONE, UsageError
from algoperf.fields import copy_flag, flag
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.settings import Settings as RunSettings
from algoperf.runner.tuning import read_search, read_space
from algoperf.scoring.tuning.ranges import label_of, range_of, varies
from algoperf.storage.files import to_json


@dataclass(frozen=True, kw_only=True)
class Settings(SubmissionFlags):
    """Holds the flags of `algoperf points`."""

    num_tuning_trials: int | None = flag(
        None,
        "Print this many points. If unset, as many as the rules give a study, or all of a shorter "
        "list.",
        minimum=1,
    )
    skip_points: int = copy_flag(RunSettings, "skip_points")
    workload: str = flag(
        "mnist",
        "Print the points for this workload. Only the target-setting algorithms have a different "
        "point for each.",
    )
    json: bool = flag(False, "Print the points as JSON with all their digits, in place of a table.")


def main(settings: Settings) -> int:
    console.set_up_logging()
    run = _as_run(settings)
    space, origin = read_space(run)
    usual_count = rules.load().trials_per_study
    if isinstance(space, list):
        usual_count = max(1, min(usual_count, len(space) - settings.skip_points))
    search = read_search(replace(run, num_tuning_trials=settings.num_tuning_trials or usual_count))
    points = [point or {} for point in search.values]
    if settings.json:
        trials = [{"trial": n, "hyperparameters": point} for n, point in enumerate(points, 1)]
        print(to_json({"search_space": origin, "points": trials}))
    else:
        _print_points(points, space if isinstance(space, dict) else {}, origin)
    return DONE


def _as_run(settings: Settings) -> RunSettings:
    """Returns the settings of the run. SUBMISSION may also be a search space, or its folder."""
    name = settings.submission_path
    path = Path(os.path.expanduser(name))
    space = path if path.suffix == ".json" else path / algorithms.SPACE
    names_a_space = name not in algorithms.BUILT_IN and os.path.isfile(space)
    if names_a_space:
        space = settings.tuning_search_space or space
        settings = replace(
            settings, framework="pytorch", tuning_search_space=None if settings.hparams else space
        )
    run = replace(settings.as_run(skip_points=settings.skip_points), workload=settings.workload)
    if not names_a_space:
        find_submission(run)  # This refuses a name that is mistyped.
    if run.self_tuning:
        raise UsageError(
            f"{name} has no search space here, so it has no points. Name one in "
            "--tuning_search_space, and drop any --tuning_ruleset=self."
        )
    return run


def _print_points(points: list[dict[str, Any]], ranges: dict[str, Any], origin: str) -> None:
    """Prints a column for each hyperparameter that varies, then its range, and then the others."""
    columns = {name: [point[name] for point in points] for name in points[0]}
    tuned = [name for name, values in columns.items() if varies(values)] or list(columns)
    rows = [[str(n), *(_cell(point[name]) for name in tuned)] for n, point in enumerate(points, 1)]
    console.print_wide_table(f"The points of {origin}", ["Trial", *tuned], rows)
    for name in tuned if ranges else ():
        if choices := ranges[name].get("feasible_points"):
            console.print_text(f"{name}: one of {', '.join(map(_cell, choices))}")
        else:
            console.print_text(f"{name}: {range_of(name, columns[name], ranges[name]).text}")
    if fixed := [f"{name}={_cell(points[0][name])}" for name in columns if name not in tuned]:
        console.print_text(f"The same in every trial: {', '.join(fixed)}")


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else label_of(value)
