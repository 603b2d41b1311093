"""What can be told of a submission without taking a step."""

import ast
import inspect
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from algoperf import algorithms, rules, spec
from algoperf.compat.source_scan import SourceScan, scan_sources
from algoperf.diagnose.check.findings import Finding
from algoperf.errors import UsageError, did_you_mean
from algoperf.runner.loading.submission import Submission, ask_batch_size

_CALLED_BY_POSITION = ("get_batch_size", "init_optimizer_state", "data_selection")
_CALLED_BY_KEYWORD = ("update_params", "prepare_for_eval")
_DEVICE_COUNT = 8


def framework_of(submission: Path) -> str | None:
    """None unless it is plainly for JAX. A PyTorch submission may borrow a schedule from optax."""
    found = scan_sources(submission)
    is_jax = any(word in name for name in found.all_of("imports") for word in ("jax", "optax"))
    return "jax" if is_jax and not found.uses("torch") else None


def search_space_of(submission: Path) -> Path | None:
    beside = (folder / algorithms.SPACE for folder in submission.absolute().parents[:2])
    return next(filter(os.path.isfile, beside), None)


def private_members(found: SourceScan) -> Iterator[Finding]:
    for source in found.sources:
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
                    instead = f"workload.{public}" if hasattr(spec.Workload, public) else None
                    yield Finding(
                        "error",
                        "private_member",
                        f"{source.path.name}, line {node.lineno}, uses workload.{name}, which is "
                        "private. The rules forbid that, and it differs between harnesses.",
                        f"Use {instead or 'the public members that docs/submissions.md lists'}.",
                    )


def absent_hyperparameters(found: SourceScan, given: Collection[str]) -> Iterator[Finding]:
    """Also those that only a late step would read. A name in quotes is taken for a `hasattr`."""
    dotted = (name.partition(".") for name in sorted(found.all_of("dotted")))
    for name in (name for owner, _, name in dotted if owner == "hyperparameters"):
        if name not in {*given, *found.all_of("texts"), *dir(tuple)} and name[0] != "_":
            problem = f"The submission has hyperparameters.{name}, which the search space lacks."
            fix = f"Add it there, or read it with getattr and a default.{did_you_mean(name, given)}"
            yield Finding("warning", "missing_hyperparameter", problem, fix)


def signatures(submission: Submission) -> Iterator[Finding]:
    for name in (*_CALLED_BY_POSITION, *_CALLED_BY_KEYWORD):
        if (function := getattr(submission, name)) is None:
            continue
        given = [n for n in inspect.signature(getattr(spec, name)).parameters if n != "train_state"]
        given += ["train_state"] * (name == "update_params" and submission.takes_train_state)
        try:
            if name in _CALLED_BY_KEYWORD:
                inspect.signature(function).bind(**dict.fromkeys(given))
            else:
                inspect.signature(function).bind(*given)
        except TypeError as error:
            how = "by keyword" if name in _CALLED_BY_KEYWORD else "in this order"
            problem = f"{name}() cannot be called as the harness calls it: {error}."
            yield Finding("error", "signature", problem, f"Take, {how}: {', '.join(given)}.")


def batch_sizes(submission: Submission, version: str) -> Iterator[Finding]:
    for name in rules.load(version).base_workloads:
        try:
            size = ask_batch_size(submission.get_batch_size, [name])
        except UsageError as error:
            if "has no answer" in str(error):
                problem = "get_batch_size has no answer, so the submission cannot score there."
                yield Finding("warning", "batch_size", problem, "Return one for each.", (name,))
            else:
                fix = "Return a whole number, or raise ValueError for a name that you do not know."
                yield Finding("error", "batch_size", str(error), fix, (name,))
            continue
        if size % _DEVICE_COUNT:
            problem = f"The batch size {size} does not divide among the benchmark's 8 devices."
            fix = f"Use {size + -size % _DEVICE_COUNT}."
            yield Finding("error", "batch_size", problem, fix, (name,))
