"""Finds the name under which a workload's results are filed, without running any of its code."""

import ast
import inspect
import os
import re
from pathlib import Path
from typing import TypeAlias

from algoperf import spec
from algoperf.errors import UsageError
from algoperf.workloads.custom.definition import NAME, WorkloadDefinition

WorkloadObject: TypeAlias = WorkloadDefinition | type[spec.Workload]

WORKLOAD_FILE = re.compile(r"(.*\.py|.*/[^:]*)(?::(\w+))?")  # A path, then perhaps :ClassName.

_FRAMEWORK_SUFFIX = re.compile(r"[._](pytorch|jax)$")
_MAX_FILE_BYTES = 8 << 20


def without_framework(name: str) -> str:
    """Returns a name without an ending such as `_jax` or `.pytorch`."""
    return _FRAMEWORK_SUFFIX.sub("", name)


def is_workload_object(value: object) -> bool:
    is_class = inspect.isclass(value) and issubclass(value, spec.Workload)
    return is_class or isinstance(value, WorkloadDefinition)


def name_of(workload: str | WorkloadObject) -> str:
    """Returns the name under which the results of a --workload, or of an object, are filed.

    A file has the name that it spells out in a call of `make_workload`, or else its own.
    """
    if not isinstance(workload, str):
        if not is_workload_object(workload):
            raise UsageError(
                f"The workload is a {type(workload).__name__}, but must be a name, the path of a "
                "file, a workload's class, or the result of algoperf.make_workload."
            )
        return workload.name if isinstance(workload, WorkloadDefinition) else workload.__name__
    if not (match := WORKLOAD_FILE.fullmatch(workload)):
        return workload
    path = Path(os.path.expanduser(match[1]))
    is_generic_name = path.stem in ("workload", "pytorch", "jax")
    file_name = without_framework(path.absolute().parent.name if is_generic_name else path.stem)
    return _declared_name(path, match[2]) or file_name


def _declared_name(path: Path, variable: str | None) -> str | None:
    """Returns the one name that a file gives to `make_workload` as text or a constant, if any."""
    try:
        with path.open("rb") as file:
            tree = ast.parse(file.read(_MAX_FILE_BYTES))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None  # Loading the file says what is wrong with it.
    values = {
        ast.unparse(target): statement.value
        for statement in tree.body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
    }
    if variable and variable not in values:
        return None
    arguments = (
        values.get(keyword.value.id) if isinstance(keyword.value, ast.Name) else keyword.value
        for call in ast.walk(values[variable] if variable else tree)
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("make_workload")
        for keyword in call.keywords
        if keyword.arg == "name"
    )
    names = {node.value if isinstance(node, ast.Constant) else None for node in arguments}
    name = names.pop() if len(names) == 1 else None
    return name if isinstance(name, str) and NAME.fullmatch(name) else None
