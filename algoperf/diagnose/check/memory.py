"""Notes the size of the optimizer state at full size, as `algoperf estimate` traces it."""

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
    devices = hardware.devices_of(rules.load(settings.rules).hardware)
    assert devices is not None
    with Forecaster(devices) as forecaster:
        for name in workloads:
            # The state does not depend on the batch, and the submission may have no size for it.
            size = 2 * max(devices.count, registry.TASKS[name].smallest_batch_size)
            run = replace(settings, workload=name, global_batch_size=size)
            try:
                usage = forecaster.trace(run, state_only=True).usage
            except (UsageError, CallError, TimeoutError) as error:
                problem = f"The step could not be traced at full size: {error}"
                yield Finding("note", "memory", problem, "", (name,))
            else:
                yield _state_size_finding(usage, name, devices.memory_gib)


def _state_size_finding(usage: Usage, workload: str, device_gib: float) -> Finding:
    state, params = usage.optimizer_state, usage.parameters
    problem = (
        f"At full size the optimizer state takes {state / _MIB:,.0f} MiB, {state / params:.1f} "
        f"times the parameters' {params / _MIB:,.0f} MiB."
    )
    if usage.persistent < 0.75 * device_gib * 1024 * _MIB:
        return Finding("note", "memory", problem, "", (workload,))
    fix = (
        f"That leaves little of a {device_gib:.0f} GiB GPU. `algoperf estimate` says whether a "
        "step fits. If not, divide the state among the ranks, or keep it in bfloat16."
    )
    return Finding("warning", "memory", problem, fix, (workload,))
