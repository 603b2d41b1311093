"""Builds a workload that implements `spec.Workload` itself, with no task."""

import inspect
from collections.abc import Mapping
from typing import Any

from absl import logging

from algoperf import spec
from algoperf.errors import UsageError
from algoperf.runner.settings import Settings
from algoperf.workloads import overrides

NEEDED_SETTINGS = (
    "target_metric_name",
    "validation_target_value",
    "loss_type",
    "num_eval_train_examples",
    "num_validation_examples",
    "num_test_examples",
    "eval_batch_size",
    "max_allowed_runtime_sec",
    "eval_period_time_sec",
)


def build(
    kind: type[spec.Workload], settings: Settings, changes: Mapping[str, Any]
) -> spec.Workload:
    if settings.fake_data:
        raise UsageError(f"--fake_data needs a workload with a task, which {kind.__name__} lacks.")
    if settings.precision != "float32":
        logging.warning("%s has no task, so --precision does nothing to it.", kind.__name__)
    arguments: dict[str, Any] = {}
    vocabulary = settings.librispeech_tokenizer_vocab_path
    if vocabulary and "tokenizer_vocab_path" in inspect.signature(kind).parameters:
        arguments["tokenizer_vocab_path"] = vocabulary
    workload = kind(**arguments)
    if absent := [name for name in NEEDED_SETTINGS if not hasattr(workload, name)]:
        raise UsageError(f"{kind.__name__} must also define {', '.join(absent)}.")
    if changes:
        known = plain_settings(workload)
        overrides.require_known(changes, list(known))
        values = {
            name: overrides.convert(name, value, _kind_of(name, known[name]))
            for name, value in changes.items()
        }
        # As properties of a subclass, they win over both properties and instance attributes.
        members = {k: property(lambda _, v=v: v, lambda *_: None) for k, v in values.items()}  # type: ignore[misc]
        workload = type(kind.__name__, (kind,), members)(**arguments)
    return workload


def _kind_of(name: str, value: Any) -> type:
    return float if name.endswith(("_sec", "_value")) else type(value)


def plain_settings(workload: spec.Workload) -> dict[str, int | float | str | bool]:
    """Each public attribute or property that is a number or text."""
    found = {}
    for name in dir(workload):
        try:
            value = None if name.startswith("_") else getattr(workload, name)
        except (AttributeError, ValueError, NotImplementedError):  # Such as `param_shapes`.
            continue
        if isinstance(value, int | float | str):
            found[name] = value
    return found
