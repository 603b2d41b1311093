"""Checks that runs of `algoperf run` learn, repeat, resume and scale to several devices."""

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
# These variables hide all GPUs or TPU chips but one.
_ONE_CHIP = {
    "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    "TPU_VISIBLE_CHIPS": "0",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_PROCESS_BOUNDS": "1,1,1",
}


class RunChecks:
    """Holds the checks that start `algoperf run` in a new process, as a user would.

    `learns`, `repeats` and `resumes` must run in that order, because each uses the run of the one
    before. Their names are part of the names that the user sees.
    """

    def __init__(self, context: CheckContext, mode: Mode) -> None:
        self._context, self._mode = context, mode
        self._uninterrupted: Path | None = None
        self._killed_flags: dict[str, Any] | None = None

    def learns(self) -> CheckOutcome:
        """Checks that a small ResNet learns to classify the generated JPEGs."""
        if reason := self._context.reason_to_skip(self._mode):
            return CheckOutcome("skipped", reason)
        self._uninterrupted = self._run(self._deterministic_flags())
        first, *_, last = _eval_values(self._uninterrupted, "validation/accuracy")
        return CheckOutcome.of(
            last >= _MIN_ACCURACY,
            f"In {_STEPS} steps on generated JPEGs, a small ResNet's accuracy went from "
            f"{first:.2f} to {last:.2f}. It has to reach {_MIN_ACCURACY}.",
        )

    def repeats(self) -> CheckOutcome:
        """Checks that a second such run writes the same first checkpoint, and kills it there."""
        if self._uninterrupted is None:
            return CheckOutcome(
                "skipped", "This check needs the run from the 'learns' check, which did not finish."
            )
        flags = self._deterministic_flags()
        checkpoints = Checkpoints(_trial_folder(flags))
        self._run(flags, kill_when=lambda: bool(checkpoints.steps()))
        self._killed_flags, step = flags, checkpoints.steps()[0]
        first, second = (
            run_checkpoints.open(step).files["model.npz"]
            for run_checkpoints in (Checkpoints(self._uninterrupted), checkpoints)
        )
        return CheckOutcome.of(
            first == second,
            f"At step {step}, two runs under --deterministic have "
            f"{_describe_comparison(first, second)}.",
        )

    def resumes(self) -> CheckOutcome:
        """Checks that the killed run, once resumed, ends exactly as the uninterrupted one."""
        if self._uninterrupted is None or self._killed_flags is None:
            return CheckOutcome(
                "skipped",
                "This check needs the run from the 'repeats' check, which did not finish.",
            )
        step = Checkpoints(_trial_folder(self._killed_flags)).steps()[0]
        if step == _STEPS:
            return CheckOutcome(
                "skipped",
                "The run finished before it could be killed, so there was nothing to resume.",
            )
        resumed = self._run(self._killed_flags | {"resume_last_run": True})
        first, second = (
            _summary(folder).params_sha256 for folder in (self._uninterrupted, resumed)
        )
        return CheckOutcome.of(
            first == second,
            f"After a kill and a resume from step {step}, the run and an uninterrupted one end "
            f"with {_describe_comparison(first, second)}.",
        )

    def scales(self) -> CheckOutcome:
        """Checks that a small ViT reaches the same loss on all devices as on one.

        The model is a ViT because it has no batch norm, whose statistics would differ between
        ranks.
        """
        context = self._context
        count = 2 if context.is_on_the_cpu else context.devices.count
        if count == 1:
            return CheckOutcome(
                "skipped", "This check needs several devices, and this machine has only one."
            )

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
        (start_loss, single_loss), (_, parallel_loss) = losses(1), losses(count)
        # The difference is relative to how far the loss has moved. Otherwise two runs that barely
        # trained would agree too.
        difference = abs(parallel_loss - single_loss) / abs(single_loss - start_loss)
        return CheckOutcome.of(
            difference <= _SCALING_TOLERANCE * (1 if context.is_on_the_cpu else 5),
            f"In {_SCALING_STEPS} steps the loss went from {start_loss:.5f} to {single_loss:.5f} "
            f"on one device, and to {parallel_loss:.5f} on {count} devices under {method}. The "
            "two should agree.",
        )

    def _common_flags(self, batch_size: int) -> dict[str, Any]:
        sizes = dict.fromkeys(("global_batch_size", "eval_batch_size"), batch_size)
        return sizes | {
            "data_dir": self._context.imagenet_dir,
            "torch_compile": self._mode.compiled,
        }

    def _deterministic_flags(self) -> dict[str, Any]:
        """Returns the flags of the run that learns, repeats and resumes, with a new folder."""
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
        """Runs `algoperf run` in a new process, and returns the trial's folder.

        The process is killed as soon as `kill_when` returns True. If it fails, a CallError quotes
        its log.
        """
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
                excerpt = list(dict.fromkeys(errors))[:2] or lines[-3:]
                raise CallError(f"The run ended with status {status}. {' '.join(excerpt)[:600]}")
        finally:
            worker.kill_with_children(process)
        return _trial_folder(flags)


def _torchrun(ranks: int) -> list[str]:
    """Returns the arguments for Python that start `ranks` processes on this machine."""
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", f"--rdzv-id={uuid.uuid4()}"
    local = "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return ["-m", "torch.distributed.run", *rendezvous, *local]


def _trial_folder(flags: Mapping[str, Any]) -> Path:
    experiment: Path = flags["experiment_dir"] / flags["experiment_name"]
    return experiment / f"{flags['workload']}_{flags['framework']}" / "trial_1"


def _summary(trial: Path) -> Summary:
    summary = read_summary(trial)
    assert summary is not None
    return summary


def _eval_values(trial: Path, column: str) -> list[float]:
    """Returns one metric's value at each eval of the trial."""
    with (trial / "eval_measurements.csv").open(newline="") as file:
        return [float(row[column] or "nan") for row in csv.DictReader(file)]


def _describe_comparison(first: object, second: object) -> str:
    return "the same parameters, bit for bit" if first == second else "different parameters"
