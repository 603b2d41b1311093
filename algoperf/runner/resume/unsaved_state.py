"""Watches the places that no checkpoint holds, so that a submission that changes one is warned."""

import itertools
import sys
from typing import Any

from algoperf.runner.loading import user_code

_MAX_ITEMS, _MAX_DEPTH = 100, 3


def snapshot_globals(workload: object) -> dict[str, Any]:
    """Returns a version of each of the user's globals, and of each attribute of the workload.

    The attributes of the user's classes count as globals. The keys are descriptions for a warning,
    and a version changes whenever the value does.
    """
    owners = [("the workload's attribute ", workload)]
    for module in filter(user_code.is_users_module, list(sys.modules.values())):
        owners.append(("its global ", module))
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and value.__module__ == module.__name__:
                owners.append((f"its class attribute {name}.", value))
    return {
        f"{description}{name}": _version_of(value, 0)
        for description, owner in owners
        for name, value in list(vars(owner).items())
        if not name.startswith("_" if owner is workload else "__")
    }


def _version_of(value: Any, depth: int) -> Any:
    """Returns a token that changes when a number, an array or a container of those does."""
    if isinstance(value, int | float):
        return repr(value)
    if hasattr(type(value), "__array__"):
        return id(value), getattr(value, "_version", None)  # PyTorch counts changes in place.
    if isinstance(value, list | dict | set) and depth < _MAX_DEPTH:
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
        return len(value), [_version_of(item, depth + 1) for item in items]
    return None
