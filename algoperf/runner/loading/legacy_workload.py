"""Builds a workload that implements `spec.Workload` by itself, as the reference's do.

Such a workload has no `Task`, and brings its own input queue and eval loop.
"""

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
    workload_class: type[spec.Workload], settings: Settings, changes: Mapping[str, Any]
) -> spec.Workload:
    """Returns an instance of the class, with the `changes` of --workload_config applied."""
    if settings.fake_data:
        raise UsageError(
            f"--fake_data needs a workload with a task, which {workload_class.__name__} lacks."
        )
    if settings.precision != "float32":
        logging.warning(
            "%s has no task, so --precision does nothing to it.", workload_class.__name__
        )
    arguments: dict[str, Any] = {}
    vocabulary = settings.librispeech_tokenizer_vocab_path
    if vocabulary and "tokenizer_vocab_path" in inspect.signature(workload_class).parameters:
        arguments["tokenizer_vocab_path"] = vocabulary
    workload = workload_class(**arguments)
    if missing_names := [name for name in NEEDED_SETTINGS if not hasattr(workload, name)]:
        raise UsageError(f"{workload_class.__name__} must also define {', '.join(missing_names)}.")
    if changes:
        current_settings = plain_settings(workload)
        overrides.require_known(changes, list(current_settings))
        values = {
            name: overrides.convert(name, value, _setting_type(name, current_settings[name]))
            for name, value in changes.items()
        }
        # As properties of a subclass, they win over both properties and instance attributes.
        members = {k: property(lambda _, v=v: v, lambda *_: None) for k, v in values.items()}  # type: ignore[misc]
        workload = type(workload_class.__name__, (workload_class,), members)(**arguments)
    return workload


def _setting_type(name: str, value: Any) -> type:
    """Returns the type that a setting may be overridden with. Times and targets take any float."""
    return float if name.endswith(("_sec", "_value")) else type(value)


def plain_settings(workload: spec.Workload) -> dict[str, int | float | str | bool]:
    """Returns each public attribute or property of a workload that is a number or text."""
    settings = {}
    for name in dir(workload):
        try:
            value = None if name.startswith("_") else getattr(workload, name)
        except (AttributeError, ValueError, NotImplementedError):  # `param_shapes` is one.
            continue
        if isinstance(value, int | float | str):
            settings[name] = value
    return settings
