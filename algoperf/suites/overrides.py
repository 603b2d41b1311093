"""Reads and merges the `flags`, `env` and `expect` tables of a suite.

They can be given at several levels: in a hardware preset, at the top of the file, in an entry, and
on the command line.
"""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoperf import rules
from algoperf.errors import UsageError, did_you_mean
from algoperf.fields import from_text, types_of
from algoperf.runner.inputs import PRESETS
from algoperf.runner.loading.submission import resolve_built_in_path
from algoperf.runner.settings import Settings
from algoperf.suites.options import PROGRAMS, SET_BY_THE_SUITE, SuiteOptions
from algoperf.user_files import as_number, read_json_or_file
from algoperf.workloads.overrides import read_overrides

KEYS = ("flags", "env", "expect")
# An expectation is a switch (true or false), a share of some whole, or else a bound on a metric.
BOOLEAN_EXPECTATIONS = ("target", "finite", "conformance")
FRACTION_EXPECTATIONS = ("throughput", "goodput")

_JSON_FLAGS = ("workload_config", "hparams")
_SEARCH_FLAGS = ("hparams", "tuning_search_space")
_SCORE_ONLY_FLAGS = {
    "stop_beaten_trials": True,
    "validation_only": True,
    "save_intermediate_checkpoints": False,
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The flags, environment variables and expectations that one level of a suite sets."""

    flags: Mapping[str, Any] = field(default_factory=dict)  # Flags of `algoperf run`.
    env: Mapping[str, str] = field(default_factory=dict)
    expect: Mapping[str, float] = field(default_factory=dict)

    def __or__(self, higher: "Overrides") -> "Overrides":
        """Merges two levels, with `higher` taking precedence.

        `workload_config` is merged key by key. If `higher` chooses the hyperparameters in any way,
        the lower level's choice is dropped.
        """
        flags, higher_flags = dict(self.flags), higher.flags
        if higher_flags.get("tuning_ruleset") == "self" or higher_flags.keys() & set(_SEARCH_FLAGS):
            flags = {name: value for name, value in flags.items() if name not in _SEARCH_FLAGS}
        config = flags.get("workload_config", {}) | higher_flags.get("workload_config", {})
        return Overrides(
            flags={**flags, **higher_flags, **({"workload_config": config} if config else {})},
            env={**self.env, **higher.env},
            expect={**self.expect, **higher.expect},
        )


def with_options(merged: Overrides, options: SuiteOptions) -> Overrides:
    """Puts the flags that a suite's options stand for below a job's, and checks the result."""
    if options.score_only:
        merged = Overrides(flags=_SCORE_ONLY_FLAGS) | merged
    if merged.flags.get("stop_beaten_trials") and options.by != "time":
        raise UsageError(
            f"{'score_only' if options.score_only else 'stop_beaten_trials'} keeps only the score "
            f"by time the same, but this suite ranks by {options.by}. Drop it, or pass --by=time."
        )
    return merged


def from_command_line(flags: Mapping[str, Any]) -> Overrides:
    return Overrides(flags=_with_json_parsed(flags, Path()))


def from_table(table: Mapping[str, Any], folder: Path) -> Overrides:
    """Reads and checks the three tables at one level of a suite file that lies in `folder`."""
    flags, env, expect = (_table(table, key) for key in KEYS)
    for name in flags:
        if name in SET_BY_THE_SUITE:
            raise UsageError(
                f"flags cannot hold {name}, which the suite sets for each job. "
                f"{SET_BY_THE_SUITE[name]}"
            )
    require_known(flags, types_of(Settings), "flags")
    texts = {
        k: json.dumps(v) if k in _JSON_FLAGS and type(v) is dict else v for k, v in flags.items()
    }
    for name, value in env.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(f"env has {name!r}, which cannot name an environment variable.")
        if isinstance(value, float):
            raise UsageError(f"env: put the value of {name} in quotes, so that it stays as typed.")
    require_known(
        expect,
        [*BOOLEAN_EXPECTATIONS, *FRACTION_EXPECTATIONS, *rules.load().higher_is_better],
        "expect",
    )
    return Overrides(
        flags=_with_json_parsed(parse_fields(Settings, texts, folder), folder),
        env={name: _as_text(name, value) for name, value in env.items()},
        expect={name: _bound(name, value) for name, value in expect.items()},
    )


def parse_fields(settings: type, table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Parses a file's values as the fields of `settings`, with the checks that flags get.

    Relative paths start from `folder`, which holds the file.
    """
    fields, types = {f.name: f for f in dataclasses.fields(settings)}, types_of(settings)
    values = {
        name: from_text(fields[name], types[name], _as_text(name, value))
        for name, value in table.items()
        if value not in (None, "")
    }
    for name, value in values.items():
        if isinstance(value, Path):
            values[name] = resolve_path(folder, value)
        elif (name == "preset" and value not in PRESETS) or (name in PROGRAMS and "/" in value):
            values[name] = str(resolve_path(folder, value).absolute())
    return values


def resolve_path(folder: Path, path: Path | str) -> Path:
    """Returns `path` relative to `folder`, unless it can only mean a built-in algorithm's file."""
    resolved_path = folder / os.path.expanduser(path)
    is_built_in = (
        Path(path).parts[:1] == ("algorithms",) and resolve_built_in_path(Path(path)).exists()
    )
    return Path(path) if is_built_in and not resolved_path.exists() else resolved_path


def require_known(table: Collection[str], allowed_names: Collection[str], where: str) -> None:
    """Raises UsageError for the first name in `table` that is not one of `known`."""
    for name in table:
        if name not in allowed_names:
            hint = (
                did_you_mean(name.lstrip("-"), allowed_names)
                or " docs/suites.md lists what is allowed."
            )
            raise UsageError(f"{where} cannot hold {name!r}.{hint}")


def _table(table: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := table.get(key) or {}, dict):
        raise UsageError(f"{key} must be a table of names and values, not {value!r:.60}.")
    return value


def _as_text(name: str, value: Any) -> str:
    """Returns a value from a file as it would be typed on a command line."""
    if isinstance(value, dict | list | None) or "\0" in str(value):
        raise UsageError(f"{name} takes one plain value, not {value!r:.60}.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _with_json_parsed(flags: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Returns the flags with `workload_config` and `hparams` read into values.

    A job's command then holds the values themselves, and not the name of a file that may change.
    """
    parsed = dict(flags)
    for name in flags.keys() & set(_JSON_FLAGS):
        text = flags[name]
        if text != "tiny" and not text.lstrip().startswith(("{", "[")):
            text = str(resolve_path(folder, text))
        is_point = name == "hparams"
        parsed[name] = read_json_or_file(text, "--hparams") if is_point else read_overrides(text)
    return parsed


def _bound(name: str, value: Any) -> float:
    """Checks and returns the value of one expectation."""
    if name in BOOLEAN_EXPECTATIONS:
        if not isinstance(value, bool):
            raise UsageError(f"expect: {name} must be true or false, not {value!r:.60}.")
        return value
    number = as_number(value)
    if number is None or (name in ("accuracy", "goodput") and not 0 <= number <= 1):
        raise UsageError(f"expect: {name} must be a number such as 0.75, not {value!r:.60}.")
    return number
