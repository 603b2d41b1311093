"""Turns --workload into a workload. It names a built-in one, a user's file or an entry point.

From Python, a workload can also be given as an object.
"""

import functools
import importlib.metadata
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import logging

from algoperf import rules, spec
from algoperf.data.options import InputOptions
from algoperf.data.pipeline import global_generators
from algoperf.errors import UsageError, did_you_mean
from algoperf.runner.inputs import data_options, input_options
from algoperf.runner.loading import legacy_workload, user_code
from algoperf.runner.loading.workload_name import (
    WORKLOAD_FILE,
    WorkloadObject,
    is_workload_object,
    name_of,
    without_framework,
)
from algoperf.runner.settings import Settings
from algoperf.workloads import overrides, registry, workloads
from algoperf.workloads.base import Workload
from algoperf.workloads.custom.base import CustomWorkload
from algoperf.workloads.custom.definition import WorkloadDefinition
from algoperf.workloads.dataset import Dataset, open_dataset
from algoperf.workloads.task import Task

ENTRY_POINT_GROUP = "algoperf.workloads"

_FAKE_EVAL_EXAMPLES = 64  # Noise has few distinct examples, so more would only slow evals.


def installed_workloads() -> dict[str, importlib.metadata.EntryPoint]:
    """Returns the workloads that installed packages offer as entry points, by name."""
    return {
        entry_point.name: entry_point
        for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    }


@dataclass(frozen=True, kw_only=True)
class LoadedWorkload:
    """Holds a workload that is ready to train, with what the runner has to know about it."""

    workload: spec.Workload
    batch_size_names: list[str]  # The names to try on `get_batch_size`, in order.
    default_batch_size: int | None  # It applies if the submission knows none of those names.
    unofficial: list[str]
    input_facts: Mapping[str, str]
    data_identity: Mapping[str, str]
    settings: Mapping[str, Any]


class WorkloadChoice:
    """Stands for the workload that the flags name, before any framework has been imported.

    Making one checks all that needs no framework, including the data of a built-in workload.
    """

    def __init__(
        self,
        settings: Settings,
        inputs: InputOptions | None = None,
        eval_examples: int | None = _FAKE_EVAL_EXAMPLES,
        *,
        workload: WorkloadObject | None = None,
    ) -> None:
        """Finds the workload.

        `eval_examples` is the size of each eval split under --fake_data. None keeps the real sizes.
        `workload` is a class, or a result of `make_workload`, to use in place of --workload.
        """
        self._settings, self._eval_examples = settings, eval_examples
        self._overrides = overrides.read_overrides(settings.workload_config)
        self.inputs = inputs or input_options(settings)
        self._dataset: Dataset | None = None
        self._import_workload: Callable[[], WorkloadObject]
        self.file: Path | None = None
        self.name = settings.workload
        self._is_built_in = workload is None and self.name in registry.TASKS
        if workload is not None:
            self.name, self._import_workload = name_of(workload), lambda: workload
        elif self._is_built_in:
            self._dataset = self._open_dataset(registry.task_for(self.name, settings.rules))
            self._import_workload = lambda: workloads.named_class(self.name, settings.framework)
        elif match := WORKLOAD_FILE.fullmatch(self.name):
            self._use_file(Path(os.path.expanduser(match[1])), match[2])
        else:
            self._use_entry_point()

    @property
    def jax_memory_fraction(self) -> float:
        return (self._dataset.task if self._dataset else Task).jax_memory_fraction

    @property
    def expands_cuda_segments(self) -> bool:
        return self._dataset is not None and self._dataset.task.expands_cuda_segments

    def load(self) -> LoadedWorkload:
        """Imports the workload's class, and returns an instance with its data attached."""
        unofficial = []
        if self._overrides:
            changes = (k if k == "tiny" and v else f"{k}={v}" for k, v in self._overrides.items())
            unofficial.append(f"--workload_config sets {', '.join(changes)}")
        if self.name in registry.TASKS and not self._is_built_in:
            origin = self.file or "defined in Python"
            unofficial.append(f"the workload is {origin}, not the built-in {self.name}")
        workload: spec.Workload
        with user_code.as_usage_error(f"Loading the workload {self._settings.workload}"):
            workload_class = self._workload_class
            if issubclass(workload_class, Workload):
                dataset = self.dataset()
                workload = workload_class(dataset.task, self.inputs)
                workload.use_dataset(dataset)
                unofficial += dataset.unofficial
            else:
                workload = legacy_workload.build(workload_class, self._settings, self._overrides)
        base = rules.load(self._settings.rules).base_of(self.name)
        names = dict.fromkeys([self.name, base, getattr(workload, "batch_size_name", "mnist")])
        default_batch_size = None
        if isinstance(workload, CustomWorkload):
            # A submission's size for a built-in workload was not meant for this one.
            names = dict.fromkeys({self.name} - registry.TASKS.keys())
            default_batch_size = workload.task.batch_size
            unofficial += workload.unofficial_reasons()
            self._warn_of_defaults(workload.definition)
        return LoadedWorkload(
            workload=workload,
            batch_size_names=list(names),
            default_batch_size=default_batch_size,
            unofficial=unofficial,
            input_facts=self._dataset.facts if self._dataset else {},
            data_identity=self._dataset.identity() if self._dataset else {},
            settings=_defining_settings(workload),
        )

    def dataset(self) -> Dataset:
        """Returns the data without the model. Only a user's workload is imported for that."""
        if self._dataset is None:
            with user_code.as_usage_error(f"Loading the workload {self._settings.workload}"):
                if not issubclass(workload_class := self._workload_class, Workload):
                    raise UsageError(
                        f"{workload_class.__name__} has no task, and so reads its data itself."
                    )
                self._dataset = self._open_dataset(workload_class.task)
        return self._dataset

    def _use_file(self, path: Path, class_name: str | None) -> None:
        user_code.imported_packages(path, "--workload")
        self.name = name_of(self._settings.workload)
        self.file = path
        self._import_workload = lambda: self._workload_in(user_code.import_file(path), class_name)

    def _use_entry_point(self) -> None:
        installed = installed_workloads()
        entry_point = installed.get(f"{self.name}.{self._settings.framework}") or installed.get(
            self.name
        )
        if entry_point is None:
            known_names = [*registry.TASKS, *map(without_framework, installed)]
            if self.name in known_names:
                raise UsageError(f"{self.name} is not installed for {self._settings.framework}.")
            hint = did_you_mean(self.name.lower(), known_names)
            raise UsageError(
                f"There is no workload {self.name!r}.{hint} `algoperf list` shows all of them; "
                "one of your own is given as path/to/file.py."
            )
        self._import_workload = lambda: self._workload_in(
            importlib.import_module(entry_point.module), entry_point.attr
        )

    def _workload_in(self, module: ModuleType, variable: str | None) -> WorkloadObject:
        """Returns the module's workload of that name, or else its only one for this framework."""
        framework = self._settings.framework
        candidates = {
            name: value
            for name, value in vars(module).items()
            if is_workload_object(value) and name == (variable or name)
            if isinstance(value, WorkloadDefinition)
            or _is_own_class(value, module, variable, framework)
        }
        # An abstract class counts only if there is no other. Building it then says what it lacks.
        concrete = {name: v for name, v in candidates.items() if not inspect.isabstract(v)}
        candidates = concrete or candidates
        if len(set(candidates.values())) > 1:
            candidates = {
                name: value
                for name, value in candidates.items()
                if not isinstance(value, WorkloadDefinition) or value.framework() == framework
            }
        if len(set(candidates.values())) == 1:
            return next(iter(candidates.values()))
        if candidates:
            raise UsageError(
                f"{module.__file__} defines several workloads ({', '.join(candidates)}). "
                f"Name one, as in --workload={module.__file__}:{next(iter(candidates))}."
            )
        raise UsageError(
            f"{module.__file__} defines no {framework} workload {variable or 'at its top level'}. "
            "It needs `workload = algoperf.make_workload(...)` or a workload's class; see "
            "docs/writing-a-workload.md."
        )

    @functools.cached_property
    def _workload_class(self) -> type[spec.Workload]:
        """Imports the workload, and returns its class for this run's framework."""
        with global_generators.untouched():
            # So a file's `random_split` gives the same data in every launch and on every rank.
            global_generators.seed(range(global_generators.COUNT))
            workload, settings = self._import_workload(), self._settings
        if not isinstance(workload, WorkloadDefinition):
            framework = getattr(workload, "framework", settings.framework)
            if framework != settings.framework:
                raise UsageError(f"{self.name} is written for {framework}. Pass that framework.")
            return workload
        return workload.workload_class(settings.framework, settings.max_global_steps)

    def _warn_of_defaults(self, definition: WorkloadDefinition) -> None:
        """Warns if a workload from `make_workload` gets a name or a step hint by default."""
        if definition.name != self.name and self.file:
            logging.warning(
                'The results of %s are filed as %s. To change that, spell out name="%s" in the '
                "file's call of make_workload.",
                *(definition.name, self.name, definition.name),
            )
        has_steps = self._settings.max_global_steps or "step_hint" in self._overrides
        if not (definition.has_step_hint or has_steps):
            logging.warning(
                "%s has no step_hint, so algorithms plan for %d steps. Give one, or pass "
                "--max_global_steps.",
                *(self.name, definition.task.step_hint),
            )

    def _open_dataset(self, task: Task) -> Dataset:
        """Opens a task's data, real or fake, after applying --workload_config to the task."""
        settings = self._settings
        if settings.fake_data and (eval_examples := self._eval_examples):
            task = replace(
                task,
                num_validation_examples=eval_examples,
                num_eval_train_examples=eval_examples,
                num_test_examples=task.num_test_examples and eval_examples,
            )
        options = data_options(settings, self.inputs)
        options = replace(options, fake=settings.fake_data, need_test=not settings.validation_only)
        options = replace(options, tokenizer_path=settings.librispeech_tokenizer_vocab_path or None)
        try:
            return open_dataset(overrides.with_overrides(task, self._overrides), options)
        except MemoryError as error:
            raise UsageError(
                f"The data of {self.name} does not fit in memory ({error}). Check the numbers of "
                "examples in --workload_config."
            ) from None


def _is_own_class(cls: type, module: ModuleType, variable: str | None, framework: str) -> bool:
    """Tells whether a class is for this framework, and is named or else defined in the module."""
    is_own = bool(variable) or cls.__module__ == module.__name__
    return is_own and getattr(cls, "framework", framework) == framework


def _defining_settings(workload: spec.Workload) -> dict[str, Any]:
    """Returns the workload's settings that must be the same for a trial to resume."""
    if not isinstance(workload, Workload):  # Its other attributes may be paths or ranks.
        attributes = legacy_workload.plain_settings(workload)
        return {k: v for k, v in attributes.items() if k in legacy_workload.NEEDED_SETTINGS}
    settings = json.loads(json.dumps(workload.task.settings(), default=lambda _: None))
    if isinstance(workload, CustomWorkload):
        settings |= workload.identity()
    return {name: value for name, value in settings.items() if name != "eval_batch_size"}
