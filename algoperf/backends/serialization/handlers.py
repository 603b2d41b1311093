"""How each kind of Python value is taken apart and put together. Frameworks add their own."""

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

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


@dataclass(frozen=True)
class ArrayData:
    """An array that is fetched only if it is to be written. It comes back as a NumPy array."""

    fetch: Callable[[], np.ndarray]
    checksum_on_device: Callable[[], int] | None = None  # Spares the copy to the host.

    def checksum(self) -> int:
        if self.checksum_on_device is not None:
            return self.checksum_on_device()
        return checksum_on_host(self.fetch())


def checksum_on_host(array: np.ndarray) -> int:
    digest = hashlib.sha256(f"{array.dtype} {array.shape}".encode())
    digest.update(array.tobytes())
    return int.from_bytes(digest.digest()[:8])


class Entries(list[tuple[Any, Any]]):
    """The keys and values of a mapping."""


def nothing(value: Any) -> Parts:
    return {}


@dataclass(frozen=True, kw_only=True)
class TypeHandler:
    """A value is made from its `core`, and then given its `members`, which may refer back to it."""

    name: str  # As checkpoints have it.
    covers: Callable[[Any], bool]
    core: Callable[[Any], Parts] = nothing
    # From a class and a core. Without it, only a value of a fresh state's can be restored.
    make: Callable[[Any, Parts], Any] | None = None
    # Brings that value to a core, or returns None where it cannot take it.
    reuse: Callable[[Any, Parts], Any] | None = None
    members: Callable[[Any], Parts] = nothing
    fill: Callable[[Any, Parts], object] = lambda value, members: None
    has_class: bool = False  # Whether it covers classes that have to be found by name.


def handler_for(*classes: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, classes)


def as_it_is(value: Any, core: Parts) -> Any:
    return value


def is_plain_object(value: Any) -> bool:
    """Whether its attributes are all of its state, none of it being in C."""
    return isinstance(value, types.SimpleNamespace) or (
        type(value) is not object
        and all(
            cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
            and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
            for cls in type(value).__mro__[:-1]
        )
    )


def attributes(value: Any) -> Parts:
    found = dict(getattr(value, "__dict__", {}))
    for cls in (cls for cls in type(value).__mro__ if "__slots__" in vars(cls)):
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = slot.__get__(value)
    return found


def set_attributes(value: Any, members: Parts) -> None:
    """Past any property or `__setattr__`. Those that only the fresh value has are left."""
    for name, member in members.items():
        if isinstance(slot := getattr(type(value), name, None), types.MemberDescriptorType):
            slot.__set__(value, member)
        else:
            vars(value)[name] = member


def blank(cls: type, core: Parts) -> Any:
    """An instance for which none of the class's own code has run."""
    bases = (collections.OrderedDict, collections.defaultdict, collections.deque)
    base = next(
        b for b in (*bases, dict, list, set, types.SimpleNamespace, object) if b in cls.mro()
    )
    return base.__new__(cls)


def _mapping_members(value: dict[Any, Any]) -> Parts:
    members = {"": Entries(value.items()), **attributes(value)}
    if isinstance(value, collections.defaultdict):
        members["default_factory"] = value.default_factory
    return members


def _fill_mapping(value: dict[Any, Any], members: Parts) -> None:
    base = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    base.clear(value)
    for key, item in members.pop(""):
        base.__setitem__(value, key, item)
    set_attributes(value, members)


def _items(value: Any) -> tuple[Any, ...]:
    """A set in an order that is the same in every process, where it has one."""
    is_sortable = isinstance(value, set | frozenset) and all(map(handler_for(int, str), value))
    return tuple(sorted(value, key=repr) if is_sortable else value)


def _fill_collection(value: Any, members: Parts) -> None:
    items, length = members.pop(""), members.pop("maxlen", None)
    if isinstance(value, collections.deque):
        collections.deque.__init__(value, items, length)
    else:
        (set if isinstance(value, set) else list).__init__(value, items)
    set_attributes(value, members)


def _collection_members(value: Any) -> Parts:
    length = {"maxlen": value.maxlen} if isinstance(value, collections.deque) else {}
    return {"": _items(value), **length, **attributes(value)}


def _reuse_array(array: np.ndarray, core: Parts) -> np.ndarray | None:
    if (array.shape, array.dtype) != (core[""].shape, core[""].dtype):
        return None
    if array.flags.writeable:
        array[...] = core[""]
    return array


def generator_kind(
    name: str, cls: type, get: Any, put: Any, new: Callable[[Parts], Any]
) -> TypeHandler:
    def reuse(generator: Any, core: Parts) -> Any:
        put(generator, core["state"])
        return generator

    return TypeHandler(
        name=name,
        covers=lambda value: type(value) is cls,
        core=lambda generator: {"state": get(generator)},
        make=lambda _, core: reuse(new(core), core),
        reuse=reuse,
    )


def _bit_generator(core: Parts) -> np.random.BitGenerator:
    known = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return known[core["state"]["bit_generator"]]()


def _from_fields(cls: type, *fields: str) -> TypeHandler:
    return TypeHandler(
        name=cls.__name__,
        covers=lambda value: type(value) is cls,
        core=lambda value: {name: getattr(value, name) for name in fields},
        make=lambda _, core: cls(*(core[name] for name in fields)),
    )


def from_text(name: str, cls: type, parse: Callable[[str], Any], show: Any = str) -> TypeHandler:
    return TypeHandler(
        name=name,
        covers=handler_for(cls),
        core=lambda value: {"": show(value)},
        make=lambda _, core: parse(core[""]),
    )


def object_kind(covers: Callable[[Any], bool], members: Callable[[Any], Parts]) -> TypeHandler:
    return TypeHandler(
        name="object",
        covers=covers,
        make=blank,
        reuse=as_it_is,
        members=members,
        fill=set_attributes,
        has_class=True,
    )


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def closure_kind(is_users: Callable[[Any], bool]) -> TypeHandler:
    """The variables that one of the submission's own functions has captured."""

    def cells(function: types.FunctionType) -> dict[str, types.CellType]:
        return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def fill(function: types.FunctionType, members: Parts) -> None:
        for name, member in members.items():
            cells(function)[name].cell_contents = member

    return TypeHandler(
        name="closure",
        covers=lambda f: isinstance(f, types.FunctionType) and bool(f.__closure__) and is_users(f),
        reuse=as_it_is,
        members=lambda f: {n: c.cell_contents for n, c in cells(f).items() if is_filled(c)},
        fill=fill,
    )


def late_function_kind(
    twin_of: Callable[[str], Any], key_of: Callable[[Any], str | None]
) -> TypeHandler:
    """One with the same code as a fresh one, as when `init_optimizer_state` is called again."""

    def make(_: Any, core: Parts) -> types.FunctionType:
        twin = twin_of(core["code"])
        return types.FunctionType(twin.__code__, twin.__globals__, closure=core["cells"])

    def fill(function: types.FunctionType, members: Parts) -> None:
        for name, member in members.items():
            setattr(function, name, member)

    return TypeHandler(
        name="late function",
        covers=lambda value: key_of(value) is not None,
        core=lambda f: {"code": key_of(f), "cells": f.__closure__},
        make=make,
        members=lambda f: {"__defaults__": f.__defaults__, "__kwdefaults__": f.__kwdefaults__},
        fill=fill,
    )


BY_STATE_DICT = TypeHandler(
    name="state_dict",
    covers=lambda value: hasattr(value, "state_dict") and hasattr(value, "load_state_dict"),
    reuse=as_it_is,
    members=lambda value: {"state_dict()": value.state_dict()},
    fill=lambda value, members: value.load_state_dict(members["state_dict()"]),
)

HANDLERS = (
    TypeHandler(
        name="enum",
        covers=handler_for(enum.Enum),
        core=lambda member: {"name": member.name},
        make=lambda cls, core: cls[core["name"]],
        has_class=True,
    ),
    TypeHandler(
        name="mapping",
        covers=handler_for(dict),
        make=blank,
        reuse=as_it_is,
        members=_mapping_members,
        fill=_fill_mapping,
        has_class=True,
    ),
    TypeHandler(
        name="collection",
        covers=handler_for(list, set, collections.deque),
        make=blank,
        reuse=as_it_is,
        members=_collection_members,
        fill=_fill_collection,
        has_class=True,
    ),
    TypeHandler(
        name="named tuple",
        covers=lambda value: isinstance(value, tuple) and hasattr(type(value), "_fields"),
        core=lambda value: dict(zip(value._fields, tuple.__iter__(value), strict=True)),
        make=lambda cls, core: tuple.__new__(cls, [core[name] for name in cls._fields]),
        has_class=True,
    ),
    TypeHandler(
        name="frozenset",
        covers=handler_for(frozenset),
        core=lambda value: {"": _items(value)},
        make=lambda _, core: frozenset(core[""]),
    ),
    TypeHandler(
        name="array",
        covers=lambda value: type(value) is np.ndarray and not value.dtype.hasobject,
        core=lambda array: {"": ArrayData(lambda: array)},
        make=lambda _, core: core[""],
        reuse=_reuse_array,
    ),
    TypeHandler(
        name="scalar",
        covers=handler_for(np.number, np.bool_, np.str_),
        core=lambda value: {"": ArrayData(lambda: np.asarray(value))},
        make=lambda _, core: core[""][()],
    ),
    TypeHandler(
        name="cell",
        covers=handler_for(types.CellType),
        make=lambda *_: types.CellType(),
        members=lambda cell: {"": cell.cell_contents} if is_filled(cell) else {},
        fill=lambda cell, members: setattr(cell, "cell_contents", members[""]) if members else None,
    ),
    # These two only lead to what they hold, which is then filled where it is.
    TypeHandler(
        name="method",
        covers=lambda f: (
            isinstance(f, types.MethodType | types.BuiltinMethodType)
            and not isinstance(f.__self__, types.ModuleType | type | None)
            and type(f.__self__).__module__ != "pybind11_builtins"
        ),
        reuse=as_it_is,
        members=lambda method: {"__self__": method.__self__},
    ),
    TypeHandler(
        name="partial",
        covers=handler_for(functools.partial),
        reuse=as_it_is,
        members=lambda f: {"func": f.func, "args": f.args, "keywords": f.keywords},
    ),
    _from_fields(complex, "real", "imag"),
    _from_fields(range, "start", "stop", "step"),
    _from_fields(slice, "start", "stop", "step"),
    _from_fields(fractions.Fraction, "numerator", "denominator"),
    from_text("bytes", bytes, bytes.fromhex, bytes.hex),
    from_text("path", pathlib.PurePath, pathlib.Path),
    from_text("dtype", np.dtype, np.dtype),
    generator_kind(
        "Random",
        random.Random,
        random.Random.getstate,
        random.Random.setstate,
        lambda _: random.Random(),
    ),
    generator_kind(
        "RandomState",
        np.random.RandomState,
        lambda generator: generator.get_state(legacy=False),
        np.random.RandomState.set_state,
        lambda core: np.random.RandomState(_bit_generator(core)),
    ),
    generator_kind(
        "Generator",
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
        lambda core: np.random.Generator(_bit_generator(core)),
    ),
)
