"""Measures batch norm's statistics anew, for weights that are evaluated but not trained at.

A schedule-free optimizer takes its gradients at one point and is evaluated at another, where the
running statistics do not fit. So the latest training batches are kept in the optimizer state, and
are run through the model before each eval. Drawing new batches would change the later steps.
"""

import math

from algoperf import spec

_EXAMPLES, _MAX_BATCHES = 512, 32


def keep_latest(batches: list[spec.Batch], batch: spec.Batch, ranks: int = 1) -> list[spec.Batch]:
    """Appends a batch, and returns the fewest latest ones that hold 512 examples, or else 32."""
    targets = batch["targets"]
    rows = len(targets[0] if isinstance(targets, tuple | list) else targets) * ranks
    return [*batches, batch][-min(math.ceil(_EXAMPLES / rows), _MAX_BATCHES) :]
