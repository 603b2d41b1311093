"""What the checks of one framework share: its devices, a worker, a folder and the time left."""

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
from algoperf.diagnose.selftest.targets import DeviceInfo, DeviceTarget
from algoperf.diagnose.worker import Worker

T = TypeVar("T")

# With no warm-up, so that a few steps change every parameter.
_HYPERPARAMETERS = {
    "learning_rate": 1e-3,
    "one_minus_beta1": 0.1,
    "beta2": 0.99,
    "weight_decay": 0.01,
}
_HYPERPARAMETERS |= {"warmup_factor": 0, "dropout_rate": 0.1}


@dataclass(frozen=True)
class CheckOutcome:
    status: Literal["passed", "failed", "skipped"]
    detail: str

    @classmethod
    def of(cls, has_passed: bool, detail: str) -> "CheckOutcome":
        return cls("passed" if has_passed else "failed", detail)


@dataclass(frozen=True)
class Mode:
    precision: str = "float32"
    compiled: bool = False  # JAX and XLA always are.

    def __str__(self) -> str:
        return self.precision + ", compiled" * self.compiled


class CheckContext:
    devices: DeviceInfo  # Known once the first check has passed.

    def __init__(self, target: DeviceTarget, scratch: Path) -> None:
        self.target, self.scratch = target, scratch
        self.worker = Worker(target.variables())
        self.deadline = 0.0  # Of the check that is under way.
        self._run_numbers = itertools.count()

    @property
    def is_on_the_cpu(self) -> bool:
        return self.devices.platform == "cpu"

    @property
    def imagenet_dir(self) -> Path:
        return synthetic_imagenet.write_dataset(self.scratch / "imagenet")

    def reason_to_skip(self, mode: Mode) -> str | None:
        """Returns why this machine has no way to run in the mode, if it has none."""
        has_compiler = shutil.which(os.environ.get("CXX", "g++"))
        if mode.compiled and self.is_on_the_cpu and not has_compiler:
            return "torch.compile needs a C++ compiler: install g++."
        if mode.precision == "bfloat16" and (self.devices.compute_capability or 8) < 8:
            return "GPUs before the A100 only emulate bfloat16."
        return None

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self.worker.call(function, *arguments, timeout_sec=self.seconds_left())

    def release_devices(self) -> None:
        """Ends the worker, which may hold a device's memory or all of a TPU."""
        if not (hasattr(self, "devices") and self.is_on_the_cpu):
            self.worker.close()

    def flags(
        self, workload: str, config: Mapping[str, Any], point: Mapping[str, float] | None = None
    ) -> dict[str, Any]:
        """Returns the flags of a short run, in a new folder, that only its step limit ends."""
        endless = {"max_allowed_runtime_sec": 10**6, "eval_period_time_sec": 10**6}
        return {
            "framework": self.target.framework,
            "device": self.target.device,
            "workload": workload,
            "workload_config": json.dumps(endless | dict(config)),
            "submission_path": "nadamw",
            "hparams": json.dumps(_HYPERPARAMETERS | dict(point or {})),
            "rng_seed": 0,
            "validation_only": True,
            "stop_at_target": False,
            "cache_dir": self.scratch / "cache",
            "experiment_dir": self.scratch / self.target.name,
            "experiment_name": str(next(self._run_numbers)),
        }
