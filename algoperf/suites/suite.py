"""A suite: its file, with the command line laid over it."""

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
from algoperf.runner.loading.submission import in_folder
from algoperf.runner.loading.workload import WORKLOAD_FILE, name_of
from algoperf.runner.settings import Settings
from algoperf.suites import built_in, overrides
from algoperf.suites.file_formats import read_document
from algoperf.suites.options import FRAMEWORKS, SuiteOptions
from algoperf.suites.overrides import Overrides

FORMAT_VERSION = 1
BENCHMARK = "benchmark"  # Among the workloads: those of the rules that are built in.

_AXES = ("submissions", "workloads")
_NAME = re.compile(r"[^\W_][^/\\,\x00-\x1f\x7f]{0,99}(?<! )")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A submission or a workload."""

    name: str
    path: str  # A built-in name, or a file in whose path {framework} may stand.
    frameworks: list[str] = field(default_factory=list)  # If any, it runs only in these.
    workloads: list[str] = field(default_factory=list)  # The same, for a submission.
    layer: Overrides = field(default_factory=Overrides)


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    options: SuiteOptions
    submissions: list[Entry]
    workloads: list[Entry]
    frameworks: list[str]
    layer: Overrides
    command_line: Overrides
    written: dict[str, Any]  # The file's own options.
    imposed: Mapping[str, Overrides] = field(default_factory=dict)  # By workload, above all else.

    def layer_for(self, submission: Entry, workload: Entry) -> Overrides:
        ours = self.layer | workload.layer | submission.layer | self.command_line
        return ours | self.imposed.get(workload.name, Overrides())


def load_suite(name: str, options: Mapping[str, Any], flags: Mapping[str, Any]) -> Suite:
    """`options` and `flags` are what the command line gives, with no defaults."""
    known, path = built_in.suites(), Path(name).expanduser()
    if name in known:
        return make_suite(name, known[name], Path(), options, flags)
    if not path.exists() and "/" not in name and path.suffix not in (".toml", ".yaml", ".yml"):
        hint = did_you_mean(name, known) or " `algoperf list` shows those."
        raise UsageError(f"{name!r} is neither a file nor a built-in suite.{hint}")
    return make_suite(name, read_document(path, "The suite"), path.parent, options, flags)


def make_suite(
    name: str,
    table: Mapping[str, Any],
    folder: Path,
    options: Mapping[str, Any],
    flags: Mapping[str, Any],
) -> Suite:
    command_line = overrides.of_command_line(flags)
    try:
        written, layer = _read_top_level(table, folder)
        version = (layer | command_line).flags.get("rules", rules.DEFAULT_VERSION)
        listed = {axis: _entries(axis, table.get(axis), folder, version) for axis in _AXES}
        for entry in listed["submissions"]:
            names = [workload.name for workload in listed["workloads"]]
            overrides.require_known(entry.workloads, names, f"the workloads of {entry.name}")
        theirs, its_layer = _hardware(None if "hardware" in options else written.get("hardware"))
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    ours, our_layer = _hardware(options.get("hardware"))
    chosen = SuiteOptions(**{**theirs, **written, **ours, **options})
    for axis in _AXES:
        if axis in options:
            listed[axis] = _chosen(axis, as_names(options[axis]), listed[axis], version)
        if not listed[axis]:
            raise UsageError(f"{name} has no {axis}. List them there, or pass --{axis}.")
        names = [entry.name.casefold() for entry in listed[axis]]
        for twice in (entry for entry in listed[axis] if names.count(entry.name.casefold()) > 1):
            raise UsageError(f"{name}: two {axis} are named {twice.name!r}. Rename or drop one.")
    return Suite(
        name=name,
        options=chosen,
        submissions=listed["submissions"],
        workloads=listed["workloads"],
        frameworks=_frameworks(chosen.frameworks),
        layer=its_layer | layer | our_layer,
        command_line=command_line,
        written=written,
    )


def _read_top_level(table: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], Overrides]:
    if (version := str(table.get("format_version", FORMAT_VERSION))) != str(FORMAT_VERSION):
        raise UsageError(f"format_version is {version:.20}, and this algoperf reads only 1.")
    ours = types_of(SuiteOptions)
    for key in table.keys() & types_of(Settings).keys() - ours.keys():
        advice = overrides.SET_BY_THE_SUITE.get(key, "Move it under flags.")
        raise UsageError(f"{key} is a flag of the runner. {advice}")
    overrides.require_known(
        table, [*ours, *overrides.KEYS, "description", "format_version"], "a suite"
    )
    plain = {key: value for key, value in table.items() if key in ours and key not in _AXES}
    if plain.get("frameworks"):
        plain["frameworks"] = ",".join(_frameworks(plain["frameworks"]))
    written = overrides.typed(SuiteOptions, plain, folder)
    SuiteOptions(**written)
    return written, overrides.of_table(table, folder)


def _hardware(name: str | None) -> tuple[dict[str, Any], Overrides]:
    if name is None:
        return {}, Overrides()
    return _read_top_level(hardware.suite_settings(name), Path())


def _names(given: Any) -> list[str]:
    return as_names(given if isinstance(given, str) else [str(name) for name in _as_list(given)])


def _frameworks(given: Any) -> list[str]:
    names = _names(given)
    for name in (name for name in names or [""] if name not in FRAMEWORKS):
        raise UsageError(f"frameworks cannot hold {name!r}; there are {', '.join(FRAMEWORKS)}.")
    return names


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _entries(axis: str, given: Any, folder: Path, version: str) -> list[Entry]:
    """From a list of names and tables, or from a table of tables by name."""
    if isinstance(given, dict) and all(isinstance(its, dict | None) for its in given.values()):
        given = [{"name": name, **(its or {})} for name, its in given.items()]
    items = as_names(given) if isinstance(given, str | None) else _as_list(given)
    entries = [_entry(axis, item, folder) for item in items]
    if axis == "workloads":
        listed = {entry.name for entry in entries}
        others = [name for name in rules.load(version).base_workloads if name not in listed]
        entries = [
            replace(entry, name=name, path=name) if entry.path == BENCHMARK else entry
            for entry in entries
            for name in (others if entry.path == BENCHMARK else [entry.name])
        ]
    return entries


def _chosen(axis: str, names: list[str], listed: list[Entry], version: str) -> list[Entry]:
    known = {entry.name: entry for entry in listed}
    named = _entries(axis, [name for name in names if name not in known], Path(), version)
    named = [known.get(entry.path, entry) for entry in named]
    return [*(known[name] for name in names if name in known), *named]


def _entry(axis: str, item: Any, folder: Path) -> Entry:
    table = {"path": item} if isinstance(item, str) else item
    if not isinstance(table, dict) or not isinstance(table.get("path", table.get("name")), str):
        raise UsageError(f"{axis} has {item!r:.60}, where a name or a path must be.")
    keys = ["name", "path", "frameworks", *overrides.KEYS, *["workloads"] * (axis == "submissions")]
    overrides.require_known(table, keys, f"an entry of {axis}")
    path = str(table.get("path", table.get("name")))
    if axis == "workloads":
        if WORKLOAD_FILE.fullmatch(path):
            path = str(overrides.from_folder(folder, path))
        name = name_of(path.replace("{framework}", "jax"))
        if "path" in table and table.get("name", name) != name:
            raise UsageError(f"the workload {path} is named {name}, after its file. Drop its name.")
    else:
        place = in_folder(Path(overrides.from_folder(folder, path)))
        if path not in algorithms.BUILT_IN and (not path.isidentifier() or os.path.isfile(place)):
            path = str(place)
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
        layer=overrides.of_table(table, folder),
    )


def _name_of_file(path: str) -> str:
    """The last part of the path that says more than `submission` or a framework."""
    file = Path(path).absolute()
    parts = (re.sub(r"[._]?\{framework\}_?", "", p) for p in (*file.parts[:-1], file.stem)[::-1])
    return next(part for part in parts if part not in ("", "submission", "pytorch", "jax"))
