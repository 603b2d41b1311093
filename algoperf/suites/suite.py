"""Reads a suite from its file, and applies the command line's settings on top."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from algoperf import algorithms, rules
from algoperf.errors import UsageError, did_you_mean
from algoperf.fields import as_names, types_of
from algoperf.rules import hardware
from algoperf.runner.loading.submission import submission_file
from algoperf.runner.loading.workload import WORKLOAD_FILE, name_of
from algoperf.runner.settings import Settings
from algoperf.suites import built_in, overrides
from algoperf.suites.file_formats import read_document
from algoperf.suites.options import FRAMEWORKS, SET_BY_THE_SUITE, SuiteOptions
from algoperf.suites.overrides import Overrides

FORMAT_VERSION = 1
BENCHMARK = "benchmark"  # As a workload's name, this stands for all base workloads.

_AXES = ("submissions", "workloads")
_NAME = re.compile(r"[^\W_][^/\\,\x00-\x1f\x7f]{0,99}(?<! )")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One submission or workload that a suite lists, with its own settings."""

    name: str
    path: str  # A built-in name, or a file's path, which may contain {framework}.
    frameworks: list[str] = field(default_factory=list)  # If not empty, it runs only in these.
    workloads: list[str] = field(default_factory=list)  # If not empty, it runs only on these.
    overrides: Overrides = field(default_factory=Overrides)


@dataclass(frozen=True, kw_only=True)
class Suite:
    """A checked suite, with its file, hardware preset and command line combined."""

    name: str
    options: SuiteOptions
    submissions: list[Entry]
    workloads: list[Entry]
    frameworks: list[str]
    overrides: Overrides  # From the top level of the file, and from the hardware preset.
    command_line: Overrides
    file_options: dict[str, Any]  # The options that the file itself sets.
    # Calibration sets these, by workload. They take precedence even over the command line.
    forced_overrides: Mapping[str, Overrides] = field(default_factory=dict)

    def overrides_for(self, submission: Entry, workload: Entry) -> Overrides:
        """Merges the overrides of every level, for one submission on one workload."""
        merged = self.overrides | workload.overrides | submission.overrides | self.command_line
        merged |= self.forced_overrides.get(workload.name, Overrides())
        return overrides.with_options(merged, self.options)


def load_suite(name: str, options: Mapping[str, Any], flags: Mapping[str, Any]) -> Suite:
    """Returns the built-in suite or the suite file of this name.

    `options` are the suite's options from the command line, and `flags` are its flags for the jobs.
    Neither holds any defaults.
    """
    built_in_suites, path = built_in.suites(), Path(os.path.expanduser(name))
    if name in built_in_suites:
        return make_suite(name, built_in_suites[name], Path(), options, flags)
    if (
        not os.path.exists(path)
        and "/" not in name
        and path.suffix not in (".toml", ".yaml", ".yml")
    ):
        hint = did_you_mean(name, built_in_suites) or " `algoperf list` shows the built-in suites."
        raise UsageError(f"{name!r} is neither a file nor a built-in suite.{hint}")
    return make_suite(name, read_document(path, "The suite"), path.parent, options, flags)


def make_suite(
    name: str,
    table: Mapping[str, Any],
    folder: Path,
    options: Mapping[str, Any],
    flags: Mapping[str, Any],
) -> Suite:
    """Builds a suite from a file's parsed `table`, whose relative paths start from `folder`."""
    command_line = overrides.from_command_line(flags)
    try:
        file_options, file_overrides = _read_top_level(table, folder)
        version = (file_overrides | command_line).flags.get("rules", rules.DEFAULT_VERSION)
        entries = {axis: _entries(axis, table.get(axis), folder, version) for axis in _AXES}
        for entry in entries["submissions"]:
            names = [workload.name for workload in entries["workloads"]]
            overrides.require_known(entry.workloads, names, f"the workloads of {entry.name}")
        file_preset_options, file_preset_overrides = _hardware_preset(
            None if "hardware" in options else file_options.get("hardware")
        )
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    flag_preset_options, flag_preset_overrides = _hardware_preset(options.get("hardware"))
    suite_options = SuiteOptions(
        **{**file_preset_options, **file_options, **flag_preset_options, **options}
    )
    for axis in _AXES:
        if axis in options:
            entries[axis] = _select_entries(axis, as_names(options[axis]), entries[axis], version)
        if not entries[axis]:
            raise UsageError(f"{name} has no {axis}. List them there, or pass --{axis}.")
        _require_distinct_names(name, axis, entries[axis])
    return Suite(
        name=name,
        options=suite_options,
        submissions=entries["submissions"],
        workloads=entries["workloads"],
        frameworks=_frameworks(suite_options.frameworks),
        overrides=file_preset_overrides | file_overrides | flag_preset_overrides,
        command_line=command_line,
        file_options=file_options,
    )


def _require_distinct_names(suite_name: str, axis: str, entries: list[Entry]) -> None:
    """Refuses names that differ only in case, since some file systems would merge their folders."""
    names = [entry.name.casefold() for entry in entries]
    for entry in entries:
        if names.count(entry.name.casefold()) > 1:
            raise UsageError(
                f"{suite_name}: two {axis} are named {entry.name!r}. Rename or drop one."
            )


def _read_top_level(table: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], Overrides]:
    """Checks the top level of a suite file, and returns its options and its overrides."""
    if (version := str(table.get("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise UsageError(f"format_version is {version:.20}, and this algoperf reads only 1.")
    option_types = types_of(SuiteOptions)
    runner_flags = types_of(Settings).keys() - option_types.keys()
    for key in table:
        if key in runner_flags:
            advice = SET_BY_THE_SUITE.get(key, "Move it under flags.")
            raise UsageError(f"{key} is a flag of `algoperf run`, not a key of a suite. {advice}")
    overrides.require_known(
        table, [*option_types, *overrides.KEYS, "description", "format_version"], "a suite"
    )
    values = {
        key: value for key, value in table.items() if key in option_types and key not in _AXES
    }
    if values.get("frameworks"):
        values["frameworks"] = ",".join(_frameworks(values["frameworks"]))
    file_options = overrides.parse_fields(SuiteOptions, values, folder)
    SuiteOptions(**file_options)  # Raises for a bad value, even one that a flag will replace.
    return file_options, overrides.from_table(table, folder)


def _hardware_preset(name: str | None) -> tuple[dict[str, Any], Overrides]:
    """Returns the options and overrides that a preset sets, or empty ones for None."""
    if name is None:
        return {}, Overrides()
    return _read_top_level(hardware.suite_settings(name), Path())


def _names(value: Any) -> list[str]:
    """Returns the names in a list, or in text that separates them by commas."""
    return as_names(value if isinstance(value, str) else [str(name) for name in _as_list(value)])


def _frameworks(value: Any) -> list[str]:
    """Returns the names of frameworks in a list or text, and refuses an unknown one."""
    names = _names(value)
    for name in names or [""]:
        if name not in FRAMEWORKS:
            raise UsageError(f"frameworks cannot hold {name!r}; there are {', '.join(FRAMEWORKS)}.")
    return names


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _entries(axis: str, value: Any, folder: Path, version: str) -> list[Entry]:
    """Parses a suite's submissions or workloads, as `axis` says.

    `value` is a list of names and tables, or a table of tables by name.
    """
    if isinstance(value, dict) and all(isinstance(table, dict | None) for table in value.values()):
        value = [{"name": name, **(table or {})} for name, table in value.items()]
    items = as_names(value) if isinstance(value, str | None) else _as_list(value)
    entries = [_entry(axis, item, folder) for item in items]
    if axis == "workloads":
        listed_names = {entry.name for entry in entries}
        unlisted_names = [
            name for name in rules.load(version).base_workloads if name not in listed_names
        ]
        entries = [
            replace(entry, name=name, path=name) if entry.path == BENCHMARK else entry
            for entry in entries
            for name in (unlisted_names if entry.path == BENCHMARK else [entry.name])
        ]
    return entries


def _select_entries(
    axis: str, names: list[str], file_entries: list[Entry], version: str
) -> list[Entry]:
    """Returns the entries that --submissions or --workloads names.

    One that the suite's file lists keeps its settings from there.
    """
    by_name = {entry.name: entry for entry in file_entries}
    new_entries = _entries(axis, [name for name in names if name not in by_name], Path(), version)
    new_entries = [by_name.get(entry.path, entry) for entry in new_entries]
    return [*(by_name[name] for name in names if name in by_name), *new_entries]


def _entry(axis: str, item: Any, folder: Path) -> Entry:
    """Parses one submission or workload, which is a name, a path or a table."""
    table = {"path": item} if isinstance(item, str) else item
    if not isinstance(table, dict) or not isinstance(table.get("path", table.get("name")), str):
        raise UsageError(f"{axis} has {item!r:.60}, where a name or a path must be.")
    keys = ["name", "path", "frameworks", *overrides.KEYS]
    if axis == "submissions":
        keys.append("workloads")
    overrides.require_known(table, keys, f"an entry of {axis}")
    path = str(table.get("path", table.get("name")))
    if axis == "workloads":
        if WORKLOAD_FILE.fullmatch(path):
            path = str(overrides.resolve_path(folder, path))
        name = name_of(path.replace("{framework}", "jax"))
        if "path" in table and table.get("name", name) != name:
            raise UsageError(f"the workload {path} is named {name}, after its file. Drop its name.")
    else:
        file = submission_file(Path(overrides.resolve_path(folder, path)))
        if path not in algorithms.BUILT_IN and (not path.isidentifier() or os.path.isfile(file)):
            path = str(file)
        name = str(table["name"]) if table.keys() >= {"name", "path"} else _name_of_file(path)
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a folder of results. Give a name of up to 100 characters that "
            "starts with a letter or a digit, and has no slash or comma."
        )
    return Entry(
        name=name,
        path=path,
        frameworks=_frameworks(table["frameworks"]) if table.get("frameworks") else [],
        workloads=_names(table.get("workloads") or []),
        overrides=overrides.from_table(table, folder),
    )


def _name_of_file(path: str) -> str:
    """Names a submission after the last part of its path that says which one it is.

    For example, `mine/jax/submission.py` is named `mine`.
    """
    file = Path(path).absolute()
    parts = (re.sub(r"[._]?\{framework\}_?", "", p) for p in (*file.parts[:-1], file.stem)[::-1])
    return next(part for part in parts if part not in ("", "submission", "pytorch", "jax"))
