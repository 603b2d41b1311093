"""Finds a submission, loads it, and asks it for its batch sizes."""

import difflib
import inspect
import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from absl import logging

from algoperf import algorithms, spec
from algoperf.backends import FRAMEWORKS
from algoperf.errors import UsageError, did_you_mean
from algoperf.runner.loading import user_code
from algoperf.runner.settings import Settings
from algoperf.training.common import Wrapped

_REQUIRED = ("get_batch_size", "init_optimizer_state", "data_selection", "update_params")
_OPTIONAL = ("get_eval_batch_size", "prepare_for_eval")
FUNCTION_NAMES = (*_REQUIRED, *_OPTIONAL)


def resolve_built_in_path(path: Path) -> Path:
    """Returns the path, or the installed copy if it is a missing path under `algorithms/`.

    So the paths of the built-in algorithms also work outside a checkout.
    """
    if not os.path.exists(path) and path.parts[:1] == ("algorithms",):
        installed = algorithms.ROOT.joinpath(*path.parts[1:])
        return installed if os.path.exists(installed) else path
    return path


def submission_file(path: Path) -> Path:
    """Returns the submission.py in a folder that has one, and any other path as it is."""
    return path / "submission.py" if os.path.isfile(path / "submission.py") else path


def search_space_of(submission: Path) -> Path | None:
    """Returns the search space file beside the submission or in the folder above, or None."""
    candidates = (folder / algorithms.SPACE for folder in submission.absolute().parents[:2])
    return next(filter(os.path.isfile, candidates), None)


def frameworks_of(path: Path) -> list[str]:
    """Returns the frameworks whose packages a submission's file imports."""
    imported = user_code.imported_packages(path, "--submission_path")
    return [name for name, packages in FRAMEWORKS.items() if imported & set(packages)]


def find_submission(settings: Settings) -> Path:
    """Returns the file that --submission_path names, after the checks that need no framework."""
    name_or_path = settings.submission_path
    if algorithm := algorithms.BUILT_IN.get(name_or_path):
        return algorithm.submission_path(settings.tuning_ruleset, settings.framework)
    path = submission_file(resolve_built_in_path(Path(os.path.expanduser(name_or_path))))
    if name_or_path.isidentifier() and not os.path.exists(path):
        hint = (
            did_you_mean(name_or_path, algorithms.BUILT_IN)
            or " `algoperf list` shows the built-in ones."
        )
        raise UsageError(
            f"--submission_path={name_or_path} is neither a file nor a built-in algorithm.{hint}"
        )
    frameworks = frameworks_of(path)
    if frameworks and settings.framework not in frameworks:
        # A PyTorch submission may borrow a schedule from optax, but then it imports torch too.
        raise UsageError(
            f"{path} is written for {frameworks[0]}, but --framework is {settings.framework}. "
            f"Pass --framework={frameworks[0]}, or another submission."
        )
    return path


@dataclass(frozen=True, kw_only=True)
class Submission:
    """Holds the functions that a submission defines. The two optional ones may be None."""

    get_batch_size: Callable[[str], Any]
    get_eval_batch_size: Callable[[str], Any] | None
    init_optimizer_state: spec.InitOptimizerFn
    data_selection: spec.DataSelectionFn
    update_params: spec.UpdateParamsFn
    prepare_for_eval: spec.PrepareForEvalFn | None

    @classmethod
    def load(cls, path: Path) -> "Submission":
        """Imports a submission's file, which defines the functions or calls `wrap` to make them."""
        with user_code.as_usage_error(f"Importing {path}"):
            module = user_code.import_file(path)
        wrapped = getattr(module, "submission", None)
        functions = (vars(wrapped) if isinstance(wrapped, Wrapped) else {}) | vars(module)
        _check_functions(functions, path)
        return cls(**{name: functions.get(name) for name in FUNCTION_NAMES})  # type: ignore[arg-type]

    @property
    def takes_train_state(self) -> bool:
        return "train_state" in inspect.signature(self.update_params).parameters


def _check_functions(members: dict[str, Any], path: Path) -> None:
    """Refuses a submission that lacks a function, and warns of a misspelt optional one."""
    function_names = [name for name, value in members.items() if callable(value)]
    wrapped_names = [name for name, value in members.items() if isinstance(value, Wrapped)]
    if wrapped_names and "submission" not in wrapped_names:
        raise UsageError(
            f"{path} calls the result of wrap() {wrapped_names[0]}. Name it submission."
        )
    # An export keeps the function that it wraps under the same name, with a leading underscore.
    other_names = {name for name in function_names if name.strip("_") not in FUNCTION_NAMES}
    for name in _REQUIRED:
        if name not in function_names:
            hint = did_you_mean(name, other_names).replace("mean", "mean to give that name to")
            raise UsageError(
                f"{path} does not define {name}().{hint} "
                "algorithms/template/submission.py shows the functions of a submission."
            )
    for name in (name for name in _OPTIONAL if name not in function_names):
        for similar_name in difflib.get_close_matches(name, other_names, n=1, cutoff=0.8):
            logging.warning(
                "%s defines %s(), but the harness looks for %s().", path, similar_name, name
            )


def ask_batch_size(
    function: Callable[[str], Any], names: Sequence[str], default: int | None = None
) -> int:
    """Returns the submission's batch size for the first name that it knows, or else `default`."""
    function_name = getattr(function, "__name__", "get_batch_size")
    for name in names:
        with user_code.as_usage_error(f"{function_name}({name!r})"):
            try:
                size = function(name)
            except (ValueError, KeyError):
                continue
        if size is None:
            continue
        if name != names[0]:
            message = "The submission's %s has no size for %s, so its size for %s is used."
            logging.info(message, function_name, names[0], name)
        if isinstance(size, bool) or not hasattr(size, "__index__") or operator.index(size) < 1:
            raise UsageError(
                f"{function_name}({name!r}) gave {size!r}, not a whole number above 0."
            )
        return operator.index(size)
    if default:
        return default
    raise UsageError(
        f"The submission's {function_name} has no answer for {' or '.join(map(repr, names))}. "
        "Add one there, or pass --global_batch_size or --eval_batch_size."
    )


def check_divisible(label: str, size: int, devices: int) -> None:
    """Refuses a batch size that the devices cannot share equally, and suggests the nearest."""
    if size % devices:
        lower_size = size // devices * devices
        choices = f"{lower_size} or {lower_size + devices}" if lower_size else str(devices)
        raise UsageError(f"{label} {size} does not divide among {devices} devices; use {choices}.")
