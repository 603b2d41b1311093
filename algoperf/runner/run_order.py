"""Puts a study's likely winners first, so that --stop_beaten_trials stops the others sooner.

The order changes no trial, since a trial's seed and hyperparameters follow from its number.
"""

import collections
import json
from collections.abc import Iterable, Mapping
from typing import Any

from absl import logging

from algoperf.errors import OutageError, UsageError
from algoperf.records import study_reader
from algoperf.records.discovery import is_study_name
from algoperf.records.summary import Summary
from algoperf.storage.paths import Location, names_in


class Wins:
    """Counts how many of one submission's studies each set of hyperparameters has won so far."""

    def __init__(self) -> None:
        self._counts: dict[str, collections.Counter[str]] = {}  # By point, and then by workload.

    @classmethod
    def read(cls, submission_folder: Location) -> "Wins":
        """Counts the wins in a folder of studies, as far as it can be read."""
        wins = cls()
        try:
            for name in filter(is_study_name, names_in(submission_folder)):
                for workload_name in names_in(submission_folder / name):
                    study = submission_folder / name / workload_name
                    numbers = study_reader.trial_numbers(study)
                    wins.add_study(study_reader.read_summaries(study, numbers).values())
        except (OSError, OutageError, UsageError) as error:
            logging.warning("Not all earlier studies can be read, to order the trials: %s", error)
        return wins

    def add(self, workload: str, point: Mapping[str, Any] | None) -> None:
        self._counts.setdefault(_key(point), collections.Counter())[workload] += 1

    def add_study(self, summaries: Iterable[Summary]) -> None:
        """Counts a win for the fastest of a study's trials, if any has reached the target."""
        finishers = [summary for summary in summaries if summary.time_to_target_sec is not None]
        if finishers:
            winner = min(finishers, key=lambda summary: summary.time_to_target_sec or 0)
            self.add(winner.workload, winner.hyperparameters)

    def rank(self, workload: str, point: Mapping[str, Any] | None) -> tuple[int, int]:
        """Returns a sort key: the most wins on this workload first, and then the most on any."""
        counts = self._counts.get(_key(point), collections.Counter())
        return -counts[workload], -counts.total()


def _key(point: Mapping[str, Any] | None) -> str:
    return json.dumps(point, sort_keys=True)
