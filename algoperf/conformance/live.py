"""Logs how a running trial of the baseline stands against the published runs."""

import contextlib
from pathlib import Path

from absl import logging

from algoperf.errors import UsageError
from algoperf.records.discovery import find_trials


class LiveCheck:
    """Checks a trial on each request, until it is outside or proves to have no published match."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_settled = False
        self._shown_notes: set[str] = set()

    def report(self) -> None:
        """Logs the standing. Call it while the submission's clock is stopped."""
        if not self._is_settled:
            # A trial must survive the loss of its folder, which its writer restores.
            with contextlib.suppress(UsageError, OSError):
                self._check()

    def _check(self) -> None:
        from algoperf.conformance.verdicts import Verdict, check_trial  # Not needed at start-up.

        for place, folder in find_trials(self._folder).trials:
            standing = check_trial(place, folder)
            is_outside = standing.verdict is Verdict.OUTSIDE
            self._is_settled = is_outside or standing.reference is None
            if standing.reference:
                notes = [note for note in standing.notes if note not in self._shown_notes]
                self._shown_notes.update(notes)
                log = logging.warning if is_outside else logging.info
                log("Conformance: %s. %s", standing.verdict, " ".join([standing.reason, *notes]))
