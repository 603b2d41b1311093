"""Defines the task of a workload whose data sets are the user's own objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algoperf.data.indexed import source as indexed
from algoperf.data.indexed.data_sets import DataSet
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import AnySizeTrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import ArraySource, Source, Splits
from algoperf.workloads.task import Task, require_positive

_FAKE_EXAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class CustomTask(Task):
    """Holds the settings and the data sets that were given to `make_workload`."""

    batch_size: int  # A submission gets this if it has no batch size for the workload.
    data_sets: Mapping[str, DataSet] = field(repr=False)
    loss_name: str | None  # It is None for a function of the user's.
    # For each metric of an eval, whether higher is better, or None if that is not known.
    metric_directions: Mapping[str, bool | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "batch_size")
        metric = self.target_metric_name
        if metric not in self.metric_directions:
            raise ValueError(
                f"target_metric_name is {metric!r}, but must be "
                f"{' or '.join(self.metric_directions)}, or be added to `metrics`"
            )
        if self.metric_directions[metric] not in (None, self.higher_is_better):
            raise ValueError(f"for {metric}, higher_is_better must be {not self.higher_is_better}")

    def open_splits(self, data: DataOptions) -> Splits:
        data_sets = {k: v for k, v in self.data_sets.items() if data.need_test or k != "test"}
        return indexed.open_splits(data_sets, self.loss_name, use_workers=data.inputs.workers > 0)

    def fake_splits(self) -> Splits:
        """Returns noise in place of real numbers, beside the integers of a few real examples."""
        train = {"train": self.data_sets["train"]}
        source = indexed.open_sources(train, self.loss_name)["train"]
        arrays = source.read(np.arange(_FAKE_EXAMPLES) % len(source))
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                array[:] = rng.fake_integers("all", name, 0, 1000, *array.shape) / 1000
        return self.splits_from(lambda split, count: ArraySource(arrays))

    def eval_train(self, train: Source, count: int) -> Source:
        return train.select(rng.order(rng.derive_seed("eval_train"), len(train))[:count].copy())

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        return Stream(source=train, sampler=AnySizeTrainSampler(len(train), batch_size, seed))

    def settings(self) -> dict[str, Any]:
        fixed_names = ("data_sets", "loss_name", "metric_directions", "batch_size_name")
        return {k: v for k, v in super().settings().items() if k not in fixed_names}
