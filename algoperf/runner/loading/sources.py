"""Collects the user's files that a trial depends on, and hashes them.

They are the submission, a workload given as a file, and the helper modules that those import. A run
copies them into each trial's folder, and their hashes decide whether a stored trial may go on.
"""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from algoperf.compat.source_scan import SourceScan, scan_sources
from algoperf.runner.loading import code_identity, user_code


class SourceFiles:
    """Holds the contents and the hashes of a submission and of the other files that it needs."""

    def __init__(
        self, submission: Path, helpers: Iterable[Path] = (), *, absolute_names: bool = False
    ) -> None:
        """Reads the files, and names each by its path below the folder that all of them share.

        With `absolute_names`, each is named by its absolute path instead.
        """
        paths = sorted({Path(os.path.abspath(file)) for file in (submission, *helpers)})
        root = os.path.commonpath([path.parent for path in paths])
        self.submission = submission
        self.submission_sha256 = hashlib.sha256(submission.read_bytes()).hexdigest()
        self.contents: dict[str, bytes] = {}
        self.helpers_sha256: dict[str, str] = {}
        # The code hash of each file of a built-in algorithm, under the SHA-256 of its bytes.
        self.built_in_identities: dict[str, str] = {}
        for path in paths:
            name = str(path) if absolute_names else os.path.relpath(path, root)
            self.contents[name] = path.read_bytes()
            sha256 = hashlib.sha256(self.contents[name]).hexdigest()
            if sha256 != self.submission_sha256:
                self.helpers_sha256[name] = sha256
            if code_identity.is_built_in(path):
                self.built_in_identities[sha256] = code_identity.code_hash(path)

    @classmethod
    def after_import(
        cls, submission: Path, scan: SourceScan, imported: Collection[Path]
    ) -> "SourceFiles":
        """Returns the files of a run that has imported its submission and its workload.

        The scan adds the helpers that only a training step will import.
        """
        return cls(submission, {*imported, *_users_only(_scanned_files(scan))})

    @classmethod
    def without_import(
        cls, submission: Path, workload_file: Path | None, recorded_helpers: Collection[str]
    ) -> "SourceFiles":
        """Returns the files that a run would have, as far as they can be found by reading alone.

        A scan does not follow imports to other folders on Python's path, as a run does. So it also
        looks for `recorded_helpers`, the helpers that a stored trial lists by their paths from
        some folder above the submission.
        """
        files = _scanned_files(scan_sources(submission))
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
        return cls(submission, _users_only(files), absolute_names=True)


def _scanned_files(scan: SourceScan) -> set[Path]:
    return {source.path for source in scan.sources}


def _users_only(files: Iterable[Path]) -> set[Path]:
    return {file for file in files if user_code.is_users_file(str(file))}
