"""Sees to it that a trial pays for compiling each of its programs once, and only once.

A resumed trial runs in a new process, which must compile everything again. That time, as the
framework reports it, is refunded. The rest of each step is charged as usual.

The frameworks give all variants of a program one name, whatever their shapes or static arguments.
So a name is refunded as often as it was paid for, unless it would have gone on compiling anyway.
"""

import collections
from collections.abc import Mapping
from typing import Any

from algoperf.backends.monitors.base import DeviceMonitor
from algoperf.runner import clock

# Any program may be compiled in so many steps while the shapes and types of its arguments settle.
_SETTLING_STEPS = 3
_MAX_VARIANTS = 100  # A program that is compiled in so many steps is taken never to settle.


class CompileBill:
    """Notes in which steps a trial has compiled each program, and refunds what is repeated.

    Args:
        monitor: Reports what the framework compiles.
        trial_clock: The clock that gives the refunds.
        earlier_record: The `record` of the trial's earlier launches. It is empty for a new trial,
            and None for a checkpoint from a release that kept none.

    Attributes:
        has_used_cache: Whether a program came out of a cache on disk, on the submission's clock.
    """

    def __init__(
        self,
        monitor: DeviceMonitor,
        trial_clock: clock.Clock,
        earlier_record: Mapping[str, Any] | None,
    ) -> None:
        self._monitor, self._clock = monitor, trial_clock
        self.has_used_cache = False
        self._refunds_if_unknown = 2 if earlier_record is None else 0
        record = earlier_record or {}
        self._step: int = record.get("steps", 0)
        self._paid_steps = {name: list(steps) for name, steps in record.get("paid", {}).items()}
        self._refunds_left = {
            program: _variants_in_use(steps, self._step)
            for program, steps in self._paid_steps.items()
        }

    def record(self) -> dict[str, Any]:
        """Returns the number of steps so far, and those that have paid for each program."""
        return {"steps": self._step, "paid": self._paid_steps}

    def note_uncharged(self) -> None:
        """Notes what was compiled while the clock stood, since a later step may rely on it."""
        for compilation in self._monitor.take_compilations():
            self._paid_steps.setdefault(compilation.program, [])

    def settle(self) -> None:
        """Accounts for what the step, or the `prepare_for_eval`, that has just run has compiled."""
        account = self._clock.phase.account
        is_step = account != clock.PREPARE.account
        self._step += is_step
        if not (compilations := self._monitor.take_compilations()):
            return
        # Some frameworks name no programs, so those of `prepare_for_eval` are counted apart.
        prefix = "" if is_step else f"{account}: "
        seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        for compilation in compilations:
            seconds[prefix + compilation.program] += compilation.seconds
            self.has_used_cache |= compilation.was_cached
        self._take_out_suspensions(seconds)
        for program, compile_sec in seconds.items():
            if refunds_left := self._refunds_left.get(program, self._refunds_if_unknown):
                self._refunds_left[program] = refunds_left - 1
                self._clock.refund(compile_sec, account, clock.WARM_UP_ACCOUNT)
            paid_steps = self._paid_steps.setdefault(program, [])
            if (not refunds_left or self._refunds_if_unknown) and len(paid_steps) < _MAX_VARIANTS:
                paid_steps.append(self._step)

    def _take_out_suspensions(self, seconds: dict[str, float]) -> None:
        """Shortens each compilation that holds a suspension, which gets a refund of its own."""
        for suspension in self._clock.suspensions():
            longest = max(seconds, key=seconds.__getitem__)
            if seconds[longest] >= (suspended_sec := suspension.end - suspension.start):
                seconds[longest] -= suspended_sec


def _variants_in_use(paid_steps: list[int], step_count: int) -> int:
    """Returns how many times a new process must compile a program to catch up with the old one.

    A program with a fixed set of variants meets most of them early. One that has kept on compiling
    needs only its latest variant again, and would have paid for the next without any resume.
    """
    late_count = sum(step > step_count / 2 for step in paid_steps)
    has_settled = late_count <= len(paid_steps) / 4 and len(paid_steps) < _MAX_VARIANTS
    return max(len(paid_steps), 1) if has_settled or len(paid_steps) <= _SETTLING_STEPS else 1
