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
from algoperf.diagnose.selftest.context import CheckOutcome, Mode, Rig
from algoperf.diagnose.worker import CallError
from algoperf.records.checkpoints import Checkpoints
from algoperf.records.summary import Summary, read_summary

_STEPS, _CHECKPOINT_PERIOD = 120, 20
_LEAST_ACCURACY = 0.9
_FEW_STEPS, _SCALING_TOLERANCE = 6, 0.01
_SMALL = {"tiny": True, "num_classes": synthetic_imagenet.CLASSES}
_ONE_CHIP = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    "TPU_VISIBLE_CHIPS": "0",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_PROCESS_BOUNDS": "1,1,1",
}


class RunChecks:
    def __init__(self, rig: Rig, mode: Mode) -> None:
        self._rig, self._mode = rig, mode
        self._unbroken: Path | None = None
        self._killed: dict[str, Any] | None = None

    def learns(self) -> CheckOutcome:
        """Trains a small ResNet to tell the drawn JPEGs' classes apart."""
        if reason := self._rig.cannot_run(self._mode):
            return CheckOutcome("skipped", reason)
        self._unbroken = self._run(self._deterministic_flags())
        first, *_, last = _evals(self._unbroken, "validation/accuracy")
        return CheckOutcome.of(
            last >= _LEAST_ACCURACY,
            f"In {_STEPS} steps on drawn JPEGs, a small ResNet's accuracy went from {first:.2f} to "
            f"{last:.2f} (at least {_LEAST_ACCURACY}).",
        )

    def repeats(self) -> CheckOutcome:
        """Runs that again in a new process, and kills it once it has written a checkpoint."""
        if self._unbroken is None:
            return CheckOutcome("skipped", "It needs the run that learns.")
        flags = self._deterministic_flags()
        checkpoints = Checkpoints(_trial_folder(flags))
        self._run(flags, kill_when=lambda: bool(checkpoints.steps()))
        self._killed, step = flags, checkpoints.steps()[0]
        first, second = (
            of_a_run.open(step).files["model.npz"]
            for of_a_run in (Checkpoints(self._unbroken), checkpoints)
        )
        return CheckOutcome.of(
            first == second,
            f"At step {step}, two runs under --deterministic have {_same(first, second)}.",
        )

    def resumes(self) -> CheckOutcome:
        """Resumes the run that was killed, and compares its end with the unbroken one's."""
        if self._unbroken is None or self._killed is None:
            return CheckOutcome("skipped", "It needs the run that repeats.")
        step = Checkpoints(_trial_folder(self._killed)).steps()[0]
        if step == _STEPS:
            return CheckOutcome("skipped", "The run had ended before it could be killed.")
        resumed = self._run(self._killed | {"resume_last_run": True})
        first, second = (_summary(folder).params_sha256 for folder in (self._unbroken, resumed))
        return CheckOutcome.of(
            first == second,
            f"Resumed from step {step} after SIGKILL, it and the unbroken run end with "
            f"{_same(first, second)}.",
        )

    def scales(self) -> CheckOutcome:
        """Compares a small ViT on all devices with one on a single device.

        It has no batch norm, whose statistics would be each rank's own.
        """
        rig = self._rig
        count = 2 if rig.is_on_the_cpu else rig.devices.count
        if count == 1:
            return CheckOutcome("skipped", "There is only one device.")

        def losses(devices: int) -> list[float]:
            flags = rig.flags("imagenet_vit", _SMALL, {"learning_rate": 0.01, "dropout_rate": 0})
            flags |= self._common_flags(8 * count) | {"max_global_steps": _FEW_STEPS}
            variables = dict.fromkeys(("JAX_NUM_CPU_DEVICES", "CPU_NUM_DEVICES"), str(devices))
            if devices == 1 and not rig.is_on_the_cpu:
                variables = _ONE_CHIP
            launcher = _torchrun(devices) if rig.target.name == "pytorch" and devices > 1 else []
            return _evals(self._run(flags, variables, launcher), "validation/loss")

        method = "DDP" if rig.target.name == "pytorch" else "SPMD"
        (start, one), (_, several) = losses(1), losses(count)
        # Against how far the loss has moved, or a run that did not train would agree too.
        difference = abs(several - one) / abs(one - start)
        return CheckOutcome.of(
            difference <= _SCALING_TOLERANCE * (1 if rig.is_on_the_cpu else 5),
            f"In {_FEW_STEPS} steps the loss went from {start:.5f} to {one:.5f} on one device, and "
            f"to {several:.5f} on {count} under {method}.",
        )

    def _common_flags(self, batch_size: int) -> dict[str, Any]:
        sizes = dict.fromkeys(("global_batch_size", "eval_batch_size"), batch_size)
        return sizes | {"data_dir": self._rig.photos, "torch_compile": self._mode.compiled}

    def _deterministic_flags(self) -> dict[str, Any]:
        rig = self._rig
        flags = rig.flags("imagenet_resnet", _SMALL, {"learning_rate": 0.01})
        flags |= self._common_flags(8 * rig.devices.driven) | {"deterministic": True}
        return flags | {"max_global_steps": _STEPS, "checkpoint_every_steps": _CHECKPOINT_PERIOD}

    def _run(
        self,
        flags: Mapping[str, Any],
        variables: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
        kill_when: Callable[[], bool] = lambda: False,
    ) -> Path:
        """Runs `algoperf run` in a new process, and returns the trial's folder."""
        rig = self._rig
        rig.release_devices()
        command = [sys.executable, *launcher, "-m", "algoperf", "run"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        env = worker.environment({**rig.worker.variables, **(variables or {})})
        with (log := rig.scratch / "run.log").open("w") as file:
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
            process = subprocess.Popen(command, env=env, stderr=file, **streams)
        try:
            while process.poll() is None and not kill_when():
                if rig.seconds_left() < 0:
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


def _evals(trial: Path, column: str) -> list[float]:
    with (trial / "eval_measurements.csv").open(newline="") as file:
        return [float(row[column] or "nan") for row in csv.DictReader(file)]


def _same(first: object, second: object) -> str:
    return "the same parameters, bit for bit" if first == second else "different parameters"
