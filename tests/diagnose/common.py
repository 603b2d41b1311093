"""Builds the trace requests that the tests of `estimate` and of the back ends share."""

from pathlib import Path

from algoperf import rules
from algoperf.diagnose.estimate.tracing import TraceRequest
from algoperf.rules import hardware
from algoperf.runner.settings import Settings
from algoperf.workloads import registry

GIB = 1 << 30
RULES = {"8xV100": "0.6", "4xA100": "1.0", "1xA100": "1.0"}


def request(framework, workload, preset="4xA100", submission="nadamw", **flags):
    """Returns a request to trace the submission on a hardware preset, under that preset's rules."""
    settings = Settings(
        framework=framework,
        workload=workload,
        submission_path=str(submission),
        rules=RULES[preset],
        experiment_dir=Path(),
        experiment_name="unused",
        fake_data=True,
        device="cpu",
        input_workers=0,
        **flags,
    )
    return TraceRequest(
        settings=settings, devices=hardware.devices_of(preset), use_gpu_compiler=True
    )


def on_the_rules_hardware():
    """Returns each benchmark workload and variant, paired with each preset that it must fit."""
    return [
        (name, preset)
        for preset in ("4xA100", "8xV100")
        for name in registry.TASKS
        if (version := rules.load(RULES[preset])).base_of(name) in version.base_workloads
    ]
