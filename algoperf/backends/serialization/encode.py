"""Walks a state, and writes it down as a JSON tree and a set of arrays."""

import json
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algoperf.backends.serialization.handlers import (
    BY_STATE_DICT,
    ArrayData,
    Entries,
    Parts,
    TypeHandler,
)
from algoperf.backends.serialization.registry import ObjectRegistry, is_from

MAX_DEPTH = 100
_PLAIN = (type(None), bool, int, float, str)


@dataclass
class Snapshot:
    """A state whose arrays are still on the device. It must be used before the state changes."""

    tree: dict[str, Any] = field(default_factory=dict)
    blobs: list[tuple[dict[str, Any], ArrayData]] = field(
        default_factory=list
    )  # Each with its node.
    leaves: dict[str, Any] = field(default_factory=dict)  # By path: a plain value, or a Blob.
    lost: list[str] = field(default_factory=list)  # With any of these, it cannot be restored.
    renewed: list[str] = field(default_factory=list)  # These come from a fresh state as they are.

    def fetch(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the state's file: `tree` as JSON, and the others by number."""
        arrays = {}
        for node, blob in self.blobs:
            array = blob.fetch()
            if array.dtype.isbuiltin == 2:  # Such as bfloat16, for which .npy has no name.
                node["dtype"], array = array.dtype.name, array.view(f"u{array.itemsize}")
            arrays[node["array"]] = array
        return {"tree": np.frombuffer(json.dumps(self.tree).encode(), np.uint8), **arrays}

    def fingerprint(self) -> str:
        """Returns a text that differs between ranks whose states differ."""
        return json.dumps([self.tree, [blob.checksum() for _, blob in self.blobs]])

    def checksums(self) -> dict[str, int]:
        """Of each leaf, to say where two ranks differ."""
        return {
            path: leaf.checksum() if type(leaf) is ArrayData else zlib.crc32(repr(leaf).encode())
            for path, leaf in self.leaves.items()
        }


def register_objects(inventory: ObjectRegistry, roots: Parts) -> list[Any]:
    """Notes and returns the objects of a fresh state. Those that stay in it get filled in place."""
    encoder = _Encoder(inventory, is_fresh=True)
    leaves = encoder.run(roots).leaves.items()
    inventory.outline = {
        path: repr(value) for path, value in leaves if type(value) is not ArrayData
    }
    return [value for _, value in encoder.met.values()]


def encode(inventory: ObjectRegistry, roots: Parts) -> Snapshot:
    return _Encoder(inventory, is_fresh=False).run(roots)


def forget_what_is_gone(inventory: ObjectRegistry, roots: Parts) -> None:
    """Or a first state that the steps have replaced would keep its memory on the device."""
    encoder = _Encoder(inventory, is_fresh=False)
    encoder.run(roots)
    for path, value in list(inventory.fresh.items()):
        if id(value) not in encoder.met and not callable(value):
            del inventory.fresh[path]


class _Encoder:
    def __init__(self, inventory: ObjectRegistry, *, is_fresh: bool) -> None:
        self._inventory = inventory
        self._is_fresh = is_fresh
        self._given = inventory.given()
        self._names = {id(value): name for name, value in reversed(self._given.items())}
        self._fresh_paths = {id(value): path for path, value in inventory.fresh.items()}
        self._snapshot = Snapshot()
        self.met: dict[int, tuple[int, Any]] = {}  # Holding each value keeps its id its own.

    def run(self, roots: Parts) -> Snapshot:
        self._snapshot.tree = {name: self._node(root, name, 0) for name, root in roots.items()}
        return self._snapshot

    def _node(self, value: Any, path: str, depth: int) -> Any:
        if type(value) is int and value in self._names:  # As in `state[id(parameter)]`.
            return {"id of": self._names[value]}
        if type(value) in _PLAIN:
            self._snapshot.leaves[path] = value
            return value
        if id(value) in self._names:
            return {"given": self._names[id(value)]}
        if id(value) in self.met:
            return {"same as": self.met[id(value)][0]}
        if depth > MAX_DEPTH:
            return self._lose(f"{path[:80]}... (nested over {MAX_DEPTH} deep)")
        if type(value) is tuple:
            return [self._node(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)]
        if type(value) is Entries:
            return {"entries": [self._entry(*e, path, i, depth) for i, e in enumerate(value)]}
        if type(value) is ArrayData:
            return self._array(value, path)
        try:
            if self._is_fresh and callable(value):
                self._inventory.note_code(value)
            is_fresh = self._is_fresh or id(value) in self._fresh_paths
            if kind := self._inventory.kind_of(value, is_fresh=is_fresh):
                return self._object(kind, value, path, depth)
            return self._handle(value, path)
        except (AttributeError, TypeError, ValueError, LookupError, NotImplementedError) as error:
            return self._lose(f"{path} ({_a(value)}, which raised {error!r} when it was read)")

    def _entry(self, key: Any, item: Any, path: str, index: int, depth: int) -> list[Any]:
        name = self._names.get(key if type(key) is int else id(key))
        label = f"<{name}>" if name else repr(key) if type(key) in _PLAIN else f"<key {index}>"
        path = f"{path}[{label}]"
        return [self._node(key, f"{path} (the key)", depth + 1), self._node(item, path, depth + 1)]

    def _array(self, blob: ArrayData, path: str) -> Any:
        node = {"array": str(len(self._snapshot.blobs))}
        self._snapshot.blobs.append((node, blob))
        self._snapshot.leaves[path] = blob
        return node

    def _object(self, kind: TypeHandler, value: Any, path: str, depth: int) -> Any:
        snapshot, inventory = self._snapshot, self._inventory
        before = len(self.met), len(snapshot.lost)
        node: dict[str, Any] = {"kind": kind.name}
        if self._is_fresh and kind.has_class:
            inventory.note_class(type(value))
        if kind.reuse and (was := self._path_when_fresh(value, path)):
            node["was"] = was
        elif kind.has_class:
            node["class"] = inventory.name_of(type(value))
            if inventory.find(node["class"]) is not type(value):
                return self._lose_latecomer(value, path)
        elif kind.make is None:
            return self._lose_latecomer(value, path)
        node["core"] = self._parts(kind.core(value), path, depth)
        node["number"] = len(self.met)
        self.met[id(value)] = node["number"], value
        node["members"] = self._parts(kind.members(value), path, depth)
        if kind.name == "object" and "was" in node:
            names = set(getattr(value, "__dict__", ()))
            node["deleted"] = sorted(inventory.members.setdefault(node["was"], names) - names)

        if len(snapshot.lost) > before[1] and "was" in node and self._saves_itself(kind, value):
            while len(self.met) > before[0]:
                self.met.popitem()
            del snapshot.lost[before[1] :]
            return node if self._is_fresh else self._object(BY_STATE_DICT, value, path, depth)
        return node

    def _saves_itself(self, kind: TypeHandler, value: Any) -> bool:
        """The framework's own `state_dict` would leave out the very attribute in question."""
        is_possible = kind is not BY_STATE_DICT and BY_STATE_DICT.covers(type(value))
        return is_possible and not is_from(type(value).state_dict, self._inventory.model.packages)

    def _parts(self, parts: Parts, path: str, depth: int) -> dict[str, Any]:
        return {
            name: self._node(part, f"{path}.{name}" if name else path, depth + 1)
            for name, part in parts.items()
        }

    def _handle(self, value: Any, path: str) -> Any:
        inventory = self._inventory
        is_renewable = inventory.is_renewable(value)
        if not is_renewable and not inventory.is_handle(value):
            return self._lose(f"{path} ({_a(value)})")
        if was := self._path_when_fresh(value, path):
            self.met[id(value)] = len(self.met), value
            self._snapshot.renewed += [f"{path} ({_a(value)})"] * is_renewable
            return {"was": was, "number": len(self.met) - 1}
        if inventory.find(name := inventory.name_of(value)) is value:
            return {"named": name}
        return self._lose_latecomer(value, path)

    def _path_when_fresh(self, value: Any, path: str) -> str | None:
        if self._is_fresh and id(value) not in self._fresh_paths:
            while path in self._inventory.fresh:
                path += "'"
            self._inventory.fresh[path], self._fresh_paths[id(value)] = value, path
        return self._fresh_paths.get(id(value))

    def _lose_latecomer(self, value: Any, path: str) -> None:
        self._lose(f"{path} ({_a(value)} that init_optimizer_state did not make)")

    def _lose(self, text: str) -> None:
        self._snapshot.lost.append(text)


def _a(value: Any) -> str:
    return f"a {type(value).__name__}"
