"""Forecasts how many checkpoints a trial keeps, and warns if the disk will not hold them."""

import math
import shutil
from pathlib import Path

from absl import logging

from algoperf.data.options import GIB
from algoperf.runner.loading.context import RunContext

# A checkpoint holds the model and, as with Adam, two moments. In PyTorch it has the gradients too.
_MODELS_IN_A_CHECKPOINT = {"pytorch": 4, "jax": 3}


def checkpoints_kept(context: RunContext) -> int:
    """Returns about how many checkpoints are on the disk when a trial has spent its budget."""
    settings, eval_period_sec = context.settings, context.workload.eval_period_time_sec
    steps = settings.max_global_steps or getattr(context.workload, "step_hint", 1)
    if not settings.save_intermediate_checkpoints:
        return 2  # An older one goes only once the newer is whole.
    if period := settings.checkpoint_every_steps:
        return steps // period + 1
    if period := context.eval_period_steps:
        return steps // period + 2
    if math.isinf(context.budget_sec):
        return 2  # How long the steps will take, and so how many evals come, is not known.
    if settings.skip_evals:
        eval_period_sec = context.budget_sec
    if not eval_period_sec:
        return steps
    per_eval = math.ceil(eval_period_sec / settings.checkpoint_period_sec)
    return min(steps, math.ceil(context.budget_sec / eval_period_sec * per_eval) + 1)


def warn_if_short(context: RunContext, folder: Path, trial: int, model_bytes: int) -> None:
    """Logs a warning if this trial and the launch's later ones could fill the folder's disk."""
    settings = context.settings
    last_trial = min(settings.hparam_end_index or math.inf, settings.num_tuning_trials)
    trials = 1 if settings.self_tuning else max(1, int(last_trial) - trial + 1)
    checkpoint_bytes = _MODELS_IN_A_CHECKPOINT[settings.framework] * model_bytes
    count, free_bytes = checkpoints_kept(context), shutil.disk_usage(folder).free
    needed_bytes = trials * count * checkpoint_bytes
    if needed_bytes > free_bytes:
        logging.warning(
            "The disk of %s has %.0f GiB free, and checkpoints may need %.0f GiB: %d trial(s) with "
            "up to %d of about %.2f GiB each. --save_intermediate_checkpoints=false keeps only the "
            "newest of each trial.",
            *(folder, free_bytes / GIB, needed_bytes / GIB, trials, count, checkpoint_bytes / GIB),
        )
