"""Reports how much memory the optimizer state takes with each workload's full-size model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from algoperf import rules
from algoperf.diagnose.check.findings import Finding
from algoperf.diagnose.estimate.forecast import Forecaster
from algoperf.diagnose.estimate.tracing import Usage
from algoperf.diagnose.worker import CallError
from algoperf.errors import UsageError
from algoperf.rules import hardware
from algoperf.runner.settings import Settings
from algoperf.workloads import registry

_MIB = 1 << 20


def findings(settings: Settings, workloads: Sequence[str]) -> Iterator[Finding]:
    """Yields a finding for each workload, from a trace like that of `algoperf estimate`."""
    devices = hardware.devices_of(rules.load(settings.rules).hardware)
    assert devices is not None
    with Forecaster(devices) as forecaster:
        for name in workloads:
            # Use a small batch of our own: the state does not depend on it, and the submission
            # may have no batch size for this workload.
            task = registry.TASKS.get(name)
            size = 2 * max(devices.count, task.smallest_batch_size if task else 1)
            run = replace(settings, workload=name, global_batch_size=size)
            try:
                usage = forecaster.trace(run, state_only=True).usage
            except (UsageError, CallError, TimeoutError) as error:
                problem = (
                    "The optimizer state's size is unknown, because a step of the full-size "
                    f"model could not be traced: {error}"
                )
                yield Finding("note", "memory", problem, "", (name,))
            else:
                yield _state_size_finding(usage, name, devices.memory_gib)


def _state_size_finding(usage: Usage, workload: str, device_gib: float) -> Finding:
    """Returns a note of the state's size, or a warning if it leaves little room on a device."""
    state, params = usage.optimizer_state, usage.parameters
    problem = (
        f"At full size the optimizer state takes {state / _MIB:,.0f} MiB, {state / params:.1f} "
        f"times the parameters' {params / _MIB:,.0f} MiB."
    )
    if usage.persistent < 0.75 * device_gib * 1024 * _MIB:
        return Finding("note", "memory", problem, "", (workload,))
    fix = (
        f"With the parameters and gradients, that fills most of a {device_gib:.0f} GiB GPU. Run "
        "`algoperf estimate` to see whether a step fits. If it does not, shard the state among "
        "the devices, or keep it in bfloat16."
    )
    return Finding("warning", "memory", problem, fix, (workload,))
