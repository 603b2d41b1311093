"""Saves an object through its own `state_dict()`, for when its attributes cannot all be saved.

This comes second, because the protocol can be inexact: it may leave out attributes, cast the
state to the parameters' type, and part tensors that shared their memory.
"""

from collections.abc import Callable
from typing import Any

from algoperf.backends.serialization import handlers
from algoperf.backends.serialization.handlers import Parts, StateMismatchError, TypeHandler

_KEY = "state_dict()"


def has_state_dict(value: Any) -> bool:
    """Returns whether an object or a class has both methods of the protocol."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def handler(has_libraries: Callable[[], bool]) -> TypeHandler:
    """Returns the handler. `has_libraries` says whether the state has a library's optimizer."""

    def fill(value: Any, state: Parts) -> None:
        saved = state.pop(_KEY)
        if has_libraries():
            _require_same_pickles(value.state_dict(), saved)
        value.load_state_dict(saved)
        handlers.set_attributes(value, state)

    return TypeHandler(
        name="state_dict",
        covers=has_state_dict,
        reuse=handlers.reuse_unchanged,
        state=lambda value: {_KEY: value.state_dict()},
        optional_state=_numbers_and_arrays,
        fill=fill,
    )


def _numbers_and_arrays(value: Any) -> Parts:
    """Returns the attributes that a `state_dict()` is apt to leave out, such as a step count."""
    return {
        name: member
        for name, member in handlers.attributes(value).items()
        if isinstance(member, int | float) or hasattr(type(member), "__array__")
    }


def _require_same_pickles(fresh: Any, saved: Any) -> None:
    """Refuses a saved state that differs from the fresh one where that has a pickle.

    The owner would load the pickle, as HeavyBall does, and so run code from the checkpoint.
    """
    if isinstance(fresh, dict):
        for key in fresh.keys() & (saved.keys() if isinstance(saved, dict) else ()):
            _require_same_pickles(fresh[key], saved[key])
    is_pickle = isinstance(fresh, bytes) and fresh.startswith(b"\x80") and fresh.endswith(b".")
    if is_pickle and not (isinstance(saved, bytes) and saved == fresh):
        raise StateMismatchError("it has a pickle, which could run code when it is loaded")
