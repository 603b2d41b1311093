"""Finds the file behind each import of a submission, as a run would, without running any."""

import ast
import importlib.util
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import algoperf.training
from algoperf import algorithms
from algoperf.compat.old_names import OLD_PACKAGE
from algoperf.compat.source_scan import scan_sources
from algoperf.runner.loading import libraries, user_code

TRAINING = Path(algoperf.training.__file__).parent
HARNESS_PACKAGES = ("algoperf", OLD_PACKAGE)
_COPIED_PACKAGES = {"algoperf.training": [TRAINING], "algoperf.algorithms": [algorithms.ROOT]}


@dataclass(frozen=True)
class Target:
    """Says what one item of an import statement stands for: a file, or a name in that file."""

    file: Path
    name: str | None = None


def is_ours(file: Path) -> bool:
    """Returns whether a file belongs to the shared train step or to a built-in algorithm."""
    return file.is_relative_to(TRAINING) or file.is_relative_to(algorithms.ROOT)


def dotted_name(statement: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    """Returns "a.b" for `import a.b` and for `from a import b`, and ".b" for `from . import b`."""
    if isinstance(statement, ast.Import):
        return alias.name
    return "." * statement.level + ".".join(filter(None, [statement.module, alias.name]))


class Finder:
    """Finds the files that an export must copy. Libraries and the reference's API are not."""

    def __init__(self, submission: Path) -> None:
        self._submission = submission
        moved_packages = scan_sources(submission).packages
        self._packages = {
            **{name: list(map(Path, folders)) for name, folders in moved_packages.items()},
            **_COPIED_PACKAGES,
        }

    def target(
        self, importer: Path, statement: ast.Import | ast.ImportFrom, alias: ast.alias
    ) -> Target | None:
        """Returns what an imported item stands for, or None if it is not to be copied."""
        name = dotted_name(statement, alias)
        module = self.file_of(name, importer)
        if isinstance(statement, ast.ImportFrom):
            parent = self.file_of("." * statement.level + (statement.module or ""), importer)
            if parent and not (module and _is_submodule(parent, alias.name)):
                return Target(parent, alias.name)
        return Target(module) if module else None

    def file_of(self, name: str, importer: Path) -> Path | None:
        """Returns the file of the module that `importer` calls by this dotted name, if any."""
        for path in self._candidates(name, importer):
            for file in (path / "__init__.py", Path(f"{path}.py")):
                if os.path.isfile(file):
                    is_copied = is_ours(file) or user_code.is_users_file(str(file))
                    return Path(os.path.abspath(file)) if is_copied else None
        return None

    def _candidates(self, name: str, importer: Path) -> list[Path]:
        """Returns the paths, without a suffix, at which a module may be."""
        parts = name.lstrip(".").split(".")
        if level := len(name) - len(name.lstrip(".")):
            return [folder.joinpath(*parts) for folder in importer.parents[level - 1 : level]]
        paths = [
            folder.joinpath(*parts[cut:])
            for cut in range(len(parts) - 1, 0, -1)
            for folder in self._packages.get(".".join(parts[:cut]), [])
        ]
        if parts[0] in HARNESS_PACKAGES:
            return paths
        if parts[0] in sys.stdlib_module_names or libraries.versions(parts[:1]):
            return []
        roots = [*map(Path, sys.path), self._submission.parent, Path.cwd()]
        return paths + [root.joinpath(*parts) for root in roots]


def _is_submodule(package: Path, name: str) -> bool:
    """Returns whether `from package import name` gives the submodule, if there is one.

    It does not after `from .muon import muon` in the package, which replaces it by the function.
    """
    if package.name != "__init__.py":
        return False
    statements = ast.parse(importlib.util.decode_source(package.read_bytes())).body
    return not any(
        (alias.asname or alias.name) == name
        for statement in statements
        if isinstance(statement, ast.ImportFrom) and statement.module == name
        for alias in statement.names
    )
