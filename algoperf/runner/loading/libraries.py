"""Tells which installed library a file or an import belongs to, without importing any."""

import collections
import functools
import importlib.metadata
import json
import os
import sys
import urllib.parse
from collections.abc import Iterable
from pathlib import Path

from algoperf import algorithms

# A trial may go on under another version of these, but is then unofficial. A cluster can upgrade
# them at any time, and the workloads depend on them as much as the submission does.
FRAMEWORK_PACKAGES = {
    "pytorch": ("torch", "torch_xla", "numpy"),
    "jax": ("jax", "jaxlib", "flax", "numpy"),
}


def is_installed(file: str) -> bool:
    """Returns whether a file is part of a library, such as one from `pip install --target`."""
    return not file.startswith(str(algorithms.ROOT)) and any(
        file.startswith(prefix := os.path.join(folder, ""))
        and _package_of(file.removeprefix(prefix)) in _distributions_in(folder)
        for folder in _import_path()
    )


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Returns the version of each installed library that has one of these top-level packages."""
    library_versions = {}
    for package in sorted(set(packages)):
        providers = (_distributions_in(folder).get(package) for folder in _import_path())
        for distribution in next(filter(None, providers), []):
            library_versions[distribution.name] = distribution.version
    return library_versions


def editable_projects() -> list[Path]:
    """Returns the folders of the projects that were installed with `pip install -e`."""
    return [project for folder in _import_path() for project in _editable_projects_in(folder)]


def _import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path]


def _package_of(relative_path: str) -> str:
    """Returns the top-level package of a path such as "muon/newton.py" or "muon.py"."""
    return relative_path.partition("/")[0].partition(".")[0]


def _distributions_in(folder: str) -> dict[str, list[importlib.metadata.Distribution]]:
    """Returns the libraries that are installed in one folder, by the packages that they provide."""
    return _read_distributions(folder, _modified_at(folder))


def _editable_projects_in(folder: str) -> list[Path]:
    return _read_editable_projects(folder, _modified_at(folder))


def _modified_at(folder: str) -> float:
    """Returns a folder's time of change. The caches go by it, since a notebook may install more."""
    return os.path.getmtime(folder) if os.path.isdir(folder) else 0.0


@functools.lru_cache(64)
def _read_distributions(folder: str, _: float) -> dict[str, list[importlib.metadata.Distribution]]:
    # `packages_distributions` would take ten times as long, and count a project's own egg-info.
    distributions = collections.defaultdict(list)
    for distribution in importlib.metadata.distributions(path=[folder]):
        installed_files = (distribution.read_text("RECORD") or "").splitlines()
        for package in set(map(_package_of, installed_files)):
            distributions[package].append(distribution)
    return dict(distributions)


@functools.lru_cache(64)
def _read_editable_projects(folder: str, _: float) -> list[Path]:
    origins = (
        json.loads(distribution.read_text("direct_url.json") or "{}")
        for distribution in importlib.metadata.distributions(path=[folder])
    )
    return [
        Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
        for origin in origins
        if origin.get("dir_info", {}).get("editable")
    ]
