"""Checks of the workloads on a device: their outputs, speed and memory, the clock and the input."""

import importlib.util
import math
from dataclasses import replace
from typing import Any

from algoperf.data.options import GIB
from algoperf.data.pipeline.resources import usable_cores
from algoperf.diagnose.estimate.forecast import Forecaster
from algoperf.diagnose.selftest import trials
from algoperf.diagnose.selftest.context import CheckContext, CheckOutcome, Mode
from algoperf.diagnose.selftest.trials import Measured
from algoperf.rules.hardware import Devices
from algoperf.runner.settings import Settings
from algoperf.runner.telemetry.input_bound import MAX_WAIT_SHARE
from algoperf.training.common import BATCH_SIZES
from algoperf.workloads import registry

_STEPS, _MANY_STEPS = 8, 30
_RULES_GIB = 4 * 39  # The memory that a whole batch has under rules 1.0.
# How far outputs may be from the CPU's in float32. A GPU multiplies float32 in TF32, with 10 bits.
_TOLERANCE = {"cpu": 1e-3, "gpu": 2e-2, "tpu": 1e-1, "bfloat16": 1e-1}
_CLOCK_SHARE, _CLOCK_SEC = 0.05, 0.1
# By what factor a forecast may be too low or too high, apart from the libraries' workspaces.
_MAX_UNDERESTIMATE, _MAX_OVERESTIMATE, _WORKSPACES_GIB = 1.1, 1.5, 2.0
_TIMM_NOISE = 0.03


class WorkloadChecks:
    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._runs: dict[tuple[str, Mode], tuple[Settings, Measured]] = {}

    def steps_and_eval(self, workload: str, mode: Mode) -> CheckOutcome:
        """Trains and evaluates, and compares the trained model's outputs with the CPU's."""
        context = self._context
        if workload == "wmt" and not importlib.util.find_spec("sacrebleu"):
            return CheckOutcome("skipped", "Its eval needs sacrebleu: `pip install sacrebleu`.")
        if reason := context.reason_to_skip(mode):
            return CheckOutcome("skipped", reason)
        settings = self._settings(workload, mode, self._size(workload), fake_data=True)
        measured = self._run(settings, compares=True)
        self._runs[workload, mode] = settings, measured
        error = measured.output_error
        tolerance = _TOLERANCE.get(mode.precision) or _TOLERANCE[context.devices.platform]
        if (step := measured.summary.diverged_at_step) is not None:
            return CheckOutcome(
                "failed", f"The parameters or an eval were not finite at step {step}."
            )
        assert error is not None
        peak = measured.summary.peak_device_memory_gib
        return CheckOutcome.of(
            error <= tolerance,
            f"{'Tiny' if context.is_on_the_cpu else 'Full'} size, batch {measured.batch_size}: "
            f"{_ms(measured.step_sec)} a step{f', a peak of {peak:.2f} GiB' if peak else ''}. The "
            f"outputs are {error:.1e} from the CPU's in float32 (limit {tolerance:g}).",
        )

    def clock(self, workload: str) -> CheckOutcome:
        """Compares what the clock billed for all steps but the first with the device's timer."""
        if (run := self._runs.get((workload, Mode()))) is None:
            return CheckOutcome("skipped", f"It needs the run of {workload}.")
        seconds, device_sec = run[1].summary.seconds, run[1].device_sec
        billed = seconds["input_wait"] + seconds["update"]
        return CheckOutcome.of(
            abs(billed - device_sec) <= _CLOCK_SHARE * device_sec + _CLOCK_SEC,
            f"The clock billed {_ms(billed)} for steps that the device timed at {_ms(device_sec)}.",
        )

    def forecast(self, workload: str) -> CheckOutcome:
        """Puts the step time and the peak memory of a run beside what `estimate` says of it."""
        context = self._context
        if (run := self._runs.get((workload, Mode()))) is None:
            return CheckOutcome("skipped", f"It needs the run of {workload}.")
        settings, measured = run
        devices = Devices(
            model=context.devices.kind,
            count=context.devices.per_process,
            memory_gib=context.devices.memory_gib or 1024,
            compute_capability=context.devices.compute_capability,
        )
        with Forecaster(devices) as forecaster:
            forecaster.timeout_sec = context.seconds_left()
            usage = forecaster.trace(settings).usage
        expected = usage.step_peak / GIB  # The evals here are too short to matter.
        detail = (
            f"The forecast is {expected:.3g} GiB and {usage.flops / 1e12:.3g} TFLOP a step. A step "
            f"took {_ms(measured.step_sec)}: {usage.flops / measured.step_sec / 1e12:.3g} TFLOP/s."
        )
        if (peak := measured.summary.peak_device_memory_gib) is None:
            return CheckOutcome("skipped", f"{detail} This device does not count its memory.")
        return CheckOutcome.of(
            (expected - _WORKSPACES_GIB) / _MAX_OVERESTIMATE
            <= peak
            <= _MAX_UNDERESTIMATE * expected + _WORKSPACES_GIB,
            f"{detail} The peak was {peak:.3g} GiB, {peak / expected:.2f} times the forecast.",
        )

    def input(self) -> CheckOutcome:
        """Trains the ResNet on JPEGs, and sees how long the device waits for them."""
        context, name = self._context, "imagenet_resnet"
        size = self._size(name)
        if context.is_on_the_cpu:  # Not the tiny size, whose step is quicker than any JPEG.
            config = {"stage_sizes": [1, 1], "center_crop_size": 128, "resize_size": 146}
            size = size | {"config": size["config"] | config | {"tiny": False}}
        settings = self._settings(name, Mode(), size, _MANY_STEPS, data_dir=context.imagenet_dir)
        if (
            ranks := context.devices.count // context.devices.per_process
        ) > 1:  # They would share the cores.
            settings = replace(settings, input_workers=max(1, usable_cores() // ranks - 1))
        measured = self._run(settings)
        seconds = measured.summary.seconds
        share = seconds["input_wait"] / (seconds["input_wait"] + seconds["update"])
        rate = measured.batch_size / measured.step_sec
        detail = f"At {rate:,.0f} JPEGs a second, the device waited for {share:.1%} of the time."
        is_busy = share <= MAX_WAIT_SHARE
        return CheckOutcome.of(is_busy, detail if is_busy else f"{detail} {measured.input_advice}")

    def against_timm(self, workload: str) -> CheckOutcome:
        """Times the fast mode beside timm's model. Both have fused AdamW."""
        context = self._context
        if not importlib.util.find_spec("timm"):
            return CheckOutcome("skipped", "timm is not installed.")
        mode, size = Mode("bfloat16", compiled=not context.is_on_the_cpu), self._size(workload)
        if reason := context.reason_to_skip(mode):
            return CheckOutcome("skipped", reason)
        if context.is_on_the_cpu:
            size["config"] |= {"tiny": False, "center_crop_size": 64, "resize_size": 72}
        point = {"dropout_rate": 0.0}
        settings = self._settings(
            workload,
            mode,
            size,
            _STEPS if context.is_on_the_cpu else _MANY_STEPS,
            point,
            fake_data=True,
            skip_evals=True,
            submission_path="adamw",
        )
        measured = self._run(settings, races_timm=True)
        assert measured.timm_step_sec is not None
        ratio = measured.step_sec / measured.timm_step_sec
        detail = (
            f"In {mode}, at batch {measured.batch_size}, a step takes {_ms(measured.step_sec)} and "
            f"timm's {_ms(measured.timm_step_sec)}: {ratio:.2f} times as long."
        )
        if context.is_on_the_cpu:
            return CheckOutcome("skipped", f"{detail} The goal of 1.00 is for a GPU.")
        return CheckOutcome.of(ratio <= 1 + _TIMM_NOISE, detail)

    def _size(self, workload: str) -> dict[str, Any]:
        """Returns batch sizes that give a device the rules' share, or less if it is smaller."""
        devices, task = self._context.devices, registry.task_for(workload)
        config: dict[str, Any] = {"num_shards": devices.per_process} if workload == "ogbg" else {}
        if devices.platform == "cpu":
            rows = eval_rows = 8
            config["tiny"] = True
        else:
            parts = max(4, 2 ** math.ceil(math.log2(_RULES_GIB / (devices.memory_gib or 15))))
            rows = max(1, BATCH_SIZES[workload] // parts)
            eval_rows = max(1, min(rows, task.eval_batch_size // parts))
        if workload == "wmt":  # An untrained model decodes to the full length, which takes long.
            config |= {"num_validation_examples": 2 * devices.per_process}
        return {
            "config": config,
            "global_batch_size": rows * devices.per_process,
            "eval_batch_size": eval_rows * devices.per_process,
        }

    def _settings(
        self,
        workload: str,
        mode: Mode,
        size: dict[str, Any],
        steps: int = _STEPS,
        point: dict[str, float] | None = None,
        **more: Any,
    ) -> Settings:
        flags = self._context.flags(workload, size["config"], point)
        flags |= {name: size[name] for name in ("global_batch_size", "eval_batch_size")}
        flags |= {"precision": mode.precision, "torch_compile": mode.compiled}
        flags |= {"max_global_steps": steps, "save_checkpoints": False}
        return Settings(**flags | more)

    def _run(
        self, settings: Settings, *, compares: bool = False, races_timm: bool = False
    ) -> Measured:
        if settings.framework == "jax":  # Its count of the peak memory lasts as long as a process.
            self._context.release_devices()
        return self._context.call(trials.run, self._context.target, settings, compares, races_timm)


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
