"""Checks that the trials of an entry belong together, and that its studies are independent.

A folder's name is all that makes trials one entry. They may still be of different code, search
spaces or settings, as when a launch overwrites only some trials of an earlier one.
"""

import collections
import itertools
import json
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from algoperf.code_identity import file_identity
from algoperf.records.discovery import printable
from algoperf.records.origin import TrialOrigin
from algoperf.scoring import times
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Finding, Notes


class _Trait(NamedTuple):
    """Something that a trial recorded, and that the entry's other trials should share."""

    subject: str  # It completes "A and B differ in".
    value: Hashable
    scope: Hashable  # Only trials with the same scope are compared, such as those of one workload.
    shown: str = ""  # The value for a reader, unless it is only a hash.


def note_pooling(trials: list[TrialLog], notes: Notes) -> None:
    """Notes entries whose trials do not belong together, and studies that share a seed."""
    code_hashes = {k: v for trial in trials for k, v in trial.origin.built_in_identities.items()}
    groups = times.group_by_study(trials)
    studies = [study for cell in groups.values() for study in cell.values()]
    notes.add_findings(
        "Some entries pool trials of different code, so their scores are those of no one "
        "algorithm. Run the older trials again, or give each version its own --experiment_name:",
        _differences(trials, lambda trial: _code(trial, code_hashes)),
        Caveat.POOLED,
    )
    notes.add_findings(
        "Some entries pool trials of different search spaces or launches. A study takes its best "
        "trial, so their times may be too good. Remove the trials that do not belong:",
        [
            *_differences(trials, _points),
            *(finding for study in studies for finding in _other_spaces(study)),
            *(finding for study in studies for finding in _leftovers(study)),
        ],
        Caveat.POOLED,
    )
    notes.add_findings(
        "Some entries pool trials that ran one workload with different settings. Run them again "
        "with the same flags, or give each setting its own --experiment_name:",
        _differences(trials, _settings),
        Caveat.POOLED,
    )
    notes.add_findings(
        "Some studies ran with the same seed, so they repeat one experiment. Their median is no "
        "surer than one study, and the intervals are too narrow. Give each its own --rng_seed:",
        (finding for key, cell in groups.items() for finding in _shared_seeds(key, cell)),
        Caveat.SAME_SEED,
    )


def entries_with_fixed_points(trials: list[TrialLog]) -> set[str]:
    """Returns the entries whose studies all tried the same points, on at least one workload.

    A study that lacks some of the points, because trials are missing, still counts as the same.
    """
    entries = set()
    for (entry, _), studies in times.group_by_study(trials).items():
        searches = [points for study in studies.values() if (points := _points_tried(study))]
        if len(searches) > 1 and set.union(*searches) in searches:
            entries.add(entry)
    return entries


def _points_tried(study: list[TrialLog]) -> set[str]:
    points = (trial.facts.hyperparameters for trial in study)
    return {json.dumps(point, sort_keys=True) for point in points if point}


def _differences(
    trials: list[TrialLog], traits_of: Callable[[TrialLog], Iterable[_Trait]]
) -> Iterator[Finding]:
    """Yields a finding for each trial that is the first of its entry with some other value."""
    first_seen: dict[Hashable, dict[Hashable, tuple[TrialLog, _Trait]]] = {}
    for trial in trials:
        entry, subjects_by_folder = trial.place.submission, collections.defaultdict(list)
        for trait in traits_of(trial):
            holders = first_seen.setdefault((entry, trait.scope, trait.subject), {})
            if holders and trait.value not in holders:
                other_trial, other_trait = next(iter(holders.values()))
                values = f" ({other_trait.shown:.60} and {trait.shown:.60})" if trait.shown else ""
                subjects_by_folder[other_trial.place.folder].append(trait.subject + values)
            holders.setdefault(trait.value, (trial, trait))
        for folder, subjects in subjects_by_folder.items():
            listed = ", ".join(subjects[:3]) + (", and more" if subjects[3:] else "")
            yield entry, printable(f"{folder} and {trial.place.folder} differ in {listed}")


def _code(trial: TrialLog, code_hashes: Mapping[str, str]) -> Iterator[_Trait]:
    """Yields the identity of each file and library that a trial ran."""
    origin, framework = trial.origin, trial.place.framework
    if origin.submission_sha256:
        identity = file_identity(origin.submission_sha256, code_hashes)
        yield _Trait("the submission's file", identity, framework)
    # The files of a user's workload are among the helpers, and other workloads have others.
    is_users_workload = origin.workload_flag != trial.place.workload
    scope = (framework, trial.place.workload if is_users_workload else None)
    name_counts = collections.Counter(map(os.path.basename, origin.helpers_sha256))
    for path, sha256 in origin.helpers_sha256.items():
        # Paths start from the folder that a trial's files share, so a name is the steadier key.
        name = os.path.basename(path)
        subject = f"the file {name if name_counts[name] == 1 else path}"
        yield _Trait(subject, file_identity(sha256, code_hashes), scope)
    for module, identity in origin.train_step.items():
        yield _Trait(f"the train step in {module}", identity, framework)
    for library, version in origin.libraries.items():
        yield _Trait(f"the version of {library}", version, framework, version)


def _points(trial: TrialLog) -> Iterator[_Trait]:
    """Yields what a trial knows of its search. A search space always has the same nth point."""
    origin, workload = trial.origin, trial.place.workload
    if origin.point:
        names = frozenset(trial.facts.hyperparameters)
        yield _Trait("the names of their hyperparameters", names, workload)
        points = dict(enumerate(origin.search_points, 1)) | {trial.place.number: origin.point}
        for number, digest in points.items():
            yield _Trait(
                f"point {origin.skipped_points + number} of their search", digest, workload
            )
        study, skipped = (workload, trial.place.study), origin.skipped_points
        yield _Trait("--skip_points", skipped, study, str(skipped))


def _settings(trial: TrialLog) -> Iterator[_Trait]:
    for subject, value in trial.origin.settings.items():
        yield _Trait(subject, value, trial.place.workload, value)


def _other_spaces(study: list[TrialLog]) -> Iterator[Finding]:
    """Yields a finding if a study's trials name different search spaces.

    A name is weak evidence, so it is used only where a trial did not record its search's points.
    """
    spaces = {trial.origin.search_space: trial for trial in reversed(study)}
    for (space, trial), (other_space, other) in itertools.combinations(spaces.items(), 2):
        if not (space and other_space) or (
            trial.origin.search_points and other.origin.search_points
        ):
            continue
        # One file may have been named from two working folders.
        shorter, longer = sorted((space, other_space), key=len)
        if not longer.endswith(os.sep + shorter.lstrip(f".{os.sep}")):
            detail = f"{other.place.folder} ran {other_space}, and {trial.place.folder} ran {space}"
            yield trial.place.submission, printable(detail)


def _leftovers(study: list[TrialLog]) -> Iterator[Finding]:
    """Yields a finding for each trial whose launch also ran one that has since been replaced."""
    for trial in study:
        launched = (t for t in study if t.place.number in trial.origin.launched_numbers)
        for other in launched:
            if flag := _flag_of_replacement(trial, other.origin):
                yield (
                    trial.place.submission,
                    f"{trial.place.folder} is left over from a launch whose "
                    f"trial_{other.place.number} was replaced by one with another {flag}",
                )
                break


def _flag_of_replacement(trial: TrialLog, other: TrialOrigin) -> str | None:
    """Returns the flag which shows that `other` is of a later search than `trial`, if any does.

    Running a trial again with the same flags replaces no search, and a resume may extend one.
    """
    origin = trial.origin
    if other.search_size is None:
        return None
    # A launch that resumes takes on the seed that it finds, unless slices have each drawn one.
    if other.launch_seed != origin.launch_seed and not (origin.resumes and other.is_slice):
        return "--rng_seed"
    if other.search_size < trial.place.number and not origin.resumes:
        return "--num_tuning_trials"
    return None


def _shared_seeds(key: times.CellKey, studies: dict[str, list[TrialLog]]) -> Iterator[Finding]:
    entry, workload = key
    studies_by_seed = collections.defaultdict(set)
    for name, trials in studies.items():
        for trial in trials:
            studies_by_seed[trial.origin.seed].add(name)
    for seed, names in studies_by_seed.items():
        if seed is not None and len(names) > 1:
            yield entry, f"{entry} ran {workload} with one seed in {', '.join(sorted(names))}"
