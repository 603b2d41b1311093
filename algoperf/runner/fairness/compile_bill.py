"""Sees to it that a trial pays for compiling each of its programs once, and only once.

A resumed trial runs in a new process, which must compile everything again. That time, as the
framework reports it, is refunded. The rest of each step is charged as usual.
"""

import collections
from collections.abc import Mapping

from algoperf.backends.monitors.base import DeviceMonitor
from algoperf.runner import clock

# A program may be compiled in so many steps while the shapes and types of its arguments settle. One
# that is compiled more often would have been compiled again without any resume.
_SETTLING_STEPS = 3


class CompileBill:
    """Counts in how many steps a trial has compiled each program, and refunds what is repeated.

    Args:
        monitor: Reports what the framework compiles.
        trial_clock: The clock that gives the refunds.
        earlier_counts: The `counts` of the trial's earlier launches. It is empty for a new trial,
            and None for a checkpoint from a release that did not count.

    Attributes:
        counts: The number of steps that have paid for each program, by the program's name.
        has_used_cache: Whether a program came out of a cache on disk, on the submission's clock.
    """

    def __init__(
        self,
        monitor: DeviceMonitor,
        trial_clock: clock.Clock,
        earlier_counts: Mapping[str, int] | None,
    ) -> None:
        self._monitor, self._clock = monitor, trial_clock
        self.counts = dict(earlier_counts or {})
        self.has_used_cache = False
        self._refunds_left = {
            program: max(count, 1) if count <= _SETTLING_STEPS else 1
            for program, count in self.counts.items()
        }
        self._refunds_if_unknown = 2 if earlier_counts is None else 0

    def note_uncharged(self) -> None:
        """Notes what was compiled while the clock stood, since a later step may rely on it."""
        for compilation in self._monitor.take_compilations():
            self.counts.setdefault(compilation.program, 0)

    def settle(self) -> None:
        """Accounts for what the step, or the `prepare_for_eval`, that has just run has compiled."""
        if not (compilations := self._monitor.take_compilations()):
            return
        account = self._clock.phase.account
        # Some frameworks name no programs, so those of `prepare_for_eval` are counted apart.
        prefix = f"{account}: " if account == clock.PREPARE.account else ""
        seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
        for compilation in compilations:
            seconds[prefix + compilation.program] += compilation.seconds
            self.has_used_cache |= compilation.was_cached
        for program, compile_sec in seconds.items():
            if refunds_left := self._refunds_left.get(program, self._refunds_if_unknown):
                self._refunds_left[program] = refunds_left - 1
                self._clock.refund(compile_sec, account, clock.WARM_UP_ACCOUNT)
            if not refunds_left or self._refunds_if_unknown:
                self.counts[program] = self.counts.get(program, 0) + 1
