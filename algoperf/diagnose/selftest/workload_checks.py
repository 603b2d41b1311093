"""Checks the workloads' outputs, speed and memory on a device, and the clock and the input."""

import importlib.util
import math
from dataclasses import replace
from typing import Any

from algoperf.data.options import GIB
from algoperf.data.pipeline.resources import usable_cores
from algoperf.diagnose.estimate.forecast import Forecaster
from algoperf.diagnose.selftest import trials
from algoperf.diagnose.selftest.context import CheckContext, CheckOutcome, Mode
from algoperf.diagnose.selftest.trials import TrialMeasurements
from algoperf.rules.hardware import Devices
from algoperf.runner.settings import Settings
from algoperf.runner.telemetry.input_bound import MAX_WAIT_SHARE
from algoperf.training.common import BATCH_SIZES
from algoperf.workloads import registry

_STEPS, _MANY_STEPS = 8, 30
_RULES_GIB = 4 * 39  # Under rules 1.0, a batch has the memory of four A100s.
# Outputs may differ from the CPU's in float32 by this relative error. A GPU needs more room than a
# CPU, because it multiplies float32 in TF32, which has a mantissa of 10 bits.
_TOLERANCE = {"cpu": 1e-3, "gpu": 2e-2, "tpu": 1e-1, "bfloat16": 1e-1}
# The clock may differ from the device's timer by this share, plus these seconds.
_CLOCK_SHARE, _CLOCK_SEC = 0.05, 0.1
# A forecast may be too low or too high by these factors, give or take the libraries' workspaces.
_MAX_UNDERESTIMATE, _MAX_OVERESTIMATE, _WORKSPACES_GIB = 1.1, 1.5, 2.0
_TIMM_NOISE = 0.03  # A step may be slower than timm's by this share.


class WorkloadChecks:
    """Holds the checks that run a trial in the worker process and measure it there.

    `clock` and `forecast` examine the trial that `steps_and_eval` ran in float32. Their names are
    part of the names that the user sees.
    """

    def __init__(self, context: CheckContext) -> None:
        self._context = context
        self._runs: dict[tuple[str, Mode], tuple[Settings, TrialMeasurements]] = {}

    def steps_and_eval(self, workload: str, mode: Mode) -> CheckOutcome:
        """Checks that a few steps and an eval stay finite, and that the outputs match the CPU's."""
        context = self._context
        if workload == "wmt" and not importlib.util.find_spec("sacrebleu"):
            return CheckOutcome("skipped", "WMT's eval needs sacrebleu: `pip install sacrebleu`.")
        if reason := context.reason_to_skip(mode):
            return CheckOutcome("skipped", reason)
        settings = self._settings(workload, mode, self._size(workload), fake_data=True)
        measured = self._run(settings, compares=True)
        self._runs[workload, mode] = settings, measured
        error = measured.output_error
        tolerance = _TOLERANCE.get(mode.precision) or _TOLERANCE[context.devices.platform]
        if (step := measured.summary.diverged_at_step) is not None:
            return CheckOutcome(
                "failed",
                f"The parameters or the eval's metrics were NaN or infinite at step {step}.",
            )
        assert error is not None
        peak = measured.summary.peak_device_memory_gib
        size = "tiny" if context.is_on_the_cpu else "full-size"
        memory = f", with a peak of {peak:.2f} GiB" if peak else ""
        return CheckOutcome.of(
            error <= tolerance,
            f"A step of the {size} model took {_ms(measured.step_sec)} at batch size "
            f"{measured.batch_size}{memory}. Its outputs differ from the CPU's in float32 by a "
            f"relative error of {error:.1e}, and the limit is {tolerance:g}.",
        )

    def clock(self, workload: str) -> CheckOutcome:
        """Checks the time that the clock charged for the steps against the device's own timer.

        The first step is left out.
        """
        if (run := self._runs.get((workload, Mode()))) is None:
            return CheckOutcome("skipped", _missing_run_detail(workload))
        seconds, device_sec = run[1].summary.seconds, run[1].device_sec
        charged_sec = seconds["input_wait"] + seconds["update"]
        return CheckOutcome.of(
            abs(charged_sec - device_sec) <= _CLOCK_SHARE * device_sec + _CLOCK_SEC,
            f"The harness's clock charged {_ms(charged_sec)} for steps that took "
            f"{_ms(device_sec)} by the device's own timer.",
        )

    def forecast(self, workload: str) -> CheckOutcome:
        """Checks a trial's real peak memory against what `algoperf estimate` predicts for it."""
        context = self._context
        if (run := self._runs.get((workload, Mode()))) is None:
            return CheckOutcome("skipped", _missing_run_detail(workload))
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
            f"`algoperf estimate` predicts {expected:.3g} GiB and {usage.flops / 1e12:.3g} TFLOP "
            f"for a step. A real step took {_ms(measured.step_sec)}, which is "
            f"{usage.flops / measured.step_sec / 1e12:.3g} TFLOP/s."
        )
        if (peak := measured.summary.peak_device_memory_gib) is None:
            return CheckOutcome(
                "skipped",
                f"{detail} This device does not report its peak memory, so that cannot be "
                "compared.",
            )
        return CheckOutcome.of(
            (expected - _WORKSPACES_GIB) / _MAX_OVERESTIMATE
            <= peak
            <= _MAX_UNDERESTIMATE * expected + _WORKSPACES_GIB,
            f"{detail} Its real peak was {peak:.3g} GiB, {peak / expected:.2f} times the "
            "prediction.",
        )

    def input(self) -> CheckOutcome:
        """Checks that JPEGs load fast enough to keep the device busy while a ResNet trains."""
        context, name = self._context, "imagenet_resnet"
        size = self._size(name)
        if context.is_on_the_cpu:  # The tiny model would outrun any JPEG decoder.
            config = {"stage_sizes": [1, 1], "center_crop_size": 128, "resize_size": 146}
            size = size | {"config": size["config"] | config | {"tiny": False}}
        settings = self._settings(name, Mode(), size, _MANY_STEPS, data_dir=context.imagenet_dir)
        ranks = context.devices.count // context.devices.per_process
        if ranks > 1:  # In a real run, the ranks would share the cores.
            settings = replace(settings, input_workers=max(1, usable_cores() // ranks - 1))
        measured = self._run(settings)
        seconds = measured.summary.seconds
        share = seconds["input_wait"] / (seconds["input_wait"] + seconds["update"])
        rate = measured.batch_size / measured.step_sec
        detail = (
            f"While training on {rate:,.0f} JPEGs a second, the device waited for input "
            f"{share:.1%} of the time, and the limit is {MAX_WAIT_SHARE:.0%}."
        )
        is_busy = share <= MAX_WAIT_SHARE
        return CheckOutcome.of(is_busy, detail if is_busy else f"{detail} {measured.input_advice}")

    def against_timm(self, workload: str) -> CheckOutcome:
        """Checks that a bfloat16 step is as fast as with timm's model. Both use fused AdamW."""
        context = self._context
        if not importlib.util.find_spec("timm"):
            return CheckOutcome(
                "skipped",
                "This check compares speeds with the timm library, which is not installed.",
            )
        mode, size = Mode("bfloat16", compiled=not context.is_on_the_cpu), self._size(workload)
        if reason := context.reason_to_skip(mode):
            return CheckOutcome("skipped", reason)
        if context.is_on_the_cpu:
            size["config"] |= {"tiny": False, "center_crop_size": 64, "resize_size": 72}
        hyperparameters = {"dropout_rate": 0.0}
        settings = self._settings(
            workload,
            mode,
            size,
            _STEPS if context.is_on_the_cpu else _MANY_STEPS,
            hyperparameters,
            fake_data=True,
            skip_evals=True,
            submission_path="adamw",
        )
        measured = self._run(settings, races_timm=True)
        assert measured.timm_step_sec is not None
        ratio = measured.step_sec / measured.timm_step_sec
        detail = (
            f"At batch size {measured.batch_size} ({mode}), a step takes "
            f"{_ms(measured.step_sec)}, which is {ratio:.2f} times the "
            f"{_ms(measured.timm_step_sec)} of timm's model."
        )
        if context.is_on_the_cpu:
            return CheckOutcome("skipped", f"{detail} The ratio is judged only on an accelerator.")
        return CheckOutcome.of(ratio <= 1 + _TIMM_NOISE, detail)

    def _size(self, workload: str) -> dict[str, Any]:
        """Returns the workload's config and batch sizes for this machine's devices.

        A device gets the share of a batch that it has under the rules, or less if it has less
        memory. A CPU gets a tiny model.
        """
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
        hyperparameters: dict[str, float] | None = None,
        **overrides: Any,
    ) -> Settings:
        """Returns the settings of a short trial. `size` is a result of `_size`."""
        flags = self._context.flags(workload, size["config"], hyperparameters)
        flags |= {name: size[name] for name in ("global_batch_size", "eval_batch_size")}
        flags |= {"precision": mode.precision, "torch_compile": mode.compiled}
        flags |= {"max_global_steps": steps, "save_checkpoints": False}
        return Settings(**flags | overrides)

    def _run(
        self, settings: Settings, *, compares: bool = False, races_timm: bool = False
    ) -> TrialMeasurements:
        """Runs a trial in the worker, and returns its measurements.

        `compares` also compares its outputs with the CPU's, and `races_timm` also times timm's
        model.
        """
        if settings.framework == "jax":  # JAX resets its peak memory only in a new process.
            self._context.release_devices()
        return self._context.call(trials.run, self._context.target, settings, compares, races_timm)


def _missing_run_detail(workload: str) -> str:
    return f"This check needs the trial from '{workload}, float32', which did not finish."


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
