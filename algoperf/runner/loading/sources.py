"""Collects the user's files that a trial depends on, and hashes them.

They are the submission, a workload given as a file, and the helper modules that those import. A run
copies them into each trial's folder, and their hashes decide whether a stored trial may go on. So
do the versions of the libraries that they import, and the code of the harness's own train step.
"""

import functools
import hashlib
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import algoperf.training
from algoperf import code_identity
from algoperf.backends import FRAMEWORKS
from algoperf.compat.old_names import OLD_PACKAGE
from algoperf.compat.source_scan import SourceScan, scan_sources
from algoperf.runner.loading import libraries, user_code


class SourceFiles:
    """Holds the contents and the hashes of a submission and of the other files that it needs."""

    def __init__(
        self,
        submission: Path,
        helpers: Iterable[Path] = (),
        imports: Iterable[str] = (),
        *,
        absolute_names: bool = False,
    ) -> None:
        """Reads the files, and names each by its path below the folder that all of them share.

        With `absolute_names`, each is named by its absolute path instead. `imports` are the
        dotted names that the files import.
        """
        paths = sorted({Path(os.path.abspath(file)) for file in (submission, *helpers)})
        self.paths, self.submission = paths, submission
        self.submission_sha256 = hashlib.sha256(submission.read_bytes()).hexdigest()
        self.helpers_sha256: dict[str, str] = {}
        # The code hash of each file of a built-in algorithm, under the SHA-256 of its bytes.
        self.built_in_identities: dict[str, str] = {}
        contents = {path: path.read_bytes() for path in paths}
        for name, path in _by_name(paths, absolute_names).items():
            sha256 = hashlib.sha256(contents[path]).hexdigest()
            if sha256 != self.submission_sha256:
                self.helpers_sha256[name] = sha256
            if code_identity.is_built_in(path):
                self.built_in_identities[sha256] = code_identity.code_hash(path)
        # The files of a library that is installed as editable are hashed, but not copied.
        own_paths = user_code.without_editable_libraries(paths, [submission])
        self.contents = {name: contents[path] for name, path in _by_name(own_paths).items()}
        self.imports = frozenset(imports)

    @functools.cached_property
    def libraries(self) -> dict[str, str]:
        """Gives the version of each library that the files compute with, but no framework's."""
        return libraries.versions(self.library_packages - libraries.REPORTING_PACKAGES)

    @functools.cached_property
    def library_packages(self) -> set[str]:
        """Gives the top-level packages that the files import, without Python's and frameworks'."""
        packages = {name.partition(".")[0] for name in self.imports}
        frameworks = set().union(*libraries.FRAMEWORK_PACKAGES.values())
        return packages - frameworks - sys.stdlib_module_names - {"", "algoperf", OLD_PACKAGE}

    def train_step(self, framework: str) -> dict[str, str]:
        """Returns the identity of the harness's train step, by its module, if the files use it."""
        if not any(f"{name}.".startswith("algoperf.training.") for name in self.imports):
            return {}
        identity = code_identity.file_identity(train_step_hash(framework), {})
        return {f"algoperf.training.{framework}": identity}

    @classmethod
    def after_import(
        cls, submission: Path, scan: SourceScan, imported: Collection[Path]
    ) -> "SourceFiles":
        """Returns the files of a run that has imported its submission and its workload.

        The scan adds the helpers that only a training step will import.
        """
        imported = [file for file in imported if file.is_file()]  # One may have been temporary.
        scanned = _scanned_files(scan)
        imports = scan.union_of("imports")
        for file in user_code.without_editable_libraries(set(imported) - scanned, [submission]):
            imports |= scan_sources(file).union_of("imports")
        return cls(submission, {*imported, *_users_only(scanned)}, imports)

    @classmethod
    def without_import(
        cls, submission: Path, workload_file: Path | None, recorded_helpers: Collection[str]
    ) -> "SourceFiles":
        """Returns the files that a run would have, as far as they can be found by reading alone.

        A scan does not follow imports to other folders on Python's path, as a run does. So it also
        looks for `recorded_helpers`, the helpers that a stored trial lists by their paths from
        some folder above the submission.
        """
        files = _scanned_files(scan := scan_sources(submission))
        if workload_file is not None:
            files |= _scanned_files(scan_sources(workload_file))
        matches_by_folder = (
            [folder / helper for helper in recorded_helpers if os.path.isfile(folder / helper)]
            for folder in Path(os.path.abspath(submission)).parents
        )
        scanned_names = {file.name for file in files}
        files |= {
            file for file in max(matches_by_folder, key=len) if file.name not in scanned_names
        }
        return cls(submission, _users_only(files), scan.union_of("imports"), absolute_names=True)


@functools.cache
def train_step_hash(framework: str) -> str:
    """Returns a hash of the code in `algoperf.training` that one framework can use.

    algorithms/identities.json lists the hashes of the revisions that compute the same.
    """
    other_frameworks = set(FRAMEWORKS) - {framework}
    files = sorted(Path(algoperf.training.__file__).parent.rglob("*.py"))
    hashes = [code_identity.code_hash(file) for file in files if file.stem not in other_frameworks]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:16]


def _by_name(paths: Collection[Path], absolute_names: bool = False) -> dict[str, Path]:
    root = os.path.commonpath([path.parent for path in paths])
    return {
        str(path) if absolute_names else os.path.relpath(path, root): path for path in sorted(paths)
    }


def _scanned_files(scan: SourceScan) -> set[Path]:
    """Returns the scanned files, and the Python files that they name, as for `runpy.run_path`."""
    named_files = {
        Path(os.path.abspath(source.path.parent / text))
        for source in scan.sources
        for text in source.texts
        if text.endswith(".py") and os.path.isfile(source.path.parent / text)
    }
    return named_files | {source.path for source in scan.sources}


def _users_only(files: Iterable[Path]) -> set[Path]:
    return {file for file in files if user_code.is_users_file(str(file))}
