"""Lists the suites that come with the package."""

import itertools
import tomllib
from pathlib import Path
from typing import Any

from algoperf import rules

_PACKAGE_DIR = Path(__file__).parent


def suites() -> dict[str, dict[str, Any]]:
    """Returns each built-in suite by name, as the table that a suite file would hold."""
    tables = {path.stem: _read(path) for path in sorted(_PACKAGE_DIR.glob("definitions/*.toml"))}
    for suite_name in ("screening", "official", "qualification"):
        tables[suite_name] = _from_rules(suite_name, rules.load(), "external")
    for suite_name in ("official", "qualification"):
        for version, ruleset in itertools.product(rules.VERSIONS, ("external", "self")):
            tables[f"{suite_name}_{version}_{ruleset}"] = _from_rules(
                suite_name, rules.load(version), ruleset
            )
    return tables


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text(encoding="utf-8"))


def _from_rules(suite_name: str, version_rules: rules.Rules, ruleset: str) -> dict[str, Any]:
    """Builds the official, qualification or screening suite of one version and tuning ruleset."""
    title, workloads, studies = {
        "official": (
            "The whole benchmark",
            [*version_rules.base_workloads, *version_rules.held_out_workloads],
            version_rules.studies,
        ),
        "qualification": (
            "The qualification set",
            version_rules.qualification_set,
            version_rules.qualification_studies[ruleset],
        ),
        "screening": ("A cheap first look at the ranking", version_rules.screening_set, 1),
    }[suite_name]
    return {
        "description": f"{title} under rules {version_rules.version}, with {ruleset} tuning",
        "submissions": ["nadamw"],
        "workloads": list(workloads),
        "studies": studies,
        "trials": version_rules.trials_per_study,
        "hardware": version_rules.hardware,
        "flags": {"rules": version_rules.version, "tuning_ruleset": ruleset},
    }
