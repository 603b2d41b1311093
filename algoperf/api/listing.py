"""Describes objects that have no file, such as those of a notebook cell, as the text of a file.

A trial's identity is the hash of its files. So an object gets a file that lists its code and the
values that this code refers to. The file is hashed and kept with the results, but never run.
"""

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import itertools
import linecache
import re
import sys
import textwrap
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from algoperf.backends import FRAMEWORKS
from algoperf.runner.loading import user_code

_PLAIN = (types.NoneType, int, float, complex, str, bytes, range, PurePath, enum.Enum, np.generic)
# These classes keep what they are out of their plain attributes, and show it in their repr.
_SHOWN_BY_REPR = re.compile(r"(torch|numpy|jax|flax\.linen)\b.*\.(dtype|device|ufunc|Module)")
_MAX_ITEMS, _MAX_DEPTH, _MAX_ARRAY_BYTES, _MAX_CHARACTERS = 100, 30, 1 << 20, 1000
_HEADING = '"""Lists an object that was given to algoperf.run. It is a record, and cannot run."""'


def listing_of(name: str, value: object) -> str:
    """Returns Python text that changes when the object's code does, or a value that it uses.

    Its only statements import the libraries that the code uses, and the rest is comments. It lists
    the first 100 items of a container, and only the shape of an array of over 1 MiB.
    """
    lister = _Lister()
    lister.add(name, value, depth=0)
    imports = [f"import {module}" for module in sorted(lister.modules)]
    comments = textwrap.indent("\n".join(lister.lines), "# ", lambda _: True)
    return "\n".join([_HEADING, *imports, comments, ""])


class _Lister:
    """Walks from an object to all that it refers to, and writes a line for each value."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.modules: set[str] = set()
        self._seen: dict[int, object] = {}  # It keeps them alive, so that no id is used again.

    def add(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            self.lines.append(f"{name} = {_shortened(repr(value))}")
        elif id(value) not in self._seen and depth < _MAX_DEPTH:
            self._seen[id(value)] = value
            self.lines.append(f"{name}: {self._title(value)}")
            for part_name, part in _parts(value):
                self.add(part_name.format(name), part, depth + 1)

    def _title(self, value: Any) -> str:
        """Returns what a value is, with the source of a function, and notes where it is from."""
        if isinstance(value, types.ModuleType):
            self._note_module(value.__name__)
            return f"the module {value.__name__}"
        owner = value if isinstance(value, type) or inspect.isroutine(value) else type(value)
        self._note_module(getattr(owner, "__module__", None))
        title = getattr(owner, "__qualname__", "")
        if isinstance(value, types.FunctionType) and _is_users(value):
            title += f", code {_digest(repr(_instructions(value.__code__)).encode())}"
            with contextlib.suppress(Exception):  # Its file may be missing, or have been edited.
                title += f"\n{_source(value.__code__)}"
        elif hasattr(type(value), "__array__"):
            with contextlib.suppress(Exception):  # A sparse, lazy or meta tensor shows no values.
                title += f" of shape {tuple(value.shape)}"
                if value.nbytes <= _MAX_ARRAY_BYTES:
                    values = value.tolist() if hasattr(value, "tolist") else value
                    title += f", values {_digest(_stable_repr(values).encode())}"
        elif any(
            _SHOWN_BY_REPR.fullmatch(f"{c.__module__}.{c.__name__}") for c in type(value).__mro__
        ):
            title += f", {_shortened(_stable_repr(value))}"
        return title

    def _note_module(self, name: str | None) -> None:
        if (
            name
            and name not in ("__main__", "builtins")
            and all(map(str.isidentifier, name.split(".")))
        ):
            self.modules.add(name)
            if name.startswith("algoperf.training."):  # It shows which framework `wrap` is for.
                self.modules.update(FRAMEWORKS.get(name.rpartition(".")[2], ())[:1])


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what a value refers to, each under a name in which {} stands for the value's own."""
    if isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (("{}.__func__", value.__func__), ("{}.__self__", value.__self__))
    elif isinstance(value, functools.partial):
        yield "{}", (value.func, value.args, value.keywords)
    elif isinstance(value, property):
        yield "{}", value.fget
    elif isinstance(value, dict | list | tuple | set | frozenset):
        yield "len({})", len(value)
        yield from (("{}[]", item) for item in itertools.islice(_items(value), _MAX_ITEMS))
    elif callable(wrapped := inspect.getattr_static(value, "__wrapped__", None)):
        yield "{}", wrapped  # This sees through jax.jit and functools.cache.
    elif isinstance(value, staticmethod | classmethod):
        yield "{}", value.__func__
    else:
        yield from ((f"{{}}.{name}", part) for name, part in _attributes(value).items())


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """Yields the variables that a function has captured, and for the user's also its globals."""
    code = function.__code__
    if _is_users(function):
        yield "{}'s defaults", (function.__defaults__, function.__kwdefaults__)
        for instruction in _instructions(code):
            if (
                instruction[0] in ("LOAD_GLOBAL", "LOAD_NAME")
                and instruction[1] in function.__globals__
            ):
                yield instruction[1], function.__globals__[instruction[1]]
            elif instruction[0] == "IMPORT_NAME":
                yield instruction[1], types.ModuleType(instruction[1])
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents


def _attributes(value: Any) -> Mapping[str, Any]:
    """Returns the attributes that make an object, a class or a module what it is.

    Of a library's object, such as a model's config, these are only the public plain values.
    """
    attributes = {
        name: part for name, part in getattr(value, "__dict__", {}).items() if name.isidentifier()
    }
    if isinstance(value, types.ModuleType):
        is_listed = user_code.is_users_module(value)
        return {n: part for n, part in attributes.items() if is_listed and not n.startswith("__")}
    if isinstance(value, type):
        if not _is_users(value):
            return {}
        methods = {
            n: part for n, part in attributes.items() if n[0] != "_" or inspect.isfunction(part)
        }
        return methods | {"__bases__": value.__bases__}
    if _is_users(type(value)) or type(value).__module__.startswith(("algoperf.", "types")):
        return attributes | {"__class__": type(value)}
    return {n: part for n, part in attributes.items() if n[0] != "_" and isinstance(part, _PLAIN)}


def _items(container: Any) -> Iterator[Any]:
    if isinstance(container, dict):
        return iter(container.items())
    return iter(
        sorted(container, key=repr) if isinstance(container, set | frozenset) else container
    )


def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Returns a function's bytecode, and that of the functions in it, without any line numbers."""
    instructions: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        if isinstance(argument := instruction.argval, types.CodeType):
            instructions += _instructions(argument)
        else:
            is_set = isinstance(argument, frozenset)
            instructions.append(
                (instruction.opname, list(_items(argument)) if is_set else argument)
            )
    # The names of keyword arguments are constants that Python 3.11's `dis` does not show.
    return instructions + [("", c) for c in code.co_consts if isinstance(c, tuple)]


def _source(code: types.CodeType) -> str:
    """Returns a function's source. Of a lambda that is the body, and not the rest of its line."""
    if code.co_name != "<lambda>":
        return inspect.getsource(code).rstrip()
    spans: list[Any] = [span for span in code.co_positions() if span[3]]
    body = ast.expr()
    body.lineno, body.col_offset = min((line, column) for line, _, column, _ in spans)
    body.end_lineno, body.end_col_offset = max((line, column) for _, line, _, column in spans)
    return ast.get_source_segment("".join(linecache.getlines(code.co_filename)), body) or ""


def _stable_repr(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}... {_digest(text.encode())}"


def _is_users(definition: Any) -> bool:
    module = sys.modules.get(definition.__module__)
    return module is None or user_code.is_users_module(module)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
