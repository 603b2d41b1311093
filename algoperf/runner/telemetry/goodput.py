"""Accounts for a trial's wall time over all of its launches, from the first start until now.

Goodput is the share of that time which went into training steps that were kept.
"""

import collections
import itertools
import time
from collections.abc import Mapping
from typing import Any

from algoperf.runner.clock import SUBMISSION_ACCOUNTS, Clock

# This gives each account its category, named as in Google's ml-goodput-measurement where possible.
CATEGORIES = {
    "update": "productive",
    "device_start": "device_initialization",
    "setup": "training_prep",
    "first_step": "program_startup",
    "warm_up": "program_startup",
    "input_wait": "data_loading_sync",
    "checkpoint": "checkpoint_save",
    "restore": "checkpoint_restore",
    "prepare_for_eval": "evaluation",
    "eval": "evaluation",
    "logging": "other",
    "suspended": "other",
}
_WASTED, _RECOVERY = "wasted_progress", "infrastructure_recovery"


class GoodputTracker:
    """Adds this launch's clock to the times of a trial's earlier launches."""

    def __init__(
        self,
        earlier_launches: list[dict[str, Any]],
        clock: Clock,
        start_up_sec: Mapping[str, float],
    ) -> None:
        """Starts the count. `start_up_sec` has the time that passed before the clock was made."""
        self._earlier_launches = earlier_launches
        self._clock = clock
        self._start_up_sec = start_up_sec
        self._began = time.time() - sum(start_up_sec.values())

    def launches(self) -> list[dict[str, Any]]:
        """Returns the entries of launches.json: when each launch began, and its own accounts."""
        seconds = collections.Counter(self._start_up_sec)
        seconds.update(self._clock.seconds())
        seconds.subtract(self._clock.carried)
        return [*self._earlier_launches, {"began": self._began, "seconds": dict(seconds)}]

    def goodput(self) -> dict[str, Any]:
        """Returns the `goodput` entry of summary.json, with the seconds of each category."""
        launches, clock_sec = self.launches(), self._clock.seconds()
        seconds = dict.fromkeys([*CATEGORIES.values(), _WASTED, _RECOVERY], 0.0)
        for account in {account for launch in launches for account in launch["seconds"]}:
            spent_sec = sum(launch["seconds"].get(account, 0.0) for launch in launches)
            # The clock holds the steps that led to the present state. All others were done again.
            is_redone = account in SUBMISSION_ACCOUNTS and len(launches) > 1
            redone_sec = max(0.0, spent_sec - clock_sec[account]) if is_redone else 0.0
            seconds[CATEGORIES.get(account, "other")] += spent_sec - redone_sec
            seconds[_WASTED] += redone_sec
        for launch_before, launch_after in itertools.pairwise(launches):
            last_seen = launch_before["began"] + sum(launch_before["seconds"].values())
            seconds[_RECOVERY] += max(0.0, launch_after["began"] - last_seen)
        wall_sec = sum(seconds.values())
        return {
            "fraction": seconds["productive"] / wall_sec if wall_sec else 0.0,
            "restarts": len(self._earlier_launches),
            "wall_sec": wall_sec,
            "seconds": seconds,
        }
