"""Predicts whether a workload fits the hardware, what would make it fit, and what it costs."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from algoperf import rules
from algoperf.data.options import GIB
from algoperf.diagnose.estimate import gpu_compiler, measure
from algoperf.diagnose.estimate.tracing import Trace, TraceRequest
from algoperf.diagnose.worker import ON_THE_CPU, CallError, Worker
from algoperf.errors import UsageError
from algoperf.rules.hardware import Devices
from algoperf.runner.price import Price
from algoperf.runner.settings import Settings

# A run can use this share of a device's memory. The rest goes to the CUDA context, NCCL, the
# libraries' workspaces and fragmentation.
_USABLE_SHARE = 0.9
_TRACE_TIMEOUT_SEC = 900
# If a smaller batch leaves more than this share of the peak, the batch is not what causes it.
_NO_GAIN_RATIO = 0.98


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """Holds the predictions for one workload. docs/accelerators.md describes each field."""

    peak_gib: float | None = None  # This and `fits` are None if tracing failed.
    device_gib: float
    usable_gib: float | None = None
    fits: bool | None = None
    advice: str | None = None
    error: str | None = None
    parameters_gib: float | None = None
    optimizer_state_gib: float | None = None
    gradients_gib: float | None = None
    activations_gib: float | None = None
    step_gib: float | None = None
    eval_gib: float | None = None
    batch_size: int | None = None
    flops_per_step: int | None = None
    checkpoint_gib: float | None = None
    disk_gib_per_trial: float | None = None
    device_hours_per_trial: float | None = None
    # These two include evals, and are None unless the baseline's published runs give a basis.
    worst_device_hours_per_trial: float | None = None
    expected_device_hours_per_trial: float | None = None
    method: str | None = None
    caveats: list[str] = field(default_factory=list)

    def with_price(self, price: Price) -> "Forecast":
        """Returns the forecast with the figures of a trial's price in device hours."""
        return replace(
            self,
            worst_device_hours_per_trial=price.worst_hours,
            expected_device_hours_per_trial=price.expected_hours,
        )


class Forecaster:
    """Makes forecasts for one framework and one set of devices, reusing one worker process."""

    def __init__(self, devices: Devices, *, use_gpu_compiler: bool = True) -> None:
        self._devices, self.timeout_sec = devices, float(_TRACE_TIMEOUT_SEC)
        has_gpu_compiler = (
            devices.compute_capability in gpu_compiler.CHIPS and gpu_compiler.is_installed()
        )
        self._uses_gpu_compiler = use_gpu_compiler and has_gpu_compiler
        self._worker = Worker(ON_THE_CPU | {"TF_CPP_MIN_LOG_LEVEL": "2"})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    def forecast(self, settings: Settings) -> Forecast:
        """Returns the forecast for a run. If tracing fails, the forecast's `error` says why."""
        try:
            trace = self.trace(settings)
        except (UsageError, CallError, TimeoutError) as error:
            return Forecast(device_gib=self._devices.memory_gib, error=str(error))
        usage, usable = trace.usage, self._usable_bytes(settings, trace)
        peak = max(usage.step_peak, usage.eval_peak)
        advice = []
        if usage.step_peak > usable:
            advice.append(self._step_advice(settings, trace, usable))
        if usage.eval_peak > usable > usage.persistent:
            advice.append(self._eval_advice(trace, usable))
        return Forecast(
            peak_gib=peak / GIB,
            device_gib=self._devices.memory_gib,
            usable_gib=usable / GIB,
            fits=peak <= usable,
            advice=" ".join(advice) or None,
            parameters_gib=usage.parameters / GIB,
            optimizer_state_gib=usage.optimizer_state / GIB,
            gradients_gib=usage.gradients / GIB,
            activations_gib=max(0, usage.step_peak - usage.persistent) / GIB,
            step_gib=usage.step_peak / GIB,
            eval_gib=usage.eval_peak / GIB,
            batch_size=trace.batch_size,
            flops_per_step=usage.flops,
            checkpoint_gib=usage.checkpoint / GIB,
            disk_gib_per_trial=trace.checkpoints * usage.checkpoint / GIB,
            device_hours_per_trial=self._devices.count * trace.budget_sec / 3600
            if math.isfinite(trace.budget_sec)
            else None,
            method=usage.method,
            caveats=usage.caveats,
        )

    def trace(self, settings: Settings, *, state_only: bool = False) -> Trace:
        """Traces a run in the worker, and returns its raw measurements.

        Raises UsageError, CallError or TimeoutError if that fails.
        """
        on_fake_data = replace(settings, fake_data=True, device="cpu", input_workers=0)
        request = TraceRequest(settings=on_fake_data, devices=self._devices, state_only=state_only)
        failure = None
        if self._uses_gpu_compiler and settings.framework == "jax" and not state_only:
            try:
                return self._call(replace(request, use_gpu_compiler=True))
            except CallError as error:  # Some programs need a library that only a GPU host has.
                failure = f"XLA's GPU compiler failed, so its CPU compiler was used: {error}"
        trace = self._call(request)
        if failure:
            trace.usage.caveats.append(failure)
        return trace

    def _call(self, request: TraceRequest) -> Trace:
        return self._worker.call(measure.trace, request, timeout_sec=self.timeout_sec)

    def _usable_bytes(self, settings: Settings, trace: Trace) -> float:
        """Returns how much of a device's memory a run can use. On a GPU, JAX has a fixed pool."""
        has_a_pool = settings.framework == "jax" and not self._devices.are_tpus
        share = trace.jax_memory_fraction if has_a_pool else _USABLE_SHARE
        return share * self._devices.memory_gib * GIB

    def _step_advice(self, settings: Settings, trace: Trace, usable: float) -> str:
        """Returns advice for a step that does not fit. Any suggested size has been traced."""
        usage, persistent = trace.usage, trace.usage.persistent
        if persistent >= usable:
            return (
                "The state alone is too large: the parameters, their gradients and the optimizer "
                f"state take {persistent / GIB:.1f} GiB at any batch size. Shard the optimizer "
                "state among the devices, or keep it in bfloat16."
            )
        rows, peak = trace.divisible_rows, usage.step_peak
        parts = settings.micro_batches
        while peak > usable:
            # Activations shrink at best in proportion to the batch, so fewer parts cannot fit.
            min_parts = max(
                parts + 1, math.ceil(parts * (peak - persistent) / (usable - persistent))
            )
            parts = next((n for n in range(min_parts, rows + 1) if rows % n == 0), 0)
            try:
                previous_peak = peak
                if parts:
                    peak = self._peak_with_micro_batches(settings, trace, parts)
            except (UsageError, CallError, TimeoutError) as error:
                return (
                    f"Splitting the batch into {parts} parts might help, but that could not be "
                    f"traced: {error}"
                )
            if peak > max(usable, _NO_GAIN_RATIO * previous_peak):
                return (
                    "No smaller batch would fit: the state and the update's temporary arrays "
                    f"take {min(peak, previous_peak) / GIB:.1f} GiB. Update the parameters in "
                    "place, a few tensors at a time."
                )
        if trace.usage.takes_micro_batches:
            return f"--micro_batches={parts} would fit, with {peak / GIB:.1f} GiB for a step."
        return (
            f"A batch size of {trace.batch_size // parts} would fit, with {peak / GIB:.1f} GiB for "
            "a step. --micro_batches cannot help, since the submission has its own train step."
        )

    def _peak_with_micro_batches(self, settings: Settings, trace: Trace, parts: int) -> int:
        """Returns a step's peak in bytes if it takes the batch in `parts` micro-batches.

        Only two micro-batches are traced, since more add nothing but the rest of the input batch.
        A submission with its own train step is traced with a batch that is `parts` times smaller.
        """
        takes_micro_batches = trace.usage.takes_micro_batches
        traced_parts = 2 if takes_micro_batches else 1
        size = trace.batch_size // parts * traced_parts
        smaller = replace(settings, global_batch_size=size, micro_batches=traced_parts)
        usage = self.trace(smaller).usage
        rest_of_batch = trace.usage.batch - usage.batch if takes_micro_batches else 0
        return usage.step_peak + rest_of_batch

    def _eval_advice(self, trace: Trace, usable: float) -> str:
        """Returns advice for an eval that does not fit, by halving its batch until it would."""
        usage, count = trace.usage, self._devices.count
        persistent = min(usage.persistent, usage.eval_peak - 1)
        halvings = math.ceil(math.log2((usage.eval_peak - persistent) / (usable - persistent)))
        size = max(1, (trace.eval_batch_size >> halvings) // count) * count
        return (
            f"An eval needs --eval_batch_size={size} or less. Without that flag, a run halves its "
            "eval batch size whenever an eval runs out of memory."
        )


def trials_in_a_score(settings: Settings) -> int:
    """Returns how many trials of each workload an official score takes."""
    version = rules.load(settings.rules)
    return version.studies * (1 if settings.self_tuning else version.trials_per_study)
