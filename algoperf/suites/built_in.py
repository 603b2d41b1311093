"""The suites that come with the package."""

import itertools
import tomllib
from pathlib import Path
from typing import Any

from algoperf import rules

_HERE = Path(__file__).parent


def suites() -> dict[str, dict[str, Any]]:
    found = {path.stem: _read(path) for path in sorted(_HERE.glob("definitions/*.toml"))}
    for kind in ("official", "qualification"):
        found[kind] = _of_rules(kind, rules.load(), "external")
        for version, ruleset in itertools.product(rules.VERSIONS, ("external", "self")):
            found[f"{kind}_{version}_{ruleset}"] = _of_rules(kind, rules.load(version), ruleset)
    return found


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _of_rules(kind: str, its: rules.Rules, ruleset: str) -> dict[str, Any]:
    whole = kind == "official"
    workloads = [*its.base_workloads, *its.held_out_workloads] if whole else its.qualification_set
    title = "The whole benchmark" if whole else "The qualification set"
    return {
        "description": f"{title} under rules {its.version}, with {ruleset} tuning",
        "submissions": ["nadamw"],
        "workloads": list(workloads),
        "studies": its.studies if whole else its.qualification_studies[ruleset],
        "trials": its.trials_per_study,
        "hardware": its.hardware,
        "flags": {"rules": its.version, "tuning_ruleset": ruleset},
    }
