"""What the instruments of both frameworks share."""

import collections
import os
import sys
from dataclasses import dataclass, field
from types import FrameType

from algoperf.runner.loading import user_code


@dataclass
class Readings:
    step: int = -1  # The one that is under way, or -1.
    compiling_steps: set[int] = field(default_factory=set)
    # For each place where the host waited for a value, the steps in which it did.
    syncs: dict[str, set[int]] = field(default_factory=lambda: collections.defaultdict(set))

    def record_sync(self, how: str) -> None:
        """Only if the submission's code is what asked for it."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not user_code.is_users_file(frame.f_code.co_filename):
            frame = frame.f_back
        if frame and self.step >= 0:
            file = os.path.basename(frame.f_code.co_filename)
            self.syncs[f"{file}, line {frame.f_lineno} ({how})"].add(self.step)
