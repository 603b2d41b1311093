"""Answers the question "is this the same trial?".

A resume asks it of a stored trial, a suite of the trials that its jobs have left, and the ranks of
a launch of each other. All three build two fingerprints and compare them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from os.path import basename
from typing import TYPE_CHECKING, Any

from algoperf.code_identity import file_identity
from algoperf.records.summary import Summary
from algoperf.runner.loading.sources import SourceFiles
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point

if TYPE_CHECKING:
    from algoperf.runner.loading.context import RunContext

# These flags say what a trial measures, so a resume must repeat them.
_DEFINING_FLAGS = (
    *("rng_seed", "rules", "tuning_ruleset", "fake_data", "precision", "global_batch_size"),
    *("eval_every_steps", "skip_evals", "validation_only", "micro_batches", "stop_at_target"),
)
# The ranks of a launch must agree on these too, because they decide what the ranks do together.
_COLLECTIVE_FLAGS = (
    *("framework", "device", "spmd_sharding", "experiment_name", "max_global_steps"),
    *("eval_batch_size", "stop_on_divergence", "save_checkpoints", "checkpoint_every_steps"),
    *("checkpoint_period_sec", "num_tuning_trials", "hparam_start_index", "hparam_end_index"),
    *("hparams", "workload_config", "torch_compile", "trace_steps", "log_norms"),
    *("log_every_steps", "stop_beaten_trials"),
)
# A resume may change these, but a finished trial has taken all of its time under them.
SPEED_FLAGS = ("deterministic", "torch_compile")
_ALL_FLAGS = (*_DEFINING_FLAGS, *_COLLECTIVE_FLAGS, *SPEED_FLAGS)
# If one of these is unset, any stored value is accepted.
_OPTIONAL_FLAGS = ("rng_seed", "torch_compile")
# These fields of a fingerprint are stored in meta_data_<n>.json, under the same names.
_META_DATA_KEYS = (
    *("submission_sha256", "built_in_identities", "helpers_sha256", "libraries", "train_step"),
    *("batch_size", "layout", "data", "workload_settings"),
)


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """Holds all that makes a trial the trial that it is: flags, code, data and hyperparameters.

    Only what both fingerprints know is compared. A field is None or empty where it is unknown:
    before the workload is loaded, or in a stored trial that did not record it.
    """

    flags: Mapping[str, Any]
    submission_sha256: str | None = None
    built_in_identities: Mapping[str, str] = field(default_factory=dict)
    helpers_sha256: Mapping[str, str] = field(default_factory=dict)  # By path.
    libraries: Mapping[str, str] = field(default_factory=dict)  # The versions of those imported.
    train_step: Mapping[str, str] = field(default_factory=dict)  # Its identity, by its module.
    batch_size: int | None = None
    layout: str | None = None  # How the training state is laid out on the devices.
    data: Mapping[str, str] = field(default_factory=dict)  # What identifies each split.
    workload_settings: Mapping[str, Any] | None = None
    drawn_point: Mapping[str, Any] | None = None  # The hyperparameters that the search gave.
    hyperparameters: Mapping[str, Any] | None = None  # Those in use, after any hparams.json.

    @classmethod
    def from_settings(cls, settings: Settings, sources: SourceFiles) -> "Fingerprint":
        """Returns what is known of a launch before it has loaded a framework or a workload."""
        return cls(
            flags={name: getattr(settings, name) for name in _ALL_FLAGS},
            submission_sha256=sources.submission_sha256,
            built_in_identities=sources.built_in_identities,
            helpers_sha256=sources.helpers_sha256,
            libraries=sources.libraries,
            train_step=sources.train_step(settings.framework),
        )

    @classmethod
    def from_records(cls, launch: Mapping[str, Any], summary: Summary | None) -> "Fingerprint":
        """Returns a stored trial's fingerprint, given its first launch's flags and meta data."""
        return cls(
            flags={name: launch[name] for name in _ALL_FLAGS if name in launch},
            drawn_point=(launch["drawn_point"] or {}) if "drawn_point" in launch else None,
            hyperparameters=(summary.hyperparameters or {}) if summary else None,
            **{key: launch[key] for key in _META_DATA_KEYS if key in launch},
        )

    def with_context(self, context: "RunContext") -> "Fingerprint":
        """Returns a copy that also has what loading the submission and the workload has shown."""
        # Under pmap, the state has an entry for each device.
        uses_pmap = context.shims.convention == "pmap"
        return replace(
            self,
            built_in_identities=context.sources.built_in_identities,
            helpers_sha256=context.sources.helpers_sha256,
            libraries=context.sources.libraries,
            train_step=context.sources.train_step(context.settings.framework),
            batch_size=context.batch_size,
            layout=f"pmap on {context.backend.device_count}" if uses_pmap else "plain",
            data=context.data_identity,
            workload_settings=context.workload_settings,
        )

    def with_point(self, point: Point) -> "Fingerprint":
        """Returns a copy that also has the hyperparameters of one trial."""
        return replace(self, drawn_point=point.drawn or {}, hyperparameters=point.values or {})

    def as_meta_data(self) -> dict[str, Any]:
        """Returns the entries of meta_data_<n>.json that `from_records` reads back."""
        return {key: getattr(self, key) for key in _META_DATA_KEYS}

    def as_record(self) -> dict[str, Any]:
        """Returns all that `from_records` needs, for the copy that each checkpoint keeps."""
        return {**self.flags, **self.as_meta_data(), "drawn_point": self.drawn_point}

    def changes_since(self, stored: "Fingerprint", more_flags: Iterable[str] = ()) -> list[str]:
        """Returns, in words, each way in which a stored trial is not this one."""
        names = list(_DEFINING_FLAGS)
        if stored.workload_settings is None:  # The flag has to stand in for the settings.
            names.append("workload_config")
        names += more_flags
        unset = {name for name in _OPTIONAL_FLAGS if self.flags[name] is None}
        return _compare(stored, self, [name for name in names if name not in unset], "was")

    def disagreements_with(self, other_rank: "Fingerprint") -> list[str]:
        """Returns, in words, each way in which another rank is not running what this one is."""
        return _compare(other_rank, self, (*_DEFINING_FLAGS, *_COLLECTIVE_FLAGS), "is")


def checkpoint_stamp(point: Point) -> dict[str, Any]:
    """Returns the seed and hyperparameters by which a checkpoint says which trial wrote it."""
    return {"seed": point.seed, "hyperparameters": json.dumps(point.values, sort_keys=True)}


def _compare(
    actual: Fingerprint, expected: Fingerprint, flag_names: Iterable[str], verb: str
) -> list[str]:
    """Returns a clause for each difference, such as "--rng_seed was 1, not 2"."""

    def clauses(subject: str, values: Mapping[str, Any], others: Mapping[str, Any]) -> list[str]:
        return [
            f"{subject.format(name)} {verb} {values[name]}, not {other}"
            for name, other in others.items()
            if name in values and _as_stored(values[name]) != _as_stored(other)
        ]

    differences = clauses("--{}", actual.flags, {name: expected.flags[name] for name in flag_names})
    differences += [f"{file} {verb} different" for file in _changed_files(actual, expected)]
    differences += clauses("the version of {}", actual.libraries, expected.libraries)
    differences += clauses("the {}", _batch_and_layout(actual), _batch_and_layout(expected))
    differences += clauses("the data set's {} split", actual.data, expected.data)
    differences += clauses(
        "the workload's {}", actual.workload_settings or {}, expected.workload_settings or {}
    )
    for point, expected_point in (
        (actual.drawn_point, expected.drawn_point),
        (actual.hyperparameters, expected.hyperparameters),
    ):
        if point is not None and expected_point is not None:
            # A hyperparameter that only one side has is a difference too.
            absent = dict.fromkeys([*point, *expected_point])
            differences += clauses(
                "the hyperparameter {}", {**absent, **point}, {**absent, **expected_point}
            )
    return list(dict.fromkeys(differences))


def _batch_and_layout(fingerprint: Fingerprint) -> dict[str, Any]:
    values = {"batch size": fingerprint.batch_size, "layout": fingerprint.layout}
    return {name: value for name, value in values.items() if value is not None}


def _changed_files(actual: Fingerprint, expected: Fingerprint) -> Iterator[str]:
    """Yields a description of each source file that is not the same in the two fingerprints."""
    code_hashes = {**actual.built_in_identities, **expected.built_in_identities}

    def is_same(sha256: str, other_sha256: str) -> bool:
        return file_identity(sha256, code_hashes) == file_identity(other_sha256, code_hashes)

    submission, expected_submission = actual.submission_sha256, expected.submission_sha256
    if submission and expected_submission and not is_same(submission, expected_submission):
        yield "the submission's file"
    for module, identity in expected.train_step.items():
        if not is_same(identity, actual.train_step.get(module, identity)):
            yield f"the train step in {module}"
    for path, sha256 in expected.helpers_sha256.items():
        counterparts = _counterparts(path, actual.helpers_sha256, expected.helpers_sha256)
        if counterparts and not any(is_same(sha256, other) for other in counterparts):
            yield f"the file {path}"


def _counterparts(path: str, actual: Mapping[str, str], expected: Mapping[str, str]) -> list[str]:
    """Returns the hashes of the actual helpers that may be the expected helper at `path`.

    Paths start from the folder that the files share, so moving one file can change them all. A
    helper whose path has no match is therefore matched by its file name.
    """
    if path in actual:
        return [actual[path]]
    return [
        sha256
        for other_path, sha256 in actual.items()
        if other_path not in expected and basename(other_path) == basename(path)
    ]


def _as_stored(value: Any) -> Any:
    """Returns a value as our JSON files give it back: a tuple as a list, and infinity as None."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)
