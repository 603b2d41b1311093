"""Keeps the scalars of the latest steps, so that those before a divergence can still be logged.

The scalars stay on the device. Only the newest is read, and only when a step is logged anyway or
many have piled up, so an ordinary step does not wait for the device.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

KEPT_STEPS = 100
_MAX_UNREAD_STEPS = 1000


class Step(NamedTuple):
    """Stands for one step, whose scalars include `loss` and `grad_norm`."""

    number: int
    read_scalars: Callable[[], Mapping[str, Any]]
    is_logged: bool

    def is_finite(self) -> bool:
        scalars = self.read_scalars()
        values = (scalars.get(name, 0) for name in ("loss", "grad_norm"))
        # Under torch_xla, `float` would count as an operation that falls back to the host.
        return all(np.isfinite(v.tolist() if hasattr(v, "tolist") else v).all() for v in values)


class RecentSteps:
    """Follows a trial's steps, and holds on to those that led to a NaN or an infinity."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._up_to_divergence: list[Step] = []

    def add(self, step: Step) -> None:
        self._steps.append(step)
        if step.is_logged or len(self._steps) > _MAX_UNREAD_STEPS:
            self._drop_old_steps()

    def last_steps(self) -> list[Step]:
        """Returns the steps up to the first that is not finite, or else simply the latest."""
        self._drop_old_steps()
        return self._up_to_divergence or self._steps

    def _drop_old_steps(self) -> None:
        if not self._steps or self._steps[-1].is_finite():
            self._up_to_divergence = []  # An optimizer may have skipped a bad step.
        elif not self._up_to_divergence:
            end = len(self._steps)
            while end > 1 and not self._steps[end - 2].is_finite():
                end -= 1
            self._up_to_divergence = self._steps[:end][-KEPT_STEPS:]
        del self._steps[:-KEPT_STEPS]
