"""Checks a submission without training it, from its source code and its functions' signatures."""

import ast
import inspect
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from algoperf import rules, spec
from algoperf.compat.source_scan import SourceScan, scan_sources
from algoperf.diagnose.check.findings import Finding
from algoperf.errors import UsageError, did_you_mean
from algoperf.runner.loading import user_code
from algoperf.runner.loading.submission import FUNCTION_NAMES, Submission, ask_batch_size

_CALLED_BY_POSITION = ("get_batch_size", "init_optimizer_state", "data_selection")
_CALLED_BY_KEYWORD = ("update_params", "prepare_for_eval")
_DEVICE_COUNT = 8  # A batch has to divide among this many devices.


def framework_of(submission: Path) -> str | None:
    """Returns "jax" if the submission imports JAX or optax and does not use torch, and else None.

    A submission that uses both is taken for PyTorch, since it may borrow a schedule from optax.
    """
    scan = scan_sources(submission)
    is_jax = any(word in name for name in scan.union_of("imports") for word in ("jax", "optax"))
    return "jax" if is_jax and not scan.uses("torch") else None


def functions_of(path: Path) -> dict[str, Any]:
    """Returns which of the API's functions a submission has, and which of them `wrap` made."""
    submission = Submission.load(path)
    names = [name for name in FUNCTION_NAMES if getattr(submission, name)]
    return {
        "names": names,
        "from_wrap": [name for name in names if name not in vars(user_code.import_file(path))],
        "takes_train_state": submission.takes_train_state,
    }


def private_members(scan: SourceScan) -> Iterator[Finding]:
    """Yields an error for each use of a private attribute of the workload."""
    for source in scan.sources:
        for node in ast.walk(source.tree):
            match node:
                case (
                    ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name)
                    | ast.Call(
                        func=ast.Name(id="getattr"),
                        args=[ast.Name(id=owner), ast.Constant(value=str(name)), *_],
                    )
                ) if owner.endswith("workload") and name.startswith("_") and name[:2] != "__":
                    public = name[1:].replace("param_types", "model_params_types")
                    replacement = "the public members that docs/submissions.md lists"
                    if hasattr(spec.Workload, public):
                        replacement = f"workload.{public}"
                    yield Finding(
                        "error",
                        "private_member",
                        f"{source.path.name}, line {node.lineno}, uses workload.{name}, which is "
                        "private. The rules forbid that, and it may not exist in another harness.",
                        f"Use {replacement}.",
                    )


def absent_hyperparameters(scan: SourceScan, available: Collection[str]) -> Iterator[Finding]:
    """Yields a warning for each `hyperparameters.name` in the source that the search space lacks.

    This also finds names that only a late step would read. A name that appears in quotes too is
    accepted, since the code probably guards it with `hasattr`.
    """
    dotted = (name.partition(".") for name in sorted(scan.union_of("dotted")))
    for name in (name for owner, _, name in dotted if owner == "hyperparameters"):
        if name not in {*available, *scan.union_of("texts"), *dir(tuple)} and name[0] != "_":
            problem = f"The submission uses hyperparameters.{name}, which the search space lacks."
            fix = "Add it to the search space, or read it with getattr and a default."
            fix += did_you_mean(name, available)
            yield Finding("warning", "missing_hyperparameter", problem, fix)


def signatures(submission: Submission) -> Iterator[Finding]:
    """Yields an error for each function that cannot take the arguments that the harness passes."""
    for name in (*_CALLED_BY_POSITION, *_CALLED_BY_KEYWORD):
        if (function := getattr(submission, name)) is None:
            continue
        specified = inspect.signature(getattr(spec, name)).parameters
        parameters = [parameter for parameter in specified if parameter != "train_state"]
        if name == "update_params" and submission.takes_train_state:
            parameters.append("train_state")
        try:
            if name in _CALLED_BY_KEYWORD:
                inspect.signature(function).bind(**dict.fromkeys(parameters))
            else:
                inspect.signature(function).bind(*parameters)
        except TypeError as error:
            convention = "by keyword" if name in _CALLED_BY_KEYWORD else "in this order"
            problem = f"{name}() cannot be called as the harness calls it: {error}."
            fix = f"Have it accept these arguments {convention}: {', '.join(parameters)}."
            yield Finding("error", "signature", problem, fix)


def batch_sizes(submission: Submission, version: str) -> Iterator[Finding]:
    """Yields a finding for each workload of the rules whose batch size is missing or unusable."""
    for name in rules.load(version).base_workloads:
        try:
            size = ask_batch_size(submission.get_batch_size, [name])
        except UsageError as error:
            if "has no answer" in str(error):
                problem = (
                    "get_batch_size has no answer for these workloads, so the submission cannot "
                    "be scored on them."
                )
                fix = "Return a batch size for every workload of the benchmark."
                yield Finding("warning", "batch_size", problem, fix, (name,))
            else:
                fix = (
                    "Return a whole number, or raise ValueError for a workload that you do not "
                    "support."
                )
                yield Finding("error", "batch_size", str(error), fix, (name,))
            continue
        if size % _DEVICE_COUNT:
            problem = f"The batch size {size} does not divide among the benchmark's 8 devices."
            fix = f"Use a multiple of 8, such as {size + -size % _DEVICE_COUNT}."
            yield Finding("error", "batch_size", problem, fix, (name,))
