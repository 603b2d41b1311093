"""Finds the trials below a folder, and the submission, study and workload of each.

It reads only the names of folders and files, and takes both our layout and the reference's.
"""

import collections
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from algoperf.errors import UsageError, require_folder

MAX_DEPTH = 8
MAX_FOLDERS = 1_000_000
EVALS_FILE = "eval_measurements.csv"
_BRIEF_SEARCH_FOLDERS = 10_000  # A hidden folder may be as large as .venv.

_TRIAL = re.compile(r"trial_(\d{1,9})")
_STAMP = re.compile(r"(?<=.)-\d{4}(-\d\d){5}$")
_STUDY = re.compile(rf"(?i)(study|seed)([-_ ]?\d+)?({_STAMP.pattern})?")
_WORKLOAD = re.compile(r"(?s)(.+?)(?:_(jax|pytorch))?")
_RULESET_FOLDERS = {"external_tuning": "external", "self_tuning": "self"}
_IGNORED_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir", "lost+found")


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialLocation:
    """Says where a trial belongs, as far as the names of the folders above it tell."""

    submission: str
    study: str
    workload: str
    framework: str | None
    number: int
    folder: str  # The printable path below the top folder.
    ruleset: str | None  # It is known if a folder above is named after a ruleset.


@dataclass
class Discovery:
    """Lists the trials below a folder, and the folders that were passed over, with the reasons."""

    trials: list[tuple[TrialLocation, str]] = field(
        default_factory=list
    )  # Each with its real path.
    passed_over: list[str] = field(default_factory=list)


class _Folder(NamedTuple):
    """Holds a folder's path twice: as the user would name it, and with its links resolved."""

    parts: tuple[str, ...]  # They start at the root of the file system.
    real: str


def printable(text: str) -> str:
    """Returns text with its control characters and undecodable bytes written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def unstamped(name: str) -> str:
    """Returns a folder's name without the timestamp that --append_timestamp adds."""
    return _STAMP.sub("", name)


def is_study_name(name: str) -> bool:
    """Returns whether a folder is named like a study, such as study_0 or seed-1."""
    return _STUDY.fullmatch(name) is not None


def find_trials(top: Path) -> Discovery:
    """Returns the trials below `top`, which may be anything from one trial to a folder of teams."""
    require_folder(top, "The folder of results")
    start = _Folder(Path(os.path.abspath(top)).parts, os.path.realpath(top))
    discovery, depth = Discovery(), len(start.parts)
    is_trial = _is_trial(start) and depth > 2
    folders = [start] if is_trial else list(_Walk(depth, discovery).trials_below(start, ()))

    owners = [_owner(folder.parts[:-2], depth) for folder in folders]
    teams = collections.defaultdict(set)
    for team, name, _ in owners:
        teams[name].add(team)
    real_paths = set()
    for folder, (team, name, study) in zip(folders, owners, strict=True):
        submission = "/".join((*team, name)) if len(teams[name]) > 1 else name
        if (
            folder.real not in real_paths
        ):  # A link such as `latest` is no second study or submission.
            real_paths.add(folder.real)
            discovery.trials.append((_place(folder, submission, study, depth), folder.real))
    return discovery


def _place(folder: _Folder, submission: str, study: str, depth: int) -> TrialLocation:
    """Returns a trial's place. `depth` is the number of parts in the top folder's path."""
    *ancestors, workload_folder, trial = folder.parts
    match = _WORKLOAD.fullmatch(workload_folder)
    assert match
    return TrialLocation(
        submission=printable(submission),
        study=printable(study),
        workload=printable(match[1]),
        framework=match[2],
        number=int(trial.removeprefix("trial_")),
        folder=printable("/".join(folder.parts[depth:]) or trial),
        ruleset=next(
            (_RULESET_FOLDERS[p] for p in ancestors[:-5:-1] if p in _RULESET_FOLDERS), None
        ),
    )


def _owner(parts: tuple[str, ...], depth: int) -> tuple[tuple[str, ...], str, str]:
    """Returns the team, submission and study of the folder that holds a workload's folder."""
    has_study = len(parts) - depth >= 2 or is_study_name(parts[-1])
    submission = parts[:-1] if has_study else parts
    # With no study level, the experiment is the study. So each stamped launch is one.
    return submission[depth:-1], unstamped(submission[-1]), parts[-1]


def _has_evals(path: str) -> bool:
    return os.path.isfile(os.path.join(path, EVALS_FILE))


def _is_trial(folder: _Folder) -> bool:
    """Returns whether a folder is a trial's, and not that of an experiment named like a trial."""
    if not _TRIAL.fullmatch(folder.parts[-1]):
        return False
    return _has_evals(folder.real) or not any(map(_TRIAL.search, _folders_with_evals(folder.real)))


def _folders_with_evals(path: str) -> Iterator[str]:
    """Yields the name of each folder with an eval file, in a brief search from `path` down."""
    for folder, subfolders, files in itertools.islice(os.walk(path), _BRIEF_SEARCH_FOLDERS):
        if EVALS_FILE in files:
            yield os.path.basename(folder)
        if folder.removeprefix(path).count(os.sep) == MAX_DEPTH:
            subfolders.clear()


class _Walk:
    """Searches a tree of folders for trials, and notes each folder that it has to pass over."""

    def __init__(self, depth: int, discovery: Discovery) -> None:
        self._depth = depth
        self._discovery = discovery
        self._visits = 0

    def trials_below(self, folder: _Folder, ancestors: tuple[str, ...]) -> Iterator[_Folder]:
        """Yields the trials below a folder. `ancestors`, the real paths above, reveal loops."""
        children = self._children(folder)
        trials = list(filter(_is_trial, children))
        deeper_trials: list[_Folder] = []
        trial_paths = {trial.parts for trial in trials}
        for child in children:
            if child.parts in trial_paths:
                continue
            name = child.parts[-1]
            if trials and name.startswith("trial_") and not _TRIAL.fullmatch(name):
                self._pass_over(child, "is not named trial_<number>")
                continue
            if _has_evals(child.real):
                self._pass_over(child, f"has an {EVALS_FILE}, but is not named trial_<number>")
            if len(ancestors) == MAX_DEPTH:
                self._pass_over(child, f"is more than {MAX_DEPTH} folders deep")
            elif child.real not in (*ancestors, folder.real):
                deeper_trials += self.trials_below(child, (*ancestors, folder.real))
        name = folder.parts[-1]
        has_suffix = name.endswith(("_jax", "_pytorch"))
        if has_suffix and not trials and not deeper_trials:
            self._pass_over(folder, "has no trials")
        elif trials and not has_suffix and (deeper_trials or is_study_name(name)):
            self._pass_over(folder, "has trials that are in no workload's folder")
        else:
            yield from trials
        yield from deeper_trials

    def _children(self, folder: _Folder) -> list[_Folder]:
        """Returns the subfolders in natural order, with links last, so that real names win."""
        self._visits += 1
        if self._visits > MAX_FOLDERS:
            raise UsageError(
                f"There are over {MAX_FOLDERS:,} folders; name one closer to the logs."
            )
        with os.scandir(folder.real) as listing:
            entries = list(listing)
        children = []
        for entry in sorted(entries, key=lambda e: (e.is_symlink(), len(e.name), e.name)):
            real = os.path.realpath(entry) if entry.is_symlink() else entry.path
            child = _Folder((*folder.parts, entry.name), real)
            if entry.name.startswith(_IGNORED_PREFIXES):
                if any(_folders_with_evals(real)):
                    self._pass_over(child, "has trials, but is hidden; rename it to score them")
            elif entry.is_symlink() and not os.path.exists(real):
                self._pass_over(child, "is a link to nothing")
            elif entry.is_dir():
                children.append(child)
        return children

    def _pass_over(self, folder: _Folder, reason: str) -> None:
        name = "/".join(folder.parts[self._depth :]) or folder.parts[-1]
        self._discovery.passed_over.append(f"{printable(name)} {reason}")
