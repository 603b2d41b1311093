"""Builds a state again from what `encode` wrote, out of the objects of a fresh one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from algoperf.backends.serialization.handlers import BY_STATE_DICT, Entries, Parts
from algoperf.backends.serialization.registry import ObjectRegistry


class StateMismatchError(Exception):
    """The saved state needs something that the fresh one lacks."""


def decode(inventory: ObjectRegistry, tree: Parts, arrays: Mapping[str, np.ndarray]) -> Parts:
    return _Decoder(inventory, arrays).parts(tree)


class _Decoder:
    def __init__(self, inventory: ObjectRegistry, arrays: Mapping[str, np.ndarray]) -> None:
        self._inventory = inventory
        self._arrays = arrays
        self._given = inventory.given()
        self._kinds = {kind.name: kind for kind in (*inventory.kinds, BY_STATE_DICT)}
        self._made: dict[int, Any] = {}

    def parts(self, nodes: Parts) -> Parts:
        return {name: self._value(node) for name, node in nodes.items()}

    def _value(self, node: Any) -> Any:
        match node:
            case list():
                return tuple(map(self._value, node))
            case {"kind": _}:
                return self._object(node)
            case {"was": path, "number": number}:
                return self._made.setdefault(number, _the(self._inventory.fresh, path))
            case {"same as": number}:
                return self._made[number]
            case {"given": name}:
                return _the(self._given, name)
            case {"id of": name}:
                return id(_the(self._given, name))
            case {"named": name}:
                return self._find(name)
            case {"entries": entries}:
                return Entries(map(self._value, entries))
            case {"array": name}:
                array = self._arrays[name]
                return array.view(node["dtype"]) if "dtype" in node else array
        return node

    def _object(self, node: dict[str, Any]) -> Any:
        kind, core, value = self._kinds[node["kind"]], self.parts(node["core"]), None
        if "was" in node:
            fresh = _the(self._inventory.fresh, node["was"])
            if kind.reuse is None or not kind.covers(fresh):
                raise StateMismatchError(f"{node['was']} is now a {type(fresh).__name__}")
            value = kind.reuse(fresh, core)
        if value is None:
            assert kind.make is not None
            value = kind.make(self._find(node["class"]) if "class" in node else None, core)
        self._made[node["number"]] = value
        kind.fill(value, self.parts(node["members"]))
        for name in node.get("deleted", ()):
            vars(value).pop(name, None)
        return value

    def _find(self, name: list[str]) -> Any:
        if (found := self._inventory.find(name)) is None:
            raise StateMismatchError(
                f"it names {name[0]}.{name[1]}, which is not loaded or not plain data"
            )
        return found


def _the(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise StateMismatchError(f"it has {name}, which this run does not")
    return table[name]
