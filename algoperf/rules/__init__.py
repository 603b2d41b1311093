"""Targets and budgets of each version of the benchmark's rules. The figures are in rules.toml."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VERSIONS = ("0.5", "0.6", "1.0")
DEFAULT_VERSION = "1.0"


@dataclass(frozen=True, kw_only=True)
class Rules:
    version: str
    self_tuning_budget_factor: float
    tf32_matmuls: bool
    workloads: Mapping[str, Mapping[str, Any]]  # Settings by workload, under their property names.
    bases: Mapping[str, str]  # The base workload of each variant.

    def base_of(self, workload_name: str) -> str:
        return self.bases.get(workload_name, workload_name)


@functools.cache
def load(version: str = DEFAULT_VERSION) -> Rules:
    figures = tomllib.loads(Path(__file__).with_name("rules.toml").read_text(encoding="utf-8"))
    workloads, bases = {}, {}
    for base, table in figures["workloads"].items():
        variants = table.pop("variants", {})
        workloads[base] = {
            key: value[version] if isinstance(value, dict) else value
            for key, value in table.items()
        }
        for suffix, targets in variants.items():
            workloads[f"{base}_{suffix}"] = workloads[base] | targets
            bases[f"{base}_{suffix}"] = base
    return Rules(version=version, workloads=workloads, bases=bases, **figures["versions"][version])
