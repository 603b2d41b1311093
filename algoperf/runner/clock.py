"""Keeps the one clock of a trial, which puts every second into exactly one account.

Submission time is the sum of `SUBMISSION_ACCOUNTS`. Only that time counts against the budget and
towards a time to target.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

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
WARM_UP = Phase("warm_up", "Warm-up after a restore")


class Clock:
    """Splits the wall time of a trial among the accounts. It is always in exactly one phase.

    `wait_for_device` blocks until the device has done all queued work, and `now` returns a time in
    seconds. `on_span`, if there is one, is given the title and the length of each phase that ends.
    """

    def __init__(
        self,
        wait_for_device: Callable[[], None],
        now: Callable[[], float],
        on_span: Callable[[str, float], None] | None = None,
    ) -> None:
        self._wait_for_device = wait_for_device
        self.now = now
        self.on_span = on_span
        self._seconds = dict.fromkeys(ACCOUNTS, 0.0)
        self._submission_sec = 0.0
        self._on_submission_time = False
        self._since = now()
        self._unbilled: list[float] = []  # The lengths of warm-up steps not yet charged for.
        self.phase = INIT_DATA
        self.carried: Mapping[str, float] = {}  # The accounts as a checkpoint had them.

    def resume_from(self, seconds: Mapping[str, float]) -> None:
        """Continues from the accounts that a checkpoint has stored."""
        self.carried = seconds
        self._seconds = self._seconds | {RESTORE.account: 0.0, WARM_UP.account: 0.0, **seconds}
        self._submission_sec = sum(seconds[account] for account in SUBMISSION_ACCOUNTS)

    def end_warm_up_step(self, steps: int) -> None:
        """Ends one of the first steps after a restore, which is step number `steps` from 1.

        Such a step compiles again what the trial has already paid for. So it runs off the
        submission's clock, and `bill_warm_up` charges for it afterwards.
        """
        self._wait_for_device()
        self._unbilled.append(self.now() - self._since)
        self.switch_to(LOG)
        self.bill_warm_up(steps)

    def bill_warm_up(self, steps: int) -> None:
        """Charges each warm-up step to the submission, but no more than a usual step's mean time.

        Until the trial has taken a usual step, there is no mean, and the charge waits.
        """
        seconds, usual_steps = self._seconds, steps - 1 - len(self._unbilled)
        if self._unbilled and usual_steps > 0:
            mean = (seconds["input_wait"] + seconds["update"]) / usual_steps
            bill = sum(min(span, mean) for span in self._unbilled)
            seconds[WARM_UP.account] -= bill
            seconds["update"] += bill
            self._submission_sec += bill
            self._unbilled.clear()

    def switch_to(self, phase: Phase, *, wait: bool = True) -> None:
        """Ends the present phase and begins another.

        Where submission time starts or stops, it first waits for the device, unless `wait` is
        false.
        """
        on_submission_time = phase.account in SUBMISSION_ACCOUNTS
        if wait and on_submission_time != self._on_submission_time:
            # Devices run behind Python: queued work belongs to the side that queued it.
            self._wait_for_device()
        now = self.now()
        span, self._since = now - self._since, now
        self._seconds[self.phase.account] += span
        if self._on_submission_time:
            self._submission_sec += span
        if self.on_span is not None:
            self.on_span(self.phase.title, span)
        self.phase, self._on_submission_time = phase, on_submission_time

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
        running = self.now() - self._since if self._on_submission_time else 0.0
        return self._submission_sec + running

    def seconds(self) -> dict[str, float]:
        """Returns the accounts up to this instant. They sum to the wall time."""
        account = self.phase.account
        return self._seconds | {account: self._seconds[account] + self.now() - self._since}
