"""Decides which trials a launch runs, and with which hyperparameters and seeds."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from absl import logging

from algoperf import algorithms, halton, hyperparameters
from algoperf.data.pipeline.rng import derive_seed
from algoperf.errors import UsageError
from algoperf.runner.loading.submission import (
    find_submission,
    resolve_built_in_path,
    search_space_of,
)
from algoperf.runner.settings import Settings
from algoperf.user_files import as_number, read_json, read_json_or_file

MAX_TRIALS = 10_000


@dataclass(frozen=True, kw_only=True)
class Point:
    """Gives one trial its number, its seed and its hyperparameters."""

    number: int  # Trials count from 1.
    search_size: int  # It counts the whole search, whatever slice of it this launch runs.
    seed: int
    values: dict[str, Any] | None  # The hyperparameters in use. Self-tuning has none.
    drawn: dict[str, Any] | None  # What the search gave, which an hparams.json may override.


@dataclass(frozen=True)
class Search:
    """Holds the hyperparameters of every trial of a search, and the slice that this launch runs."""

    values: Sequence[dict[str, Any] | None]
    numbers: range  # The numbers of the trials that this launch runs.
    ranges: dict[str, Any] = field(default_factory=dict)  # A list of points has none.

    def points(self, rng_seed: int) -> list[Point]:
        """Returns the points of the trials that this launch runs.

        Trial i always has point i and a seed of its own, however the search is split among
        launches.
        """
        return [
            Point(
                number=number,
                search_size=len(self.values),
                seed=derive_seed(rng_seed, number) % 2**32,
                values=self.values[number - 1],
                drawn=self.values[number - 1],
            )
            for number in self.numbers
        ]


def read_search(settings: Settings) -> Search:
    """Returns the search that the flags describe. Under self-tuning, it is a single trial."""
    if settings.self_tuning:
        return Search([None], range(1, 2))
    space, origin = read_space(settings)
    is_named = settings.hparams or settings.tuning_search_space
    if not (is_named or settings.submission_path in algorithms.BUILT_IN):
        logging.info("The search space is %s.", origin)
    values = _draw_points(settings, space, origin)
    start, end = settings.hparam_start_index, settings.hparam_end_index
    if not values[start:end]:
        raise UsageError(
            f"--hparam_start_index={start} and --hparam_end_index={end} select none of the "
            f"{len(values)} points. They count from 0 and exclude the end; "
            "--num_tuning_trials sets the number of points."
        )
    ranges = space if isinstance(space, dict) else {}
    return Search(values, range(1, len(values) + 1)[start:end], ranges)


def read_point(path: Path) -> dict[str, Any]:
    """Returns the checked hyperparameters in a file such as hparams.json."""
    return _check_point(read_json(path, "The file"), str(path))


def _draw_points(settings: Settings, space: Any, origin: str) -> list[dict[str, Any]]:
    """Returns --num_tuning_trials points: the first of a list, or quasi-random ones from ranges."""
    count, skipped = settings.num_tuning_trials, settings.skip_points
    for name, value in {"num_tuning_trials": count, "skip_points": skipped}.items():
        if value > MAX_TRIALS:
            raise UsageError(f"--{name}={value} is over the limit of {MAX_TRIALS}.")
    if isinstance(space, list):
        space = _check_list(space, origin)
        if skipped >= len(space):
            raise UsageError(f"--skip_points={skipped} skips all {len(space)} points of {origin}.")
        if count > len(space) - skipped:
            message = "--num_tuning_trials is %d, but %s has only %d point(s), so that many run."
            logging.warning(message, count, origin, len(space) - skipped)
    elif isinstance(space, dict):
        space = _check_point(space, origin)
    else:
        raise UsageError(f"{origin} must hold a list of points, or an object of ranges.")
    try:
        points = halton.generate_search(space, skipped + count)[skipped:]
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None
    return [hyperparameters.as_dict(point) for point in points]


def read_space(settings: Settings) -> tuple[Any, str]:
    """Returns the search space as it was parsed, and the name by which messages call it."""
    if settings.hparams:
        return [read_json_or_file(settings.hparams, "--hparams")], "--hparams"
    path = settings.tuning_search_space
    if path is None and settings.submission_path in algorithms.BUILT_IN:
        path = algorithms.BUILT_IN[settings.submission_path].search_space_for(settings.workload)
    if path is None and not (path := search_space_of(find_submission(settings))):
        raise UsageError(
            "External tuning needs --tuning_search_space=FILE, or one point in --hparams, or a "
            f"{algorithms.SPACE} beside the submission. "
            "For a submission with no hyperparameters, pass --tuning_ruleset=self."
        )
    return read_json(resolve_built_in_path(path), "--tuning_search_space"), str(path)


def _check_list(points: list[Any], origin: str) -> list[dict[str, Any]]:
    """Returns a list's checked points, which must have the same names and hold no ranges."""
    if not points:
        raise UsageError(f"{origin} lists no point.")
    valid_points = [
        _check_point(point, f"{origin}, point {n}") for n, point in enumerate(points, 1)
    ]
    for number, point in enumerate(valid_points, 1):
        if unshared_names := sorted(point.keys() ^ valid_points[0].keys()):
            raise UsageError(
                f"{origin}: points 1 and {number} must have the same names, but only one of them "
                f"has {' or '.join(unshared_names)}."
            )
        if ranges := [k for k, v in point.items() if isinstance(v, dict) and _is_range(v)]:
            raise UsageError(
                f"{origin}: a point gives {ranges[0]} one value, not a range. Ranges go in a "
                "--tuning_search_space that is one object, with no list around it."
            )
    return valid_points


def _is_range(value: dict[str, Any]) -> bool:
    return "feasible_points" in value or value.keys() >= {"min", "max", "scaling"}


def _check_point(point: Any, origin: str) -> dict[str, Any]:
    """Returns a point or an object of ranges, once its names and values have been checked."""
    if not isinstance(point, dict):
        raise UsageError(f'{origin} must be an object such as {{"learning_rate": 0.001}}.')
    for name, value in point.items():
        if not hyperparameters.is_valid_name(name):
            raise UsageError(
                f"{origin}: {name!r} cannot name a hyperparameter, since submissions read those as "
                "attributes. Use letters, digits and underscores, and start with a letter."
            )
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise UsageError(f"{origin}: {name} is {value}, but numbers must be finite.") from None
    return {name: _unquote_numbers(value, f"{origin}: {name}") for name, value in point.items()}


def _unquote_numbers(value: Any, origin: str) -> Any:
    """Returns a value with each quoted decimal, such as "1e-3", turned into a number.

    Text is a valid value too, so it warns of each change, and of any other text that looks like a
    number or a boolean.
    """
    if isinstance(value, list):
        return [_unquote_numbers(item, origin) for item in value]
    if isinstance(value, dict):  # The ends of a range can only be numbers, and are read as such.
        return {
            k: v if k in ("min", "max") else _unquote_numbers(v, origin) for k, v in value.items()
        }
    if not isinstance(value, str):
        return value
    if isinstance(number := as_number(value), float):
        logging.warning(
            "%s is %r in quotes, which is read as the number %r.", origin, value, number
        )
        return number
    if number is not None or re.fullmatch(
        r"(?i)true|false|[-+]?\d+,\d+(e[-+]?\d+)?", value.strip()
    ):
        logging.warning(
            "%s is the text %r. For a number or a boolean, drop the quotes.", origin, value
        )
    return value
