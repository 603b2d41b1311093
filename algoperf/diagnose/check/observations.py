"""Holds what the PyTorch and JAX watchers observe while a submission takes its steps."""

import collections
import os
import sys
from dataclasses import dataclass, field
from types import FrameType

from algoperf.runner.loading import user_code


@dataclass
class StepObservations:
    """Records which steps compiled something, and where the host waited for the device."""

    step: int = -1  # The step that is running, or -1 between steps.
    compiling_steps: set[int] = field(default_factory=set)
    # Maps each line of code that made the host wait for a value to the steps in which it did.
    syncs: dict[str, set[int]] = field(default_factory=lambda: collections.defaultdict(set))

    def record_sync(self, operation: str) -> None:
        """Records a wait for the device, if the submission's code caused it during a step.

        `operation` names what read the value, such as "item".
        """
        frame: FrameType | None = sys._getframe(1)
        while frame and not user_code.is_users_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and self.step >= 0:
            file = os.path.basename(frame.f_code.co_filename)
            self.syncs[f"{file}, line {frame.f_lineno} ({operation})"].add(self.step)
