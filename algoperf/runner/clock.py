"""Keeps the one clock of a trial, which puts every second into exactly one account.

Submission time is the sum of `SUBMISSION_ACCOUNTS`. Only that time counts against the budget and
towards a time to target.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from algoperf.runner.fairness.suspension import SHORTEST_SEC, Suspension

SUBMISSION_ACCOUNTS = ("first_step", "input_wait", "update", "prepare_for_eval")
ACCOUNTS = ("setup", *SUBMISSION_ACCOUNTS, "eval", "logging", "checkpoint")


class Phase(NamedTuple):
    """Names something that a trial does, and the account that its time goes to."""

    account: str
    title: str  # It names the phase's row in the table of --profile.


INIT_DATA = Phase("setup", "Initializing dataset")
INIT_MODEL = Phase("setup", "Initializing model")
INIT_OPTIMIZER = Phase("setup", "Initializing optimizer")
FIRST_STEP = Phase("first_step", "Data selection"), Phase("first_step", "Update parameters")
SELECT = Phase("input_wait", "Data selection")
UPDATE = Phase("update", "Update parameters")
STEP = SELECT, UPDATE
PREPARE = Phase("prepare_for_eval", "Prepare for eval")
EVALUATE = Phase("eval", "Evaluation")
LOG = Phase("logging", "Logging")
CHECKPOINT = Phase("checkpoint", "Checkpoint")
# Only a trial that was resumed has these two accounts.
RESTORE = Phase("restore", "Restore")
WARM_UP_ACCOUNT = "warm_up"
# Only a trial that was suspended on the submission's clock has this one.
SUSPENDED_ACCOUNT = "suspended"


class Clock:
    """Splits the wall time of a trial among the accounts. It is always in exactly one phase.

    `wait_for_device` blocks until the device has done all queued work, and `now` returns a time in
    seconds. `on_span`, if there is one, is given the title and the length of each phase that ends.
    `take_suspensions` returns the times at which the process has stood still since its last call.
    """

    def __init__(
        self,
        wait_for_device: Callable[[], None],
        now: Callable[[], float],
        on_span: Callable[[str, float], None] | None = None,
        take_suspensions: Callable[[], list[Suspension]] = list,
    ) -> None:
        self._take_suspensions = take_suspensions
        self._wait_for_device = wait_for_device
        self.now = now
        self.on_span = on_span
        self._seconds = dict.fromkeys(ACCOUNTS, 0.0)
        self._submission_sec = 0.0
        self.is_charging = False  # Whether the present phase is submission time.
        self._since = now()
        self._suspensions: list[Suspension] = []
        self.slow_account = UPDATE.account  # The last submission account that had a long span.
        self.phase = INIT_DATA
        self.carried: Mapping[str, float] = {}  # The accounts as a checkpoint had them.

    def resume_from(self, seconds: Mapping[str, float]) -> None:
        """Continues from the accounts that a checkpoint has stored."""
        self.carried = seconds
        self._seconds = self._seconds | {RESTORE.account: 0.0, WARM_UP_ACCOUNT: 0.0, **seconds}
        self._submission_sec = sum(seconds[account] for account in SUBMISSION_ACCOUNTS)

    def refund(self, seconds: float, likely_source: str, account: str) -> None:
        """Moves seconds that were charged to the submission into an account that is not charged.

        They come out of the account `likely_source` as far as that goes, and then out of the
        others.
        """
        self.switch_to(self.phase)
        for source in (likely_source, *SUBMISSION_ACCOUNTS):
            share = min(seconds, self._seconds[source])
            self._seconds[source] -= share
            self._seconds[account] = self._seconds.get(account, 0.0) + share
            self._submission_sec -= share
            seconds -= share

    def suspensions(self) -> list[Suspension]:
        """Returns the suspensions that have fallen into submission time, and are not yet taken."""
        if self.now() - self._since > SHORTEST_SEC:
            self._note_long_span()
        return self._suspensions

    def take_suspensions(self) -> list[Suspension]:
        """Returns the suspensions that have fallen into submission time since the last call."""
        suspensions, self._suspensions = self.suspensions(), []
        return suspensions

    def switch_to(self, phase: Phase, *, wait: bool = True) -> None:
        """Ends the present phase and begins another.

        Where submission time starts or stops, it first waits for the device, unless `wait` is
        false.
        """
        is_charging = phase.account in SUBMISSION_ACCOUNTS
        if wait and is_charging != self.is_charging:
            # Devices run behind Python: queued work belongs to the side that queued it.
            self._wait_for_device()
        now = self.now()
        span, self._since = now - self._since, now
        self._seconds[self.phase.account] += span
        if self.is_charging:
            self._submission_sec += span
        if span > SHORTEST_SEC:
            self._note_long_span()
        if self.on_span is not None:
            self.on_span(self.phase.title, span)
        self.phase, self.is_charging = phase, is_charging

    def end_selection(self, device_busy_until: float) -> None:
        """Switches from SELECT to UPDATE. Only the device's idle time counts as a wait for input.

        The host runs ahead of the device, so it often selects a batch while earlier steps are still
        being computed. That time belongs to those steps.
        """
        began = self._since
        self.switch_to(UPDATE)
        if device_busy_until > began:
            overlap = min(device_busy_until, self._since) - began
            self._seconds[SELECT.account] = max(0.0, self._seconds[SELECT.account] - overlap)
            self._seconds[UPDATE.account] += overlap

    def submission_sec(self) -> float:
        """Returns the submission time up to this instant, as this rank has measured it."""
        running = self.now() - self._since if self.is_charging else 0.0
        return self._submission_sec + running

    def seconds(self) -> dict[str, float]:
        """Returns the accounts up to this instant. They sum to the wall time."""
        account = self.phase.account
        return self._seconds | {account: self._seconds[account] + self.now() - self._since}

    def _note_long_span(self) -> None:
        """Looks for suspensions in the present phase, which has lasted long enough to hold one."""
        suspensions = self._take_suspensions()
        if self.is_charging:
            self._suspensions += suspensions
            self.slow_account = self.phase.account
