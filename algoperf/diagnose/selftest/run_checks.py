"""Checks of whole runs, started as a user starts them: learning, repeating, resuming, scaling."""

import csv
import os
import re
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from algoperf.diagnose import worker
from algoperf.diagnose.selftest import synthetic_imagenet
from algoperf.diagnose.selftest.context import CheckContext, CheckOutcome, Mode
from algoperf.diagnose.worker import CallError
from algoperf.records.checkpoints import Checkpoints
from algoperf.records.summary import Summary, read_summary

_STEPS, _CHECKPOINT_PERIOD = 120, 20
_MIN_ACCURACY = 0.9
_SCALING_STEPS, _SCALING_TOLERANCE = 6, 0.01
_TINY_CONFIG = {"tiny": True, "num_classes": synthetic_imagenet.CLASSES}
_ONE_CHIP = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    "TPU_VISIBLE_CHIPS": "0",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_PROCESS_BOUNDS": "1,1,1",
}


class RunChecks:
    def __init__(self, context: CheckContext, mode: Mode) -> None:
        self._context, self._mode = context, mode
        self._uninterrupted: Path | None = None
        self._killed_flags: dict[str, Any] | None = None

    def learns(self) -> CheckOutcome:
        """Trains a small ResNet to tell the drawn JPEGs' classes apart."""
        if reason := self._context.reason_to_skip(self._mode):
            return CheckOutcome("skipped", reason)
        self._uninterrupted = self._run(self._deterministic_flags())
        first, *_, last = _eval_values(self._uninterrupted, "validation/accuracy")
        return CheckOutcome.of(
            last >= _MIN_ACCURACY,
            f"In {_STEPS} steps on drawn JPEGs, a small ResNet's accuracy went from {first:.2f} to "
            f"{last:.2f} (at least {_MIN_ACCURACY}).",
        )

    def repeats(self) -> CheckOutcome:
        """Runs that again in a new process, and kills it once it has written a checkpoint."""
        if self._uninterrupted is None:
            return CheckOutcome("skipped", "It needs the run that learns.")
        flags = self._deterministic_flags()
        checkpoints = Checkpoints(_trial_folder(flags))
        self._run(flags, kill_when=lambda: bool(checkpoints.steps()))
        self._killed_flags, step = flags, checkpoints.steps()[0]
        first, second = (
            of_a_run.open(step).files["model.npz"]
            for of_a_run in (Checkpoints(self._uninterrupted), checkpoints)
        )
        return CheckOutcome.of(
            first == second,
            f"At step {step}, two runs under --deterministic have {_describe_comparison(first, second)}.",
        )

    def resumes(self) -> CheckOutcome:
        """Resumes the run that was killed, and compares its end with the unbroken one's."""
        if self._uninterrupted is None or self._killed_flags is None:
            return CheckOutcome("skipped", "It needs the run that repeats.")
        step = Checkpoints(_trial_folder(self._killed_flags)).steps()[0]
        if step == _STEPS:
            return CheckOutcome("skipped", "The run had ended before it could be killed.")
        resumed = self._run(self._killed_flags | {"resume_last_run": True})
        first, second = (
            _summary(folder).params_sha256 for folder in (self._uninterrupted, resumed)
        )
        return CheckOutcome.of(
            first == second,
            f"Resumed from step {step} after SIGKILL, it and the unbroken run end with "
            f"{_describe_comparison(first, second)}.",
        )

    def scales(self) -> CheckOutcome:
        """Compares a small ViT on all devices with one on a single device.

        It has no batch norm, whose statistics would be each rank's own.
        """
        context = self._context
        count = 2 if context.is_on_the_cpu else context.devices.count
        if count == 1:
            return CheckOutcome("skipped", "There is only one device.")

        def losses(devices: int) -> list[float]:
            flags = context.flags(
                "imagenet_vit", _TINY_CONFIG, {"learning_rate": 0.01, "dropout_rate": 0}
            )
            flags |= self._common_flags(8 * count) | {"max_global_steps": _SCALING_STEPS}
            variables = dict.fromkeys(("JAX_NUM_CPU_DEVICES", "CPU_NUM_DEVICES"), str(devices))
            if devices == 1 and not context.is_on_the_cpu:
                variables = _ONE_CHIP
            launcher = (
                _torchrun(devices) if context.target.name == "pytorch" and devices > 1 else []
            )
            return _eval_values(self._run(flags, variables, launcher), "validation/loss")

        method = "DDP" if context.target.name == "pytorch" else "SPMD"
        (start, one), (_, several) = losses(1), losses(count)
        # Against how far the loss has moved, or a run that did not train would agree too.
        difference = abs(several - one) / abs(one - start)
        return CheckOutcome.of(
            difference <= _SCALING_TOLERANCE * (1 if context.is_on_the_cpu else 5),
            f"In {_SCALING_STEPS} steps the loss went from {start:.5f} to {one:.5f} on one device, and "
            f"to {several:.5f} on {count} under {method}.",
        )

    def _common_flags(self, batch_size: int) -> dict[str, Any]:
        sizes = dict.fromkeys(("global_batch_size", "eval_batch_size"), batch_size)
        return sizes | {
            "data_dir": self._context.imagenet_dir,
            "torch_compile": self._mode.compiled,
        }

    def _deterministic_flags(self) -> dict[str, Any]:
        context = self._context
        flags = context.flags("imagenet_resnet", _TINY_CONFIG, {"learning_rate": 0.01})
        flags |= self._common_flags(8 * context.devices.per_process) | {"deterministic": True}
        return flags | {"max_global_steps": _STEPS, "checkpoint_every_steps": _CHECKPOINT_PERIOD}

    def _run(
        self,
        flags: Mapping[str, Any],
        variables: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
        kill_when: Callable[[], bool] = lambda: False,
    ) -> Path:
        """Runs `algoperf run` in a new process, and returns the trial's folder."""
        context = self._context
        context.release_devices()
        command = [sys.executable, *launcher, "-m", "algoperf", "run"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        env = worker.environment({**context.worker.variables, **(variables or {})})
        with (log := context.scratch / "run.log").open("w") as file:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            process = subprocess.Popen(command, env=env, stderr=file, **streams)
        try:
            while process.poll() is None and not kill_when():
                if context.seconds_left() < 0:
                    raise TimeoutError
                time.sleep(0.002)
            if status := process.poll():
                lines = log.read_text(errors="replace").strip().splitlines()
                errors = (
                    line for line in lines if re.search(r"^error: (?!Traceback)|Error: ", line)
                )
                telling = list(dict.fromkeys(errors))[:2] or lines[-3:]
                raise CallError(f"The run ended with status {status}. {' '.join(telling)[:600]}")
        finally:
            worker.kill_with_children(process)
        return _trial_folder(flags)


def _torchrun(ranks: int) -> list[str]:
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--rdzv-id={uuid.uuid4()}"
    local = "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return ["-m", "torch.distributed.run", *meeting, *local]


def _trial_folder(flags: Mapping[str, Any]) -> Path:
    experiment: Path = flags["experiment_dir"] / flags["experiment_name"]
    return experiment / f"{flags['workload']}_{flags['framework']}" / "trial_1"


def _summary(trial: Path) -> Summary:
    summary = read_summary(trial)
    assert summary is not None
    return summary


def _eval_values(trial: Path, column: str) -> list[float]:
    with (trial / "eval_measurements.csv").open(newline="") as file:
        return [float(row[column] or "nan") for row in csv.DictReader(file)]


def _describe_comparison(first: object, second: object) -> str:
    return "the same parameters, bit for bit" if first == second else "different parameters"
