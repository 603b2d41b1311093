"""Runs a short trial in this process, and measures it by other means than its own clock."""

import contextlib
import copy
import gc
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from algoperf import backends
from algoperf.data.pipeline.batches import holds_graphs
from algoperf.diagnose.selftest.devices import DeviceTarget, relative_error
from algoperf.diagnose.worker import CallError
from algoperf.records.summary import Summary
from algoperf.runner.settings import Settings
from algoperf.runner.study import Study
from algoperf.runner.telemetry import input_bound
from algoperf.runner.trial import Trial
from algoperf.workloads.base import Workload

_COMPARED_ROWS = 2
_SETTLING_STEPS = 2  # The first steps compile, tune kernels and create the optimizer's state.


@dataclass(kw_only=True)
class TrialMeasurements:
    """Holds what a short trial has shown, by its own clock and by the device's timer."""

    summary: Summary
    batch_size: int
    compiled: bool
    step_sec: float  # The median step, by the device's timer.
    device_sec: float  # The time of all steps but the first, by the device's timer.
    input_advice: str
    output_error: float | None = None  # Relative to the CPU's in float32.
    timm_step_sec: float | None = None


class _Observer:
    """Watches a trial in place of a display, and puts a mark in the device's queue at each step."""

    def __init__(self, target: DeviceTarget, compares: bool, races_timm: bool) -> None:
        self._device_ops = target.device_ops()
        self._compares, self._races_timm = compares, races_timm

    @contextlib.contextmanager
    def showing(self, trial: Trial) -> Iterator[None]:
        context = trial.context
        self._timer = timer = self._device_ops.DeviceTimer(context.backend)

        def data_selection(*arguments: Any) -> Any:
            if trial.state.global_step == 1:  # The eval after step 1 has left the device idle.
                timer.mark(trial.state.params)
            if trial.state.global_step == _SETTLING_STEPS:
                # cuDNN has tried its kernels with any memory that it found free.
                context.backend.monitor.reset_peak_memory()
            return context.submission.data_selection(*arguments)

        def update_params(**arguments: Any) -> Any:
            result = context.submission.update_params(**arguments)
            timer.mark(result[1])
            return result

        functions: Any = {"data_selection": data_selection, "update_params": update_params}
        trial.context = replace(context, submission=replace(context.submission, **functions))
        yield

    def evaluated(self, row: dict[str, float]) -> None:
        """Does nothing, since the summary says whether an eval was finite."""

    def ended(self, trial: Trial, summary: Summary) -> None:
        context = trial.context
        if summary.error:
            raise CallError(f"The trial failed after {summary.global_step} steps. {summary.error}")
        _, *marks = self._timer.seconds()
        self.measured = TrialMeasurements(
            summary=summary,
            batch_size=context.batch_size,
            compiled=context.backend.compiles,
            step_sec=_median_step(marks),
            device_sec=marks[-1] - marks[0],
            input_advice=input_bound.advice(context),
        )
        if self._compares:
            self.measured.output_error = self._error_against_the_cpu(trial)
        if self._races_timm:
            step = self._device_ops.timm_step(
                context.workload, context.workload_name, context.batch_size
            )
            timer = self._device_ops.DeviceTimer(context.backend)
            for _ in range(summary.global_step):
                step()
                timer.mark(None)
            self.measured.timm_step_sec = _median_step(timer.seconds())

    def _error_against_the_cpu(self, trial: Trial) -> float:
        """Returns the relative error of the device's outputs, against the CPU's in float32.

        It uses the trained model, since some models start with all of their outputs at 0.
        """
        context, state, device_ops = trial.context, trial.state, self._device_ops
        workload, model = context.workload, (state.params, state.model_state)
        assert isinstance(workload, Workload)
        size = min(context.eval_batch_size, workload.task.num_validation_examples)
        size += -size % context.backend.device_count  # As in an eval, so nothing is compiled again.
        with contextlib.closing(workload._build_input_queue(None, "validation", "", size)) as queue:
            batch = next(queue)
        device_outputs = device_ops.eval_outputs(workload, *model, batch)

        cpu_workload = copy.copy(workload)
        options = replace(context.backend.options, device="cpu", precision="float32")
        backend_class = backends.backend_class(context.settings.framework)
        cpu_workload._backend = backend_class(
            replace(options, torch_compile=False), context.backend.group
        )
        *model, batch = device_ops.on_the_cpu(cpu_workload, *model, batch)
        if not holds_graphs(batch):  # Graphs cannot be cut by rows, and are cheap.
            batch = device_ops.first_rows(batch, _COMPARED_ROWS)
        cpu_outputs = device_ops.eval_outputs(cpu_workload, *model, batch)
        return relative_error(device_outputs[: len(cpu_outputs)], cpu_outputs)


def _median_step(marks: list[float]) -> float:
    """Returns the median time between marks, once the steps have settled."""
    return float(statistics.median(np.diff(marks[_SETTLING_STEPS:])))


def run(
    target: DeviceTarget, settings: Settings, compares: bool, races_timm: bool
) -> TrialMeasurements:
    """Runs one trial, and returns its measurements.

    With `compares`, it also checks the model's outputs against the CPU's. With `races_timm`, it
    also times the same model from the timm library.
    """
    gc.collect()  # An earlier check's model must not share the device with this one.
    observer = _Observer(target, compares, races_timm)
    Study(settings).run(observer)
    return observer.measured
