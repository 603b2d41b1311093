"""NAdamW in the framework of the run. It also saves each process's part of its batches."""

import importlib
import os
import sys
from pathlib import Path

import numpy as np

FRAMEWORK = "pytorch" if "--framework=pytorch" in sys.argv else "jax"
baseline = importlib.import_module(
    f"algoperf.algorithms.baselines.external_tuning.{FRAMEWORK}_nadamw_full_budget"
)
get_batch_size = baseline.get_batch_size
init_optimizer_state = baseline.init_optimizer_state
update_params = baseline.update_params


def own_rows(array):
    if FRAMEWORK == "jax":
        return np.concatenate([shard.data for shard in array.addressable_shards])
    return np.moveaxis(array.numpy(), 1, -1) if array.ndim == 4 else array.numpy()


def data_selection(workload, queue, state, params, model_state, hyperparameters, step, rng):
    batch, rank = next(queue), os.environ.get("RANK", "0")
    rows = {name: own_rows(array) for name, array in batch.items()}
    np.savez(Path(os.environ["RECORDS"], f"{step}_{rank}.npz"), **rows)
    return batch
