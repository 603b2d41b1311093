"""Watches the places that no checkpoint holds, so that a submission that changes one is warned."""

import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

from algoperf.backends.serialization import handlers
from algoperf.runner.loading import user_code

_MAX_ITEMS, _MAX_DEPTH = 100, 3
_GENERATOR_STATES: dict[str, Callable[[Any], object]] = {
    "random.Random": lambda generator: hash(generator.getstate()),
    "numpy.Generator": lambda generator: str(generator.bit_generator.state),
    "numpy.RandomState": lambda generator: str(generator.get_state()),
    "torch.Generator": lambda generator: generator.get_state().numpy().tobytes(),
}


def snapshot_globals(workload: object) -> dict[str, Any]:
    """Returns a version of each of the user's globals, and of each attribute of the workload.

    The attributes of the user's classes count as globals. The keys are descriptions for a warning,
    and a version changes whenever the value does.
    """
    owners = [("the workload's attribute ", workload)]
    for module in user_code.users_modules():
        owners.append(("its global ", module))
        for name, value in list(vars(module).items()):
            if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
                owners.append((f"its class attribute {name}.", value))
    return {
        f"{description}{name}": _version_of(value, 0)
        for description, owner in owners
        for name, value in list(vars(owner).items())
        if not name.startswith("_" if owner is workload else "__")
    }


def _version_of(value: Any, depth: int) -> Any:
    """Returns a token that changes when a number, an array or a container of those does.

    It also follows a random generator, an optimizer, and an object of one of the user's classes.
    It looks at types without asking the value, since asking a lazy proxy can import a library.
    """
    cls = type(value)
    if issubclass(cls, int | float):
        return repr(value)
    if any("__array__" in vars(base) for base in cls.__mro__):
        return id(value), getattr(value, "_version", None)  # PyTorch counts changes in place.
    if issubclass(cls, list | dict | set) and depth < _MAX_DEPTH:
        items = itertools.islice(dict.values(value) if issubclass(cls, dict) else value, _MAX_ITEMS)
        return len(value), [_version_of(item, depth + 1) for item in items]
    module = str(cls.__module__)
    if read_state := _GENERATOR_STATES.get(f"{module.partition('.')[0]}.{cls.__name__}"):
        return read_state(value)
    if isinstance(cls.__getattribute__, types.FunctionType):
        return None  # It is a proxy, of which even the attributes cannot be read without asking.
    is_optimizer = any("state_dict" in vars(base) for base in cls.__mro__)
    if is_optimizer or user_code.is_users_module(sys.modules.get(module)):
        return _version_of(handlers.attributes(value), depth) if depth < _MAX_DEPTH else None
    return None
