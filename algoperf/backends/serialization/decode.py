"""Rebuilds a state from what `encode` wrote, reusing the objects of a fresh state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from algoperf.backends.serialization.handlers import Entries, Parts, StateMismatchError
from algoperf.backends.serialization.registry import ObjectRegistry


def decode(registry: ObjectRegistry, tree: Parts, arrays: Mapping[str, np.ndarray]) -> Parts:
    """Returns the saved values by name. Objects of the fresh state are filled in place."""
    return _Decoder(registry, arrays).parts(tree)


class _Decoder:
    """Turns the nodes of one saved tree back into values. `encode` describes the nodes."""

    def __init__(self, registry: ObjectRegistry, arrays: Mapping[str, np.ndarray]) -> None:
        self._registry = registry
        self._arrays = arrays
        self._externals = registry.externals()
        self._handlers = {handler.name: handler for handler in registry.all_handlers}
        self._objects: dict[int, Any] = {}

    def parts(self, nodes: Parts) -> Parts:
        return {name: self._value(node) for name, node in nodes.items()}

    def _value(self, node: Any) -> Any:
        match node:
            case list():
                return tuple(map(self._value, node))
            case {"kind": _}:
                return self._object(node)
            case {"was": path, "number": number}:
                return self._objects.setdefault(number, _look_up(self._registry.fresh, path))
            case {"same as": number}:
                return self._objects[number]
            case {"given": name}:
                return _look_up(self._externals, name)
            case {"id of": name}:
                return id(_look_up(self._externals, name))
            case {"named": name}:
                return self._find(name)
            case {"entries": entries}:
                return Entries(map(self._value, entries))
            case {"array": name}:
                array = self._arrays[name]
                return array.view(node["dtype"]) if "dtype" in node else array
        return node

    def _object(self, node: dict[str, Any]) -> Any:
        """Reuses or makes the object that a node describes, and then fills in its state."""
        handler, init_args, value = self._handlers[node["kind"]], self.parts(node["core"]), None
        if "was" in node:
            fresh = _look_up(self._registry.fresh, node["was"])
            if handler.reuse is None or not handler.covers(fresh):
                raise StateMismatchError(
                    f"{node['was']} is now a {type(fresh).__name__}, which is not what was saved"
                )
            value = handler.reuse(fresh, init_args)
        if value is None:
            assert handler.make is not None
            value = handler.make(self._find(node["class"]) if "class" in node else None, init_args)
        self._objects[node["number"]] = value
        handler.fill(value, self.parts(node["members"]))
        for name in node.get("deleted", ()):
            vars(value).pop(name, None)
        return value

    def _find(self, name: list[str]) -> Any:
        """Returns the class or function that a checkpoint names, if it is safe to use."""
        if (value := self._registry.find(name)) is None:
            raise StateMismatchError(
                f"it names {name[0]}.{name[1]}, which is not loaded or not plain data"
            )
        return value


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise StateMismatchError(f"it has {name}, which this run does not")
    return table[name]
