"""Tells which installed library a file or an import belongs to, without importing any."""

import base64
import collections
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
import urllib.parse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from algoperf import algorithms

# A trial may go on under another version of these, but is then unofficial. A cluster can upgrade
# them at any time, and the workloads depend on them as much as the submission does.
FRAMEWORK_PACKAGES = {
    "pytorch": ("torch", "torch_xla", "numpy"),
    "jax": ("jax", "jaxlib", "flax", "numpy"),
}
# These only report on a run, so their versions are no part of a trial's identity.
REPORTING_PACKAGES = {"absl", "matplotlib", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"}


def is_installed(file: str) -> bool:
    """Returns whether a file is part of a library, such as one from `pip install --target`."""
    return not file.startswith(str(algorithms.ROOT)) and any(
        file.startswith(prefix := os.path.join(folder, ""))
        and _package_of(file.removeprefix(prefix)) in _distributions_in(folder)
        for folder in _import_path()
    )


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Returns the version of each installed library that has one of these top-level packages."""
    library_versions: dict[str, str] = {}
    for package in sorted(set(packages)):
        providers = (_distributions_in(folder).get(package) for folder in _import_path())
        distributions = next(filter(None, providers), [])
        # An upgrade with `pip install --target` leaves the older version's metadata in the folder.
        if len({distribution.name for distribution in distributions}) < len(distributions):
            distributions = sorted(distributions, key=_share_of_intact_files)
        library_versions |= {each.name: _version_of(each) for each in distributions}
    return library_versions


def package_on_import_path(file: str) -> str | None:
    """Returns the top-level package that Python would import a file as a part of, if any."""
    prefixes = (os.path.join(folder, "") for folder in _import_path())
    prefix = max(filter(file.startswith, prefixes), key=len, default=None)
    return prefix and _package_of(file.removeprefix(prefix))


def editable_projects() -> list[Path]:
    """Returns the folders of the projects that were installed with `pip install -e`."""
    return [project for folder in _import_path() for project in _editable_projects_in(folder)]


def _version_of(distribution: importlib.metadata.Distribution) -> str:
    """Returns a library's version, with the commit if it was installed from a repository."""
    commit = _origin_of(distribution).get("vcs_info", {}).get("commit_id")
    return f"{distribution.version} at {commit:.12}" if commit else distribution.version


def _origin_of(distribution: importlib.metadata.Distribution) -> Any:
    """Returns pip's note of the folder or URL that a library came from, or else an empty dict."""
    return json.loads(distribution.read_text("direct_url.json") or "{}")


def _share_of_intact_files(distribution: importlib.metadata.Distribution) -> float:
    """Returns the share of a library's Python files that are still as they were installed."""
    are_intact = [
        os.path.isfile(file.locate()) and file.hash.value == _as_in_record(file.read_binary())
        for file in distribution.files or ()
        if file.hash and file.suffix == ".py"
    ]
    return sum(are_intact) / max(len(are_intact), 1)


def _as_in_record(content: bytes) -> str:
    """Returns the SHA-256 of a file, spelt as in a library's RECORD."""
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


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
    origins = map(_origin_of, importlib.metadata.distributions(path=[folder]))
    return [
        Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
        for origin in origins
        if origin.get("dir_info", {}).get("editable")
    ]
