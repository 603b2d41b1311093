"""Eases targets by fractions of themselves, for --target_relaxations and the range of targets."""

from collections.abc import Mapping
from dataclasses import replace
from decimal import Decimal

from algoperf.errors import UsageError, did_you_mean
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.targets import WorkloadTargets


def fractions_by_workload(requested: Mapping[str, float], benchmark: Benchmark) -> dict[str, float]:
    """Returns each workload's fraction: its own, or else its base's, or else that of "all"."""
    for name in requested:
        if name != "all" and name not in benchmark.targets:
            hint = did_you_mean(name, ["all", *benchmark.targets]) or (
                f" Name all, or some of {', '.join(benchmark.scored)}."
            )
            raise UsageError(f"--target_relaxations: there is no workload {name!r}.{hint}")
    bases = {**benchmark.rules.bases, **benchmark.held_out}
    return {
        name: requested.get(name, requested.get(bases.get(name, name), requested.get("all", 0.0)))
        for name in benchmark.targets
    }


def relaxed(benchmark: Benchmark, fractions: Mapping[str, float]) -> Benchmark:
    """Returns the benchmark with each validation target eased. A negative fraction hardens it."""
    targets = {name: _eased(benchmark.targets[name], share) for name, share in fractions.items()}
    return replace(benchmark, targets=benchmark.targets | targets)


def _eased(targets: WorkloadTargets, fraction: float) -> WorkloadTargets:
    # In binary, 0.2 eased by 0.05 would not be 0.21, and an eval of just that value could miss.
    target = targets.validation
    value, share = Decimal(repr(target.value)), Decimal(repr(fraction))
    eased_value = float(value - target.sign * share * abs(value))
    return replace(targets, validation=replace(target, value=eased_value))
