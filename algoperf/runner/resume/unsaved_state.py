"""Numbers that a submission keeps where no checkpoint looks, so that it can be told."""

import itertools
import sys
from typing import Any

from algoperf.runner.loading import user_code

_MAX_ITEMS, _MAX_DEPTH = 100, 3


def outside_state(workload: object) -> dict[str, Any]:
    """By name in words, something that changes when the value does."""
    places = [("the workload's attribute ", workload)]
    for module in filter(user_code.is_users, list(sys.modules.values())):
        places.append(("its global ", module))
        for name, value in list(vars(module).items()):
            if isinstance(value, type) and value.__module__ == module.__name__:
                places.append((f"its class attribute {name}.", value))
    return {
        f"{words}{name}": _mark(value, 0)
        for words, place in places
        for name, value in list(vars(place).items())
        if not name.startswith("_" if place is workload else "__")
    }


def _mark(value: Any, depth: int) -> Any:
    if isinstance(value, int | float):
        return repr(value)
    if hasattr(type(value), "__array__"):
        return id(value), getattr(value, "_version", None)  # PyTorch counts changes in place.
    if isinstance(value, list | dict | set) and depth < _MAX_DEPTH:
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
        return len(value), [_mark(item, depth + 1) for item in items]
    return None
