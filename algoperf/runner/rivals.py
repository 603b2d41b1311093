"""Follows the other trials of a study, for --stop_beaten_trials.

The trials may be this launch's, or those of any other process that writes to the same folder or
bucket. They know of each other only through their records, so nothing has to coordinate them.
"""

from collections.abc import Collection
from dataclasses import replace

from absl import logging

from algoperf.errors import OutageError, UsageError
from algoperf.records import study_reader
from algoperf.records.evals import Curve
from algoperf.records.summary import Summary
from algoperf.rules.beaten import Hit, beaten_after_sec
from algoperf.rules.target import Target
from algoperf.runner.resume.fingerprint import SPEED_FLAGS, Fingerprint
from algoperf.runner.tuning import Search
from algoperf.storage.paths import Location


def first_hit(summary: Summary, curve: Curve) -> Hit | None:
    """Returns a trial's hit as a score finds it, if its summary names the same eval."""
    value, higher_is_better = summary.validation_target_value, summary.higher_is_better
    if value is None or higher_is_better is None:
        return None
    target = Target(metric=curve.metric, value=value, higher_is_better=higher_is_better)
    row = target.first_hit(curve.validation.tolist())
    if row is None or curve.steps[row] != summary.steps_to_target:
        return None
    return Hit(row, float(curve.seconds[row]))


def is_beaten(summary: Summary, curve: Curve, hits: Collection[Hit]) -> bool:
    """Returns whether a trial, as far as it has run, has lost to these hits of its study."""
    own_hit = first_hit(summary, curve)
    return summary.submission_sec > beaten_after_sec(len(curve.seconds), own_hit, hits)


class Rivals:
    """Finds the hits that can beat a trial: those of the same search that no restart will undo.

    When in doubt it leaves a hit out, which can only make a trial run longer.
    """

    def __init__(self, study: Location, search: Search, fingerprint: Fingerprint) -> None:
        self._study, self._search, self._fingerprint = study, search, fingerprint
        # What was found of each trial's hit, by the trial's number, seed and time to target.
        self._checked_hits: dict[tuple[int, int, float | None], Hit | None] = {}

    def hits_against(self, number: int) -> list[Hit]:
        """Reads the hits that the trials other than this one have at present."""
        try:
            numbers = study_reader.trial_numbers(self._study)
            # A trial past the end of the search is left over from another one.
            others = [n for n in numbers if n != number and n <= len(self._search.values)]
            summaries = study_reader.read_summaries(self._study, others)
            return [hit for n, summary in summaries.items() if (hit := self._hit_of(n, summary))]
        except (OSError, OutageError, UsageError) as error:
            logging.warning("The study's other trials cannot be read, so none is beaten: %s", error)
            return []

    def still_beat(self, number: int, summary: Summary) -> bool:
        """Returns whether a trial that was stopped as beaten has lost to the present hits too."""
        trial = study_reader.read_trial(self._study, number, summary)
        return trial is not None and is_beaten(summary, trial.curve, self.hits_against(number))

    def _hit_of(self, number: int, summary: Summary) -> Hit | None:
        key = (number, summary.seed, summary.time_to_target_sec)
        if summary.time_to_target_sec is not None and key not in self._checked_hits:
            trial = study_reader.read_trial(self._study, number, summary)
            if trial and trial.keeps_its_hit:
                is_rival = self._is_of_this_search(number, trial)
                self._checked_hits[key] = first_hit(summary, trial.curve) if is_rival else None
        return self._checked_hits.get(key)

    def _is_of_this_search(self, number: int, trial: study_reader.StoredTrial) -> bool:
        """Returns whether this launch would have run the trial alike, and warns if not."""
        expected = replace(self._fingerprint, drawn_point=self._search.values[number - 1] or {})
        changes = ["its flags and meta data cannot be read"]
        if trial.launch:
            changes = expected.changes_since(
                Fingerprint.from_records(trial.launch, None), SPEED_FLAGS
            )
        if changes:
            logging.warning(
                "%s/trial_%d has reached the target, but beats no trial of this launch, since %s.",
                *(self._study, number, ", and ".join(changes)),
            )
        return not changes
