"""Describes what a trial is run with, for its flags_<n>.json, meta_data_<n>.json and source/."""

import dataclasses

from algoperf.records import machine
from algoperf.records.origin import point_digests
from algoperf.records.trial_writer import Provenance
from algoperf.runner.loading.context import RunContext
from algoperf.runner.loading.legacy_workload import plain_settings
from algoperf.runner.resume.fingerprint import Fingerprint
from algoperf.runner.tuning import Point, Search


def describe_trial(
    context: RunContext, search: Search, point: Point, fingerprint: Fingerprint
) -> Provenance:
    """Returns the flags, meta data, hyperparameters and source files of a trial that starts now."""
    settings, backend = context.settings, context.backend
    flags = dataclasses.asdict(settings)
    if settings.framework == "pytorch" and settings.device != "xla":
        flags["torch_compile"] = backend.compiles  # The flag itself may be unset.
    meta_data = {
        **{f"workload.{name}": value for name, value in plain_settings(context.workload).items()},
        **{f"input.{name}": value for name, value in context.input_facts.items()},
        "rng_seed": settings.rng_seed,
        "rules": settings.rules,
        "global_batch_size": context.batch_size,
        "device_kind": backend.device_kind,
        "device_count": backend.device_count,
        "process_count": backend.group.size,
        "job": backend.group.launch.job_id,
        "drawn_point": point.drawn,
        "search_points": point_digests(search.values),  # Scoring tells search spaces apart by it.
        "search_ranges": search.ranges,
        **fingerprint.as_meta_data(),
        "submission_file": str(context.sources.submission.absolute()),
        **machine.describe_machine(),
    }
    return Provenance(
        flags=flags,
        meta_data=meta_data,
        hyperparameters=point.values,
        sources=context.sources.contents,
    )
