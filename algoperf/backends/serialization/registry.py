"""Keeps track of the objects, classes and functions that a checkpoint can name but not hold."""

import collections
import dataclasses
import enum
import io
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from algoperf.backends.serialization import addresses, arrays, handlers, state_dicts, stored_names
from algoperf.backends.serialization.handlers import StateMismatchError, TypeHandler
from algoperf.backends.serialization.model import ModelSaver

_PLAIN_CLASSES = (
    *(dict, list, set, tuple, int, float, str, bool, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
)
_STATELESS_PACKAGES = ("logging", "absl", "typing")
_MAX_CAPTURE_DEPTH = 24


def is_from(value: Any, packages: tuple[str, ...]) -> bool:
    """Returns whether a class or a function was defined in one of these packages."""
    return f"{getattr(value, '__module__', '')}.".startswith(tuple(f"{p}." for p in packages))


class ObjectRegistry:
    """Knows the objects of a fresh state, and chooses the handler for each value.

    Args:
        model: The saver of the trial's model.
        externals: Objects that the harness supplies, such as the workload. A checkpoint refers to
            them by name.
        is_users: Returns whether a module is the user's own code, and not a library's.

    Attributes:
        fresh: The objects of the fresh state, by the path at which each was first met.
        fresh_values: The plain values of the fresh state, by path.
        attribute_names: The attributes that each fresh object had, to see which were deleted.
        by_state_dict: The handler for an object whose attributes cannot all be saved.
        all_handlers: Every handler that a checkpoint may name.
    """

    def __init__(
        self,
        model: ModelSaver,
        externals: Mapping[str, Any],
        is_users: Callable[[types.ModuleType | None], bool],
    ) -> None:
        self.model = model
        self.fresh: dict[str, Any] = {}
        self.fresh_values: dict[str, Any] = {}
        self._externals = externals
        self._is_users = is_users
        self._classes: dict[tuple[str, ...], type] = {}
        self.attribute_names: dict[str, set[str]] = {}
        self._code: dict[str, types.FunctionType] = {}
        self._functions_seen: set[int] = set()
        self._late_function = handlers.late_function_handler(self.function_for, self._key_if_known)
        self._optimizer_libraries: set[str] = set()
        self._handlers = (  # They are tried in this order.
            addresses.HANDLER,
            *model.handlers,
            *handlers.HANDLERS,
            *arrays.HANDLERS,
            handlers.closure_handler(self._is_users_own),
            handlers.object_handler(self._has_attributes, model.attributes),
        )
        self.by_state_dict = state_dicts.handler(lambda: bool(self._optimizer_libraries))
        special_handlers = self._late_function, arrays.LATE_VIEW, self.by_state_dict
        self.all_handlers = (*self._handlers, *special_handlers)
        for value in externals.values():
            self.register_class(type(value))

    def externals(self) -> dict[str, Any]:
        """Returns the objects that a checkpoint names: the harness's, and the model's."""
        return {**self._externals, **self.model.externals()}

    def handler_for(self, value: Any, *, is_fresh: bool) -> TypeHandler | None:
        """Returns the handler for a value, or None if it can only be referred to."""
        if not is_fresh and self._late_function.covers(value):
            return None if self.find(self.name_of(value)) is value else self._late_function
        if not is_fresh and arrays.LATE_VIEW.covers(value):
            return arrays.LATE_VIEW
        return next((handler for handler in self._handlers if handler.covers(value)), None)

    def register_code(self, value: Any, depth: int = 0) -> None:
        """Records a fresh function, and the functions and classes that it has captured."""
        if id(value) in self._functions_seen or depth > _MAX_CAPTURE_DEPTH:
            return
        children: Iterable[Any] = ()
        if isinstance(value, types.FunctionType):
            self._functions_seen.add(id(value))
            self._code.setdefault(_code_key(value), value)
            children = [c.cell_contents for c in value.__closure__ or () if handlers.is_filled(c)]
        elif isinstance(value, dict | list) or type(value) is tuple:
            children = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            self.register_class(type(value))
            children = tuple.__iter__(value)
        elif isinstance(value, type):
            self.register_class(value)
        for item in children:
            self.register_code(item, depth + 1)

    def function_for(self, key: str) -> types.FunctionType:
        """Returns the registered function that a checkpoint names as "file:line:qualified name".

        A new release may move our own functions to other lines. So for those, and for a user's,
        the line matters only if several functions share the file's name and the qualified name.
        A library's function that has moved may also have changed, so it is refused.
        """
        if key in self._code:
            return self._code[key]
        file, _, name = key.rsplit(":", 2)
        namesakes = [
            function
            for known_key, function in self._code.items()
            if known_key.rsplit(":", 2)[::2] == [file, name]
        ]
        if len(namesakes) == 1:
            (function,) = namesakes
            if is_from(function, ("algoperf",)) or self._is_users_own(function):
                return function
        raise StateMismatchError(
            f"it holds the function {name} of {file}, which init_optimizer_state no longer makes "
            "at the same line"
        )

    def _key_if_known(self, value: Any) -> str | None:
        """Returns the key of the registered function that has this value's code, or None."""
        original = (
            self._code.get(key := _code_key(value)) if type(value) is types.FunctionType else None
        )
        return key if original and original.__code__ is value.__code__ else None

    def is_stateless(self, value: Any) -> bool:
        """Returns whether the value, such as a function, has no state that training changes."""
        return (
            callable(value)
            or isinstance(value, types.ModuleType | weakref.ref)
            or type(value) is object
            or self._is_from_stateless_package(value)
        )

    def is_renewable(self, value: Any) -> bool:
        """Returns whether a fresh value can stand in for this one, as for a lock or a log file."""
        if isinstance(value, io.IOBase):
            return value.closed or not value.readable()
        holds_data = isinstance(value, threading.local)
        return is_from(type(value), ("_thread", "threading")) and not holds_data

    def register_class(self, cls: type) -> None:
        """Records a class of the fresh state, and any library that makes it an optimizer."""
        self._classes.setdefault(_without_package(self.name_of(cls)), cls)
        if state_dicts.has_state_dict(cls):
            bases = (base for base in cls.__mro__ if not self._is_users_own(base))
            packages = {base.__module__.partition(".")[0] for base in bases}
            others = {"algoperf", *self.model.packages, *sys.stdlib_module_names}
            self._optimizer_libraries |= packages - others

    def captured_data(self, value: Any) -> list[types.CellType]:
        """Returns the variables with data in them that an optimizer library's closure captured."""
        is_closure = type(value) is types.FunctionType and "<locals>" in value.__qualname__
        if not (is_closure and self._is_from_optimizer_library(value)):
            return []
        cells = filter(handlers.is_filled, value.__closure__ or ())
        return [cell for cell in cells if handlers.is_data(cell.cell_contents)]

    def name_of(self, value: Any) -> list[str]:
        """Returns the stored name of a class or function: [module, name, named tuple's fields]."""
        fields = ",".join(getattr(value, "_fields", ())) if isinstance(value, type) else ""
        module, name = (str(getattr(value, key, "")) for key in ("__module__", "__qualname__"))
        return [*stored_names.to_stored(module, name), fields]

    def find(self, name: list[str]) -> Any:
        """Returns the class or function with this stored name, or None.

        It imports nothing, and returns only the user's own code, the fresh state's classes,
        classes of plain data, and the classes of a library that supplied an optimizer. So a
        checkpoint cannot make the harness run other code.
        """
        if cls := self._classes.get(_without_package(name)):
            return cls
        for candidate in self._candidates(*stored_names.from_stored(*name[:2])):
            if self._is_users_own(candidate) or (
                isinstance(candidate, type) and self._is_safe(candidate)
            ):
                return candidate
        return None

    def _candidates(self, module_name: str, qualified_name: str) -> Iterator[Any]:
        """Yields what the name refers to in each loaded module that could be the one meant."""
        # The full name of a user's module contains its path, which may differ on another machine.
        tail = module_name.rpartition(".")[2]
        namesakes = (m for n, m in list(sys.modules.items()) if n.rpartition(".")[2] == tail)
        for candidate in (sys.modules.get(module_name), *filter(self._is_users, namesakes)):
            for part in qualified_name.split("."):
                candidate = getattr(candidate, "__dict__", {}).get(part)
            yield candidate

    def _is_safe(self, cls: type) -> bool:
        """Returns whether it is safe to make blank instances of a library's class."""
        return not hasattr(cls, "__del__") and (
            cls in _PLAIN_CLASSES
            or dataclasses.is_dataclass(cls)
            or self._is_from_optimizer_library(cls)
            or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
            or issubclass(cls, (enum.Enum, *self.model.trusted_classes))
        )

    def _is_users_own(self, value: Any) -> bool:
        is_code = isinstance(value, type | types.FunctionType)
        return is_code and self._is_users(sys.modules.get(value.__module__))

    def _is_from_optimizer_library(self, value: Any) -> bool:
        return is_from(value, tuple(self._optimizer_libraries))

    def _is_from_stateless_package(self, value: Any) -> bool:
        if is_from(type(value), self.model.stateful_packages):
            return False
        packages = (*_STATELESS_PACKAGES, *self.model.stateless_packages)
        return is_from(type(value), packages) and not isinstance(value, self.model.trusted_classes)

    def _has_attributes(self, value: Any) -> bool:
        return (
            handlers.is_plain_object(value)
            and not self._is_from_stateless_package(value)
            and not self.is_renewable(value)
        )


def _code_key(function: types.FunctionType) -> str:
    """Returns the name by which a checkpoint refers to a function's code."""
    code = function.__code__
    return f"{os.path.basename(code.co_filename)}:{code.co_firstlineno}:{code.co_qualname}"


def _without_package(name: list[str]) -> tuple[str, ...]:
    return name[0].rpartition(".")[2], *name[1:]
