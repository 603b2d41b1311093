"""Defines how each type of Python value is taken apart for saving and put together again.

The savers of the frameworks add handlers for their own types.
"""

import collections
import enum
import fractions
import functools
import hashlib
import pathlib
import random
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Parts: TypeAlias = dict[str, Any]

PLAIN_TYPES = (type(None), bool, int, float, str)
_MAX_DATA_DEPTH = 4
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class StateMismatchError(Exception):
    """Reports that the saved state needs something that this run's fresh state does not have."""


@dataclass(frozen=True)
class ArrayData:
    """Stands for an array that is copied to the host only if it has to be written.

    It is restored as a NumPy array.
    """

    fetch: Callable[[], np.ndarray]
    checksum_on_device: Callable[[], int] | None = None  # This avoids a copy to the host.

    def checksum(self) -> int:
        if self.checksum_on_device is not None:
            return self.checksum_on_device()
        return checksum_on_host(self.fetch())


def checksum_on_host(array: np.ndarray) -> int:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(array.tobytes())
    return int.from_bytes(digest.digest()[:8])


class Entries(list[tuple[Any, Any]]):
    """Holds the (key, value) pairs of a mapping, whose keys may be of any type."""


def no_parts(value: Any) -> Parts:
    return {}


@dataclass(frozen=True, kw_only=True)
class TypeHandler:
    """Saves and restores the values of one type.

    A value is restored in two stages: it is made from its `init_args`, and then filled with its
    `state`. Only the state may refer back to the value. Both are dicts of named parts, in which the
    empty name stands for the value's own content.

    Attributes:
        name: The handler's name in checkpoints, which must never change.
        covers: Returns whether this handler is for a value.
        init_args: Returns the parts that are needed to make the value.
        make: Makes a value from its class and its `init_args`. Without it, only a value that was in
            the fresh state can be restored.
        reuse: Updates the fresh state's value to match the `init_args` and returns it, or returns
            None if that is impossible.
        state: Returns the parts that are filled in afterwards.
        optional_state: Returns more such parts, of which any that cannot be saved is left out.
        fill: Writes those parts into the value.
        stores_class: Whether the checkpoint names the value's class, which `make` then receives.
    """

    name: str
    covers: Callable[[Any], bool]
    init_args: Callable[[Any], Parts] = no_parts
    make: Callable[[Any, Parts], Any] | None = None
    reuse: Callable[[Any, Parts], Any] | None = None
    state: Callable[[Any], Parts] = no_parts
    optional_state: Callable[[Any], Parts] = no_parts
    fill: Callable[[Any, Parts], object] = lambda value, state: None
    stores_class: bool = False


def is_instance_of(*classes: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, classes)


def reuse_unchanged(value: Any, init_args: Parts) -> Any:
    return value


def is_plain_object(value: Any) -> bool:
    """Returns whether the value's attributes are its whole state, with nothing hidden in C."""
    return isinstance(value, types.SimpleNamespace) or (
        type(value) is not object
        and all(
            cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
            for cls in type(value).__mro__[:-1]
        )
    )


def is_constant(value: Any) -> bool:
    """Returns whether the value is None, a number, a string, or a tuple of those."""
    if type(value) is tuple:
        return all(map(is_constant, value))
    return type(value) in PLAIN_TYPES


def is_data(value: Any, depth: int = 0) -> bool:
    """Returns whether the value is a constant, an array, a generator, or a container of those."""
    if isinstance(value, tuple | list | set | dict | collections.deque):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth < _MAX_DATA_DEPTH and all(is_data(item, depth + 1) for item in items)
    is_generator = type(value).__name__ in ("Generator", "Random", "RandomState")
    return is_constant(value) or hasattr(type(value), "__array__") or is_generator


def attributes(value: Any) -> Parts:
    """Returns an object's attributes, both those in its `__dict__` and those in slots."""
    values = dict(getattr(value, "__dict__", {}))
    for cls in (cls for cls in type(value).__mro__ if "__slots__" in vars(cls)):
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                values[name] = slot.__get__(value)
    return values


def set_attributes(value: Any, state: Parts) -> None:
    """Sets attributes directly, bypassing properties and `__setattr__`. It removes none."""
    for name, member in state.items():
        if isinstance(slot := getattr(type(value), name, None), types.MemberDescriptorType):
            slot.__set__(value, member)
        else:
            vars(value)[name] = member


def blank_instance(cls: type, init_args: Parts) -> Any:
    """Returns an empty instance of the class, without running any of the class's own code."""
    bases = (collections.OrderedDict, collections.defaultdict, collections.deque)
    base = next(
        b for b in (*bases, dict, list, set, types.SimpleNamespace, object) if b in cls.mro()
    )
    return base.__new__(cls)


def _mapping_state(value: dict[Any, Any]) -> Parts:
    state = {"": Entries(value.items()), **attributes(value)}
    if isinstance(value, collections.defaultdict):
        state["default_factory"] = value.default_factory
    return state


def _fill_mapping(value: dict[Any, Any], state: Parts) -> None:
    base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    base.clear(value)
    for key, item in state.pop(""):
        base.__setitem__(value, key, item)
    set_attributes(value, state)


def _items(value: Any) -> tuple[Any, ...]:
    """Returns a collection's items. A set of ints and strings is sorted, so that ranks agree."""
    is_sortable = isinstance(value, set | frozenset) and all(map(is_instance_of(int, str), value))
    return tuple(sorted(value, key=repr) if is_sortable else value)


def _fill_collection(value: Any, state: Parts) -> None:
    items, length = state.pop(""), state.pop("maxlen", None)
    if isinstance(value, collections.deque):
        collections.deque.__init__(value, items, length)
    else:
        (set if isinstance(value, set) else list).__init__(value, items)
    set_attributes(value, state)


def _collection_state(value: Any) -> Parts:
    length = {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}
    return {"": _items(value), **length, **attributes(value)}


def generator_handler(
    name: str, cls: type, get_state: Any, set_state: Any, new: Callable[[Parts], Any]
) -> TypeHandler:
    """Returns a handler for a class of random generators, which saves the generator's state."""

    def reuse(generator: Any, init_args: Parts) -> Any:
        set_state(generator, init_args["state"])
        return generator

    return TypeHandler(
        name=name,
        covers=lambda value: type(value) is cls,
        init_args=lambda generator: {"state": get_state(generator)},
        make=lambda _, init_args: reuse(new(init_args), init_args),
        reuse=reuse,
    )


def _fields_handler(cls: type, *fields: str) -> TypeHandler:
    """Returns a handler for a class whose constructor takes these attributes, in this order."""
    return TypeHandler(
        name=cls.__name__,
        covers=lambda value: type(value) is cls,
        init_args=lambda value: {name: getattr(value, name) for name in fields},
        make=lambda _, init_args: cls(*(init_args[name] for name in fields)),
    )


def text_handler(name: str, cls: type, parse: Callable[[str], Any], show: Any = str) -> TypeHandler:
    """Returns a handler that saves a value as `show(value)`, and restores it with `parse`."""
    return TypeHandler(
        name=name,
        covers=is_instance_of(cls),
        init_args=lambda value: {"": show(value)},
        make=lambda _, init_args: parse(init_args[""]),
    )


def object_handler(covers: Callable[[Any], bool], state: Callable[[Any], Parts]) -> TypeHandler:
    """Returns the handler for ordinary objects, which saves their attributes."""
    return TypeHandler(
        name="object",
        covers=covers,
        make=blank_instance,
        reuse=reuse_unchanged,
        state=state,
        fill=set_attributes,
        stores_class=True,
    )


def is_filled(cell: types.CellType) -> bool:
    """Returns whether a closure's variable has a value."""
    return cell != types.CellType()


def closure_handler(is_users: Callable[[Any], bool]) -> TypeHandler:
    """Returns a handler that saves the variables captured by a submission's own functions."""

    def cells(function: types.FunctionType) -> dict[str, types.CellType]:
        return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def fill(function: types.FunctionType, state: Parts) -> None:
        for name, member in state.items():
            cells(function)[name].cell_contents = member

    return TypeHandler(
        name="closure",
        covers=lambda f: isinstance(f, types.FunctionType) and bool(f.__closure__) and is_users(f),
        reuse=reuse_unchanged,
        state=lambda f: {n: c.cell_contents for n, c in cells(f).items() if is_filled(c)},
        fill=fill,
    )


def late_function_handler(
    original_of: Callable[[str], Any], key_of: Callable[[Any], str | None]
) -> TypeHandler:
    """Returns a handler for functions that were made during training.

    Such a function can be restored only if one in the fresh state has the same code. That is so
    when a submission restarts itself by calling `init_optimizer_state` again.
    """

    def make(_: Any, init_args: Parts) -> types.FunctionType:
        original = original_of(init_args["code"])
        return types.FunctionType(
            original.__code__, original.__globals__, closure=init_args["cells"]
        )

    def fill(function: types.FunctionType, state: Parts) -> None:
        for name, member in state.items():
            setattr(function, name, member)

    return TypeHandler(
        name="late function",
        covers=lambda value: key_of(value) is not None,
        init_args=lambda f: {"code": key_of(f), "cells": f.__closure__},
        make=make,
        state=lambda f: {"__defaults__": f.__defaults__, "__kwdefaults__": f.__kwdefaults__},
        fill=fill,
    )


HANDLERS = (
    TypeHandler(
        name="enum",
        covers=is_instance_of(enum.Enum),
        init_args=lambda member: {"name": member.name},
        make=lambda cls, init_args: cls[init_args["name"]],
        stores_class=True,
    ),
    TypeHandler(
        name="mapping",
        covers=is_instance_of(dict),
        make=blank_instance,
        reuse=reuse_unchanged,
        state=_mapping_state,
        fill=_fill_mapping,
        stores_class=True,
    ),
    TypeHandler(
        name="collection",
        covers=is_instance_of(list, set, collections.deque),
        make=blank_instance,
        reuse=reuse_unchanged,
        state=_collection_state,
        fill=_fill_collection,
        stores_class=True,
    ),
    TypeHandler(
        name="named tuple",
        covers=lambda value: isinstance(value, tuple) and hasattr(type(value), "_fields"),
        init_args=lambda value: dict(zip(value._fields, tuple.__iter__(value), strict=True)),
        make=lambda cls, init_args: tuple.__new__(cls, [init_args[name] for name in cls._fields]),
        stores_class=True,
    ),
    TypeHandler(
        name="frozenset",
        covers=is_instance_of(frozenset),
        init_args=lambda value: {"": _items(value)},
        make=lambda _, init_args: frozenset(init_args[""]),
    ),
    TypeHandler(
        name="cell",
        covers=is_instance_of(types.CellType),
        make=lambda *_: types.CellType(),
        reuse=reuse_unchanged,
        state=lambda cell: {"": cell.cell_contents} if is_filled(cell) else {},
        fill=lambda cell, state: setattr(cell, "cell_contents", state[""]) if state else None,
    ),
    # A method or a partial is never made anew. Its handler only reaches the objects that it holds,
    # so that those are filled in place.
    TypeHandler(
        name="method",
        covers=lambda f: (
            isinstance(f, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType)
            and not isinstance(f.__self__, types.ModuleType | type | None)
            and type(f.__self__).__module__ != "pybind11_builtins"
        ),
        reuse=reuse_unchanged,
        state=lambda method: {"__self__": method.__self__},
    ),
    TypeHandler(
        name="partial",
        covers=is_instance_of(functools.partial),
        reuse=reuse_unchanged,
        state=lambda f: {"func": f.func, "args": f.args, "keywords": f.keywords},
    ),
    _fields_handler(complex, "real", "imag"),
    _fields_handler(range, "start", "stop", "step"),
    _fields_handler(slice, "start", "stop", "step"),
    _fields_handler(fractions.Fraction, "numerator", "denominator"),
    text_handler("bytes", bytes, bytes.fromhex, bytes.hex),
    text_handler("path", pathlib.PurePath, pathlib.Path),
    generator_handler(
        "Random",
        random.Random,
        random.Random.getstate,
        random.Random.setstate,
        lambda _: random.Random(),
    ),
)
