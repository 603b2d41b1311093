"""Assembles the files of an export, tries them out, and writes them."""

import json
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from algoperf.algorithms import SPACE
from algoperf.errors import UsageError
from algoperf.export import copies, portability, pruning, trial_run
from algoperf.export.entry_points import Functions, with_entry_points
from algoperf.export.imports import HARNESS_PACKAGES, dotted_name, is_ours
from algoperf.export.source import Source
from algoperf.runner import tuning
from algoperf.runner.loading import libraries
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.settings import Settings
from algoperf.user_files import as_number

MAX_DATA_BYTES = 64 << 20
_NO_VERIFY = "If it can run only on an accelerator, pass --verify=false."


class Export:
    """Reads a submission, and refuses one whose source or search space cannot be made portable.

    Only the settings that choose the submission and its hyperparameters are used.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.submission = Path(os.path.abspath(find_submission(settings)))
        self._modules = copies.read_modules(self.submission)
        obstacles = portability.obstacles(self.submission, self._modules)
        if lines := [f"\n  {item}" for item in obstacles if not item.is_mended_by_export]:
            raise UsageError(f"The submission cannot be made portable:{''.join(lines)}")
        self._places = copies.choose_places(self._modules, self.submission)
        self._other_files = self._data_files()
        if not settings.self_tuning:
            self._other_files[PurePath(SPACE)] = _search_space(settings).encode()

    def files(self, functions: Functions) -> dict[PurePath, bytes]:
        """Returns the content of each file of the exported folder."""
        sources = {
            place: copies.relocated(self._modules[file], place, self._places)
            for file, place in self._places.items()
        }
        sources[copies.ENTRY] = with_entry_points(sources[copies.ENTRY], functions)
        prunable = {place for file, place in self._places.items() if is_ours(file)}
        sources = pruning.prune(sources, prunable - {copies.ENTRY})
        texts = {place: source.text for place, source in sources.items()}
        texts[PurePath("requirements.txt")] = _requirements(sources)
        return self._other_files | {place: text.encode() for place, text in texts.items()}

    def tried_files(self, *, verify: bool) -> tuple[dict[PurePath, bytes], bool]:
        """Returns the files, and whether training with them gave the original's parameters.

        The original is run even without `verify`, since only importing it shows its functions.
        """
        with tempfile.TemporaryDirectory() as name:
            original = trial_run.of_original(self._settings, scratch := Path(name))
            if original.functions is None:
                raise UsageError(f"The submission cannot be exported. {original.failure}")
            if original.failure and (verify or "`hyperparameters` is None" in original.failure):
                raise UsageError(self._refusal(original.failure.rstrip(".")))
            files = self.files(original.functions)
            if not verify:
                return files, False
            write(files, scratch / "folder")
            exported = trial_run.of_export(self._settings, scratch / "folder", scratch)
        if exported.failure:
            raise UsageError(
                f"The submission trains, but its export does not. {exported.failure.rstrip('.')}. "
                "Load each helper with an import statement, and name each data file by its path "
                "from the folder of `__file__`."
            )
        return files, exported.params_sha256 == original.params_sha256

    def _refusal(self, failure: str) -> str:
        if self._settings.self_tuning:
            return (
                f"The submission does not train without hyperparameters. {failure}. To self-tune, "
                "write the values into it. Otherwise give it a search space, and pass "
                "--tuning_ruleset=external."
            )
        return f"The submission fails in a short run on the CPU. {failure}. {_NO_VERIFY}"

    def _data_files(self) -> dict[PurePath, bytes]:
        paths = {
            self._places[file].parent / path.relative_to(file.parent): path
            for file, module in self._modules.items()
            for path in copies.data_files(file, module.source)
        }
        if sum(path.stat().st_size for path in paths.values()) > MAX_DATA_BYTES:
            largest = max(paths.values(), key=lambda path: path.stat().st_size)
            raise UsageError(
                f"The data files that the submission names exceed the limit of "
                f"{MAX_DATA_BYTES >> 20} MiB. Move or shrink the largest, {largest}."
            )
        return {place: path.read_bytes() for place, path in paths.items()}


def write(files: Mapping[PurePath, bytes], folder: Path) -> None:
    """Writes the files into a folder. It raises an OSError before it would replace one."""
    for place, content in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        with (folder / place).open("xb") as file:
            file.write(content)


def _search_space(settings: Settings) -> str:
    """Returns the search space as we read it, in strict JSON: no comments or quoted numbers."""
    space, origin = tuning.read_space(settings)
    count = len(space) if isinstance(space, list) and space else 1
    points = tuning.read_search(replace(settings, num_tuning_trials=count)).values
    if isinstance(space, list):
        return json.dumps(points, indent=2) + "\n"
    ranges = tuning.read_point(Path(origin))
    lines = (f"  {json.dumps(name)}: {json.dumps(_plain(ranges[name]))}" for name in ranges)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _plain(domain: dict[str, Any]) -> dict[str, Any]:
    if "feasible_points" in domain:
        return domain
    scaling = "log" if domain["scaling"] == "log" else "linear"
    return {"min": as_number(domain["min"]), "max": as_number(domain["max"]), "scaling": scaling}


def _requirements(sources: Mapping[PurePath, Source]) -> str:
    """Returns a line for each library that the files import, with its installed version."""
    packages = {
        dotted_name(statement, alias).partition(".")[0]
        for source in sources.values()
        for statement in source.imports()
        for alias in statement.names
    } - {"", *HARNESS_PACKAGES, *sys.stdlib_module_names}
    # A suffix such as "+cpu" names this machine's build, which would not suit another.
    lines = [
        f"{name}=={version.partition('+')[0]}\n"
        for name, version in libraries.versions(packages).items()
    ]
    unknown = (package for package in sorted(packages) if not libraries.versions([package]))
    lines += [
        f"# {package} is imported too, but no version of it was found.\n" for package in unknown
    ]
    return "".join(lines)
