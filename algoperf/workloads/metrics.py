"""Adds up the metrics of an eval over its batches and its processes."""

import collections
import functools
import io
import math
from collections.abc import Mapping

import numpy as np

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.data.source import Arrays, Source
from algoperf.workloads.task import Task

_COUNT = "the count of weights"  # A key among the totals that no metric will have.


class MetricAccumulator:
    """Turns the per-example metrics of a split's batches into the metrics of the split.

    Most metrics are averaged over the positions whose weight is above 0. An example may have
    several of those, such as the tokens of a sentence. The entries that the task lists as
    `collected` are kept row by row instead, and go to its `split_metrics`.
    """

    def __init__(self, task: Task, source: Source, backend: Backend) -> None:
        self._task, self._source, self._backend = task, source, backend
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._rows: dict[str, list[np.ndarray]] = {name: [] for name in task.collected}

    def add(self, weights: spec.Tensor, metrics: Mapping[str, spec.Tensor]) -> None:
        is_real = self._backend.to_host(weights) > 0
        self._totals[_COUNT] += int(np.count_nonzero(is_real))
        for name, tensor in metrics.items():
            values = self._backend.to_host(tensor)
            if name in self._rows:
                self._rows[name].append(values[is_real.reshape(len(is_real), -1).any(axis=1)])
            else:
                # Summed in float64, so that the result does not depend on the batch size.
                self._totals[name] += float(values[is_real].sum(dtype=np.float64))

    def metrics(self) -> dict[str, float]:
        """Returns the split's metrics over all processes. Every process must call this."""
        totals = self._totals_of_all_processes()
        count = totals.pop(_COUNT) or math.nan
        means = {name: total / count for name, total in totals.items()}
        means |= self._task.from_means(means)
        if not self._rows:
            return means
        return means | self._metrics_of_all_rows()

    def _totals_of_all_processes(self) -> dict[str, float]:
        shares = [self._totals]
        if not self._backend.is_spmd:  # Under SPMD, `to_host` has given every process all rows.
            shares = self._backend.group.gather("the sums of an eval", self._totals)
        return {name: sum(share[name] for share in shares) for name in self._totals}

    def _metrics_of_all_rows(self) -> dict[str, float]:
        """Has rank 0 compute the metrics that are not means, from the rows of all processes."""
        group = self._backend.group
        rows: Arrays = {name: np.concatenate(batches) for name, batches in self._rows.items()}
        measure = functools.partial(self._task.split_metrics, source=self._source)
        if self._backend.is_spmd or group.size == 1:
            return measure(rows)
        packed = io.BytesIO()
        np.savez(packed, allow_pickle=False, **rows)
        messages = group.send_to_rank_zero(range(group.size), packed.getvalue())
        shares = [np.load(io.BytesIO(content)) for _, content in messages]
        return group.run_on_rank_zero(
            "the metrics of a whole split",
            lambda: measure({name: np.concatenate([s[name] for s in shares]) for name in rows}),
        )
