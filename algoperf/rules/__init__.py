"""Loads the targets and budgets of each version of the benchmark's rules from rules.toml."""

import functools
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

VERSIONS = ("0.5", "0.6", "1.0")
DEFAULT_VERSION = "1.0"


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The figures that one version of the rules fixes."""

    version: str
    self_tuning_budget_factor: float
    tf32_matmuls: bool  # Whether float32 matrix products on a GPU may use TF32.
    studies: int  # How often the whole hyperparameter search is repeated.
    trials_per_study: int  # Under external tuning. Self-tuning has one.
    summarises_test: bool  # Whether the scorer's summaries have columns for the test split.
    base_workloads: Sequence[str]  # The workloads that a score averages over.
    held_out_workloads: Sequence[str]  # Variants that must be solved for their bases to count.
    qualification_set: Sequence[str]  # A cheaper subset of the base workloads.
    qualification_studies: Mapping[str, int]  # Studies for that subset, by tuning ruleset.
    screening_set: Sequence[str]  # The cheap subset that best predicted the published ranking.
    hardware: str  # The preset in hardware.toml that the budgets were set for.
    higher_is_better: Mapping[str, bool]  # The direction of each metric.
    workloads: Mapping[str, Mapping[str, Any]]  # Settings by workload, under their property names.
    bases: Mapping[str, str]  # The base workload of each variant.

    def budget_factor(self, ruleset: str | None) -> float:
        """Returns what a workload's time budget is multiplied by under a tuning ruleset."""
        return self.self_tuning_budget_factor if ruleset == "self" else 1

    def base_of(self, workload_name: str) -> str:
        """Returns the base workload of a variant, and any other name unchanged."""
        return self.bases.get(workload_name, workload_name)


@functools.cache
def load(version: str = DEFAULT_VERSION) -> Rules:
    """Returns one version of the rules, with each variant's settings filled in from its base."""
    document = tomllib.loads(Path(__file__).with_name("rules.toml").read_text(encoding="utf-8"))
    workloads, bases = {}, {}
    for base, table in document["workloads"].items():
        variants = table.pop("variants", {})
        workloads[base] = {
            key: value[version] if isinstance(value, dict) else value
            for key, value in table.items()
            if not isinstance(value, dict) or version in value
        }
        for suffix, targets in variants.items():
            workloads[f"{base}_{suffix}"] = workloads[base] | targets
            bases[f"{base}_{suffix}"] = base
    settings = document["common"] | document["versions"][version]
    return Rules(version=version, workloads=workloads, bases=bases, **settings)
