"""Walks a state, and writes it down as a JSON tree and a set of arrays.

In the tree, None, numbers and strings stand for themselves, and a list stands for a tuple. Every
other node is a dict. Its keys are part of the checkpoint format, so they keep their spelling:

    kind          The name of the object's `TypeHandler`.
    core          The object's `init_args`.
    members       The object's `state`.
    class         The name of its class, if it has to be made anew.
    was           Its path in the fresh state, if that object can be reused.
    deleted       The attributes that it has lost since it was fresh.
    number        Its number, by which a later node can refer to it.
    same as       The number of an object that came earlier.
    given, id of  The name of an external object, for the object itself or for its `id()`.
    named         The name of a class or a function.
    entries       The keys and values of a mapping.
    array         The name of an array in the same file, with a `dtype` if .npy has none for it.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from algoperf.backends.serialization.addresses import Address, find_addresses, tensors_on_arrays
from algoperf.backends.serialization.handlers import (
    PLAIN_TYPES,
    ArrayData,
    Entries,
    Parts,
    TypeHandler,
)
from algoperf.backends.serialization.registry import ObjectRegistry, is_from
from algoperf.backends.serialization.state_dicts import has_state_dict

MAX_DEPTH = 100
_MIN_ADDRESS = 1 << 20  # No system puts objects below this.


@dataclass
class Snapshot:
    """Holds an encoded state whose arrays are still on the device.

    It must be used before the state changes again.

    Attributes:
        tree: The JSON tree.
        arrays: The arrays to be fetched, each with the node that refers to it.
        leaves: Each plain value and each `ArrayData`, by its path in the state.
        lost: Descriptions of what could not be saved. With any of these, a resume is impossible.
        renewed: Descriptions of what a resume takes unchanged from the fresh state, such as a lock.
    """

    tree: dict[str, Any] = field(default_factory=dict)
    arrays: list[tuple[dict[str, Any], ArrayData]] = field(default_factory=list)
    leaves: dict[str, Any] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)
    renewed: list[str] = field(default_factory=list)

    def fetch(self) -> dict[str, np.ndarray]:
        """Returns the arrays of the state's file: `tree` as JSON, and the others by number."""
        arrays = {}
        for node, array_data in self.arrays:
            array = array_data.fetch()
            if array.dtype.isbuiltin == 2:  # .npy has no name for an added type such as bfloat16.
                node["dtype"], array = array.dtype.name, array.view(f"u{array.itemsize}")
            arrays[node["array"]] = array
        return {"tree": np.frombuffer(json.dumps(self.tree).encode(), np.uint8), **arrays}

    def fingerprint(self) -> str:
        """Returns a text that differs between ranks whose states differ."""
        return json.dumps([self.tree, [array_data.checksum() for _, array_data in self.arrays]])

    def checksums(self) -> dict[str, int]:
        """Returns a checksum of each leaf by its path, to show where two ranks differ."""
        return {
            path: leaf.checksum() if type(leaf) is ArrayData else zlib.crc32(repr(leaf).encode())
            for path, leaf in self.leaves.items()
        }


def register_objects(registry: ObjectRegistry, roots: Parts) -> list[Any]:
    """Records the objects of a fresh state in the registry, and returns them.

    A resume fills in place those that training has kept in the state.
    """
    encoder = _walk(registry, roots, is_fresh=True)
    leaves = encoder.snapshot.leaves.items()
    registry.fresh_values |= {
        path: repr(value) for path, value in leaves if type(value) is not ArrayData
    }
    return encoder.objects()


def encode(registry: ObjectRegistry, roots: Parts) -> Snapshot:
    """Returns a snapshot of the named values, without copying any array yet."""
    encoder = _walk(registry, roots, is_fresh=False)
    fresh_ids = set(map(id, registry.fresh.values()))
    pairs = tensors_on_arrays(encoder.objects())
    if any(not fresh_ids.issuperset(map(id, pair)) for pair in pairs):
        encoder.snapshot.lost.append("the memory that a tensor shares through torch.from_numpy")
    return encoder.snapshot


def _walk(registry: ObjectRegistry, roots: Parts, *, is_fresh: bool) -> "_Encoder":
    """Makes a pass over a state, and a second one if some of its keys prove to be addresses."""
    registered = dict(registry.fresh)
    encoder = _Encoder(registry, roots, is_fresh=is_fresh, addresses={})
    owners = [*registry.externals().values(), *encoder.objects()]
    if addresses := find_addresses(encoder.large_keys, owners):
        registry.fresh = registered
        return _Encoder(registry, roots, is_fresh=is_fresh, addresses=addresses)
    return encoder


def drop_replaced_objects(registry: ObjectRegistry, roots: Parts) -> None:
    """Drops from the registry the fresh objects that are no longer in the state.

    Otherwise the initial arrays, which the steps have replaced, would keep their device memory.
    """
    encoder = _Encoder(registry, roots, is_fresh=False, addresses={})
    for path, value in list(registry.fresh.items()):
        if id(value) not in encoder.visited and not callable(value):
            del registry.fresh[path]


class _Encoder:
    """Holds the results of one pass over a state, which it makes when it is created.

    With `is_fresh`, the pass also registers the objects that it meets. A number among the
    `addresses` is saved as the address of its owner.
    """

    def __init__(
        self,
        registry: ObjectRegistry,
        roots: Parts,
        *,
        is_fresh: bool,
        addresses: Mapping[int, Address],
    ) -> None:
        self._addresses = addresses
        self.large_keys: set[int] = set()  # These may be addresses.
        self._registry = registry
        self._is_fresh = is_fresh
        self._externals = registry.externals()
        self._external_names = {
            id(value): name for name, value in reversed(self._externals.items())
        }
        self._fresh_paths = {id(value): path for path, value in registry.fresh.items()}
        self.snapshot = Snapshot()
        # This maps an object's id to its number and the object. Holding the object keeps Python
        # from reusing its id.
        self.visited: dict[int, tuple[int, Any]] = {}
        self.snapshot.tree = {name: self._node(root, name, 0) for name, root in roots.items()}

    def objects(self) -> list[Any]:
        """Returns the objects that the pass has met."""
        return [value for _, value in self.visited.values()]

    def _node(self, value: Any, path: str, depth: int) -> Any:
        """Returns the JSON node for a value. What cannot be saved is listed as lost."""
        if type(value) is int:
            if value in self._external_names:  # For example, the key in `state[id(parameter)]`.
                return {"id of": self._external_names[value]}
            value = self._addresses.get(value, value)
        if type(value) in PLAIN_TYPES:
            self.snapshot.leaves[path] = value
            return value
        if id(value) in self._external_names:
            return {"given": self._external_names[id(value)]}
        if id(value) in self.visited:
            return {"same as": self.visited[id(value)][0]}
        if depth > MAX_DEPTH:
            return self._mark_lost(f"{path[:80]}... (nested over {MAX_DEPTH} deep)")
        if type(value) is tuple:
            return [self._node(v, f"{path}[{i}]", depth + 1) for i, v in enumerate(value)]
        if type(value) is Entries:
            return {"entries": [self._entry(*e, path, i, depth) for i, e in enumerate(value)]}
        if type(value) is ArrayData:
            return self._array(value, path)
        try:
            if self._is_fresh and callable(value):
                self._registry.register_code(value)
            is_fresh = self._is_fresh or id(value) in self._fresh_paths
            if handler := self._registry.handler_for(value, is_fresh=is_fresh):
                return self._object(handler, value, path, depth)
            return self._reference(value, path)
        except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:
            return self._mark_lost(
                f"{path} ({_describe(value)}, which raised {error!r} when it was read)"
            )

    def _entry(self, key: Any, item: Any, path: str, index: int, depth: int) -> list[Any]:
        """Returns the nodes for one key of a mapping and its value."""
        name = self._external_names.get(key if type(key) is int else id(key))
        self._note_large_keys(key)
        is_stable = type(key) in PLAIN_TYPES and key not in self._addresses
        label = f"<{name}>" if name else repr(key) if is_stable else f"<key {index}>"
        path = f"{path}[{label}]"
        return [self._node(key, f"{path} (the key)", depth + 1), self._node(item, path, depth + 1)]

    def _note_large_keys(self, key: Any) -> None:
        """Notes the numbers in a mapping's key, or in a set, that could be addresses."""
        if type(key) in (tuple, set, frozenset):
            for part in key:
                self._note_large_keys(part)
        elif type(key) is int and key >= _MIN_ADDRESS and key not in self._external_names:
            self.large_keys.add(key)

    def _array(self, array_data: ArrayData, path: str) -> Any:
        node = {"array": str(len(self.snapshot.arrays))}
        self.snapshot.arrays.append((node, array_data))
        self.snapshot.leaves[path] = array_data
        return node

    def _object(self, handler: TypeHandler, value: Any, path: str, depth: int) -> Any:
        """Returns the node for a value that has a handler.

        If parts of it cannot be saved, it falls back on the value's own `state_dict`, if any.
        """
        registry, start = self._registry, self._position()
        self._note_large_keys(value)
        node: dict[str, Any] = {"kind": handler.name}
        if self._is_fresh and handler.stores_class:
            registry.register_class(type(value))
        if handler.reuse and (fresh_path := self._path_when_fresh(value, path)):
            node["was"] = fresh_path
        elif handler.stores_class:
            node["class"] = registry.name_of(type(value))
            if registry.find(node["class"]) is not type(value):
                return self._mark_lost_late_object(value, path)
        elif handler.make is None:
            return self._mark_lost_late_object(value, path)
        node["core"] = self._parts(handler.init_args(value), path, depth)
        node["number"] = len(self.visited)
        self.visited[id(value)] = node["number"], value
        node["members"] = self._parts(handler.state(value), path, depth)
        for name, part in handler.optional_state(value).items():
            position = self._position()
            part_node = self._node(part, f"{path}.{name}", depth + 1)
            if not self._undo_if_lost(position):
                node["members"][name] = part_node
        if handler.name == "object" and "was" in node:
            names = set(getattr(value, "__dict__", ()))
            node["deleted"] = sorted(
                registry.attribute_names.setdefault(node["was"], names) - names
            )

        can_fall_back = "was" in node and self._saves_itself(handler, value)
        if can_fall_back and self._undo_if_lost(start) and not self._is_fresh:
            return self._object(registry.by_state_dict, value, path, depth)
        return node

    def _position(self) -> tuple[int, int, int]:
        """Returns how far the pass has come, for `_undo_if_lost`."""
        return len(self.snapshot.lost), len(self.snapshot.arrays), len(self.visited)

    def _undo_if_lost(self, position: tuple[int, int, int]) -> bool:
        """Goes back to an earlier position if something has been lost since, and says if so."""
        lost_count, array_count, visited_count = position
        if len(self.snapshot.lost) == lost_count:
            return False
        del self.snapshot.lost[lost_count:], self.snapshot.arrays[array_count:]
        while len(self.visited) > visited_count:
            self.visited.popitem()
        return True

    def _saves_itself(self, handler: TypeHandler, value: Any) -> bool:
        """Returns whether the value has a `state_dict` of the user's own, or of a library's.

        One inherited from the framework does not count: it would silently leave out the attribute
        that could not be saved.
        """
        is_possible = handler is not self._registry.by_state_dict and has_state_dict(type(value))
        return is_possible and not is_from(type(value).state_dict, self._registry.model.packages)

    def _parts(self, parts: Parts, path: str, depth: int) -> dict[str, Any]:
        return {
            name: self._node(part, f"{path}.{name}" if name else path, depth + 1)
            for name, part in parts.items()
        }

    def _reference(self, value: Any, path: str) -> Any:
        """Returns a node that refers to a value with no handler, such as a function or a lock."""
        registry = self._registry
        is_renewable = registry.is_renewable(value)
        if not is_renewable and not registry.is_stateless(value):
            return self._mark_lost(f"{path} ({_describe(value)})")
        if fresh_path := self._path_when_fresh(value, path):
            self.visited[id(value)] = len(self.visited), value
            if is_renewable:
                self.snapshot.renewed.append(f"{path} ({_describe(value)})")
            return {"was": fresh_path, "number": len(self.visited) - 1}
        if registry.find(name := registry.name_of(value)) is value:
            return {"named": name}
        return self._mark_lost_late_object(value, path)

    def _path_when_fresh(self, value: Any, path: str) -> str | None:
        """Returns the value's path in the fresh state, or None if it was made later."""
        if self._is_fresh and id(value) not in self._fresh_paths:
            while path in self._registry.fresh:
                path += "'"
            self._registry.fresh[path], self._fresh_paths[id(value)] = value, path
        return self._fresh_paths.get(id(value))

    def _mark_lost_late_object(self, value: Any, path: str) -> None:
        self._mark_lost(f"{path} ({_describe(value)} that init_optimizer_state did not make)")

    def _mark_lost(self, text: str) -> None:
        self.snapshot.lost.append(text)


def _describe(value: Any) -> str:
    return f"a {type(value).__name__}"
