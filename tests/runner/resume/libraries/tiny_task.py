"""Sorts random 4 x 4 pictures into three classes."""

import numpy as np

from algoperf import spec
from algoperf.data.source import ArraySource, Splits
from algoperf.workloads.task import Task


def examples(count):
    pictures = np.random.default_rng(count).normal(size=(count, 4, 4, 2)).astype(np.float32)
    classes = pictures.sum((1, 3))[:, :3].argmax(-1)
    return ArraySource({"inputs": pictures, "targets": np.eye(3, dtype=np.float32)[classes]})


class TinyTask(Task):
    def open_splits(self, data):
        return Splits(train=examples(256), validation=examples(8))


class Regression:
    task = TinyTask(
        target_metric_name="loss",
        higher_is_better=False,
        validation_target_value=0.0,
        loss_type=spec.LossType.MEAN_SQUARED_ERROR,
        max_allowed_runtime_sec=3600,
        eval_period_time_sec=3600,
        step_hint=100,
        num_train_examples=256,
        num_validation_examples=8,
        eval_batch_size=8,
        model=None,
    )

    def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        losses = ((logits_batch - label_batch) ** 2).mean(-1)
        return {"summed": losses.sum(), "n_valid_examples": len(losses), "per_example": losses}
