"""The one clock of a trial. Every second goes to exactly one account."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

SUBMISSION_ACCOUNTS = ("first_step", "input_wait", "update", "prepare_for_eval")
ACCOUNTS = ("setup", *SUBMISSION_ACCOUNTS, "eval", "logging", "checkpoint")


class Phase(NamedTuple):
    account: str
    title: str  # Its row in the table of --profile.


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
        self._unbilled: list[float] = []
        self.phase = INIT_DATA
        self.carried: Mapping[str, float] = {}  # The accounts as a checkpoint had them.

    def resume_from(self, seconds: Mapping[str, float]) -> None:
        self.carried = seconds
        self._seconds = self._seconds | {RESTORE.account: 0.0, WARM_UP.account: 0.0, **seconds}
        self._submission_sec = sum(seconds[account] for account in SUBMISSION_ACCOUNTS)

    def end_warm_up_step(self, steps: int) -> None:
        self._wait_for_device()
        self._unbilled.append(self.now() - self._since)
        self.switch_to(LOG)
        self.bill_warm_up(steps)

    def bill_warm_up(self, steps: int) -> None:
        """Bills the steps of warm-up at most the mean of the usual ones, if there are any."""
        seconds, usual_steps = self._seconds, steps - 1 - len(self._unbilled)
        if self._unbilled and usual_steps > 0:
            mean = (seconds["input_wait"] + seconds["update"]) / usual_steps
            bill = sum(min(span, mean) for span in self._unbilled)
            seconds[WARM_UP.account] -= bill
            seconds["update"] += bill
            self._submission_sec += bill
            self._unbilled.clear()

    def switch_to(self, phase: Phase, *, wait: bool = True) -> None:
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
        """Switches from SELECT to UPDATE. Only time in which the device was idle was a wait.

        The host runs ahead of the device, so it often selects a batch while earlier steps are
        still being computed. That time belongs to those steps.
        """
        began = self._since
        self.switch_to(UPDATE)
        if device_busy_until > began:
            overlap = min(device_busy_until, self._since) - began
            self._seconds[SELECT.account] = max(0.0, self._seconds[SELECT.account] - overlap)
            self._seconds[UPDATE.account] += overlap

    def submission_sec(self) -> float:
        running = self.now() - self._since if self._on_submission_time else 0.0
        return self._submission_sec + running

    def seconds(self) -> dict[str, float]:
        """The accounts up to this instant. They sum to the wall time."""
        account = self.phase.account
        return self._seconds | {account: self._seconds[account] + self.now() - self._since}
