"""Defines what the self-test's checks share: their context, their modes and their outcomes."""

import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from algoperf.diagnose.selftest import synthetic_imagenet
from algoperf.diagnose.selftest.devices import DeviceInfo, DeviceTarget
from algoperf.diagnose.worker import Worker

T = TypeVar("T")

# The learning rate has no warm-up, so that a few steps change every parameter.
_HYPERPARAMETERS = {
    "learning_rate": 1e-3,
    "one_minus_beta1": 0.1,
    "beta2": 0.99,
    "weight_decay": 0.01,
}
_HYPERPARAMETERS |= {"warmup_factor": 0, "dropout_rate": 0.1}


@dataclass(frozen=True)
class CheckOutcome:
    """Says how a check ended, with a sentence for the user on what it measured."""

    status: Literal["passed", "failed", "skipped"]
    detail: str

    @classmethod
    def of(cls, has_passed: bool, detail: str) -> "CheckOutcome":
        """Returns a pass or a failure, according to `has_passed`."""
        return cls("passed" if has_passed else "failed", detail)


@dataclass(frozen=True)
class Mode:
    """Says in which precision a model runs, and whether under torch.compile."""

    precision: str = "float32"
    compiled: bool = False  # JAX and torch_xla always compile, whatever this says.

    def __str__(self) -> str:
        return f"{self.precision}, compiled" if self.compiled else self.precision


class CheckContext:
    """Holds what one framework's checks share: its devices, a worker, a folder and a deadline."""

    devices: DeviceInfo  # The "kernels" check sets this once a kernel has run.

    def __init__(self, target: DeviceTarget, scratch: Path) -> None:
        self.target, self.scratch = target, scratch
        self.worker = Worker(target.variables())
        self.deadline = 0.0  # The current check must end by this `time.monotonic()`.
        self._run_numbers = itertools.count()

    @property
    def is_on_the_cpu(self) -> bool:
        return self.devices.platform == "cpu"

    @property
    def imagenet_dir(self) -> Path:
        """Returns a folder of generated JPEGs in ImageNet's layout, written on first use."""
        return synthetic_imagenet.write_dataset(self.scratch / "imagenet")

    def reason_to_skip(self, mode: Mode) -> str | None:
        """Returns why this machine cannot run in the mode, or None if it can."""
        has_compiler = shutil.which(os.environ.get("CXX", "g++"))
        if mode.compiled and self.is_on_the_cpu and not has_compiler:
            return "torch.compile needs a C++ compiler. Install g++ to run this check."
        if mode.precision == "bfloat16" and (self.devices.compute_capability or 8) < 8:
            return "This GPU is older than the A100, so it can only emulate bfloat16."
        return None

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls the function in the worker process, within the time that the check has left."""
        return self.worker.call(function, *arguments, timeout_sec=self.seconds_left())

    def release_devices(self) -> None:
        """Ends the worker process, which may hold a GPU's memory or a whole TPU.

        A worker that is known to be on the CPU holds neither, and is kept.
        """
        if not (hasattr(self, "devices") and self.is_on_the_cpu):
            self.worker.close()

    def flags(
        self,
        workload: str,
        config: Mapping[str, Any],
        hyperparameters: Mapping[str, float] | None = None,
    ) -> dict[str, Any]:
        """Returns the flags of a NAdamW run in a new folder, which neither time nor a target ends.

        `config` overrides the workload's settings, and `hyperparameters` the default ones.
        """
        no_time_limits = {"max_allowed_runtime_sec": 10**6, "eval_period_time_sec": 10**6}
        return {
            "framework": self.target.framework,
            "device": self.target.device,
            "workload": workload,
            "workload_config": json.dumps(no_time_limits | dict(config)),
            "submission_path": "nadamw",
            "hparams": json.dumps(_HYPERPARAMETERS | dict(hyperparameters or {})),
            "rng_seed": 0,
            "validation_only": True,
            "stop_at_target": False,
            "cache_dir": self.scratch / "cache",
            "experiment_dir": self.scratch / self.target.name,
            "experiment_name": str(next(self._run_numbers)),
        }
