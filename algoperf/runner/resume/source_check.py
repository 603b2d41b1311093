"""Keeps a suite's job from running with other code than the suite began with.

A job may start days after it was submitted, and with no `suite run` watching. So the suite gives
it a hash of its files in --source_hash, and the job itself refuses to run if they have changed.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from algoperf.code_identity import file_identity
from algoperf.errors import UsageError
from algoperf.records import bucket_store
from algoperf.records.folders import WorkloadFolder
from algoperf.runner.loading.sources import SourceFiles
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload import WORKLOAD_FILE
from algoperf.runner.resume.fingerprint import Fingerprint
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import read_space


def source_hash(settings: Settings) -> str:
    """Returns the value of --source_hash that the files have now.

    It depends on their contents and not on their paths, which may differ in a container.
    """
    return "-".join(_hashes(settings).values())


def require_same_sources(settings: Settings) -> None:
    """Raises UsageError if the run has a --source_hash, and its files have been changed."""
    if not settings.source_hash:
        return
    hashes = settings.source_hash.split("-")
    for subject, current_hash in _hashes(settings).items():
        if current_hash not in hashes:
            raise UsageError(
                f"{subject} is not as it was when the suite started, and all trials of a "
                "submission must run with the same files. Undo the change and run the suite "
                "again, or choose another --experiment_dir."
            )
    require_code_of_other_trials(settings)


def require_code_of_other_trials(settings: Settings) -> None:
    """Raises UsageError if this submission has trials in the experiment that ran other code.

    That also covers the helpers that --source_hash lacks because only an import finds them, such
    as one in a folder that the submission adds to Python's path.
    """
    submission = find_submission(settings)
    for place, launch in _first_launches(settings):
        if launch.get("submission_file") != str(submission.absolute()):
            continue  # It is the submission's file for another framework.
        sources = SourceFiles.without_import(submission, None, launch.get("helpers_sha256", ()))
        stored = replace(Fingerprint.from_records(launch, None), flags={})
        if changes := Fingerprint.from_settings(settings, sources).changes_since(stored):
            raise UsageError(
                f"When {place} ran, {', and '.join(changes)}, and all trials of a submission must "
                "run with the same files. Undo the change and run the suite again, choose another "
                "--experiment_dir, or delete the trials that it affects."
            )


def _hashes(settings: Settings) -> dict[str, str]:
    """Returns a short hash of each input that could be edited, by its name in a message."""
    submission = find_submission(settings)
    contents = {f"{submission}, or a file that it imports,": _identities(submission)}
    if match := WORKLOAD_FILE.fullmatch(settings.workload):
        workload_file = Path(os.path.expanduser(match[1]))
        contents[f"The workload {match[1]}, or a file that it imports,"] = _identities(
            workload_file
        )
    if not settings.self_tuning:
        space, origin = read_space(settings)
        contents[f"The search space {origin}"] = space
    return {
        subject: hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]
        for subject, content in contents.items()
    }


def _identities(file: Path) -> list[str]:
    """Returns the identities of a file and of the helpers that reading its imports leads to."""
    if not os.path.isfile(file):
        return []  # Loading it will say what is wrong.
    sources = SourceFiles.without_import(file, None, ())
    hashes = (sources.submission_sha256, *sources.helpers_sha256.values())
    return sorted({file_identity(sha256, sources.built_in_identities) for sha256 in hashes})


def _first_launches(settings: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the place and the records of one of the entry's trials for each workload.

    One is enough, since each of the others was compared with an earlier one when it started.
    """
    root, entry = settings.experiment_dir, PurePosixPath(settings.experiment_name).parent
    timeout_sec = settings.bucket_timeout_sec

    def folders_in(parent: PurePosixPath, pattern: str) -> list[PurePosixPath]:
        names = sorted(bucket_store.names_in(root, str(parent), timeout_sec))
        return [parent / name for name in names if (parent / name).match(pattern)]

    seen_workloads = set()
    for study in folders_in(entry, "study_*"):
        for workload in folders_in(study, f"*_{settings.framework}"):
            for trial in folders_in(workload, "trial_*"):
                number = trial.name.removeprefix("trial_")
                if workload.name in seen_workloads or not number.isdecimal():
                    continue
                with bucket_store.on_disk(place := f"{root}/{trial}", timeout_sec) as folder:
                    launch = WorkloadFolder(folder.parent).read_first_launch(int(number))
                if launch:
                    seen_workloads.add(workload.name)
                    yield place, launch
