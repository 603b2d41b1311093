"""Says when a trial can no longer be its study's best, under either scoring procedure.

The written rules take a study's fastest trial. The published leaderboards took the trial that
reached the target in the fewest evals, and the fastest of those. A trial is *beaten* once it has
lost in both ways, so that stopping it changes neither score.
"""

import math
from collections.abc import Collection
from typing import NamedTuple


class Hit(NamedTuple):
    """A trial's first eval that reaches the target. Hits sort as in the published procedure."""

    earlier_evals: int
    seconds: float  # Submission time.


def beaten_after_sec(evals: int, own_hit: Hit | None, other_hits: Collection[Hit]) -> float:
    """Returns the submission time past which a trial is beaten, or infinity if there is none yet.

    `evals` counts the trial's evals so far, so the answer holds until its next one. `other_hits`
    are those of the study's other trials. A trial that only ties with the best is not beaten.

    Example:
        >>> winner = Hit(earlier_evals=3, seconds=40.0)
        >>> beaten_after_sec(3, None, [winner])
        40.0
        >>> beaten_after_sec(2, None, [winner])  # It could still hit in fewer evals.
        inf
    """
    if own_hit is not None:
        has_lost = own_hit.seconds > beaten_after_sec(own_hit.earlier_evals, None, other_hits)
        return 0.0 if has_lost else math.inf
    first = min(other_hits, default=None)
    if first is None or evals < first.earlier_evals:
        return math.inf
    return first.seconds if evals == first.earlier_evals else min(h.seconds for h in other_hits)
