"""Batches on the device, in any framework: what finishes them, their structure, and their parts."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from algoperf.spec import Batch, Tensor


class ArrayOps(Protocol):
    """The few operations that frameworks spell differently."""

    def float_images(self, pixels: Tensor) -> Tensor:
        """A float32 copy, with the channels where the framework wants them."""

    def per_channel(self, values: tuple[float, ...]) -> Tensor:
        """A float32 constant that broadcasts against `float_images`."""

    def previous_row(self, array: Tensor) -> Tensor:
        """Each row replaced by the one before it in its batch, cyclically."""

    def one_hot(self, labels: Tensor, num_classes: int) -> Tensor:
        """As float32."""

    def mask(self, flags: Tensor) -> Tensor:
        """Booleans as the framework's submissions expect them."""

    def floats(self, array: Tensor) -> Tensor:
        """As float32."""

    def positions(self, array: Tensor) -> Tensor:
        """The indices along its last axis."""


DevicePreprocess: TypeAlias = Callable[[ArrayOps, Batch], Batch]


class GraphsTuple(NamedTuple):
    """Graphs that lie one after another in each array. It has the fields of jraph's."""

    nodes: Tensor
    edges: Tensor
    receivers: Tensor
    senders: Tensor
    globals: Any
    n_node: Tensor
    n_edge: Tensor


def nested(batch: Batch) -> Batch:
    """A stream has flat names. Here `inputs/nodes` and the like become the graphs in `inputs`.

    `x/values` and `x/paddings` become the pair `x`.
    """
    if not any(name in batch for name in ("inputs/nodes", "inputs/values")):
        return batch
    groups: dict[str, Batch] = {}
    for name in (name for name in batch if "/" in name):
        entry, _, member = name.partition("/")
        groups.setdefault(entry, {})[member] = batch[name]
    ungrouped = {name: value for name, value in batch.items() if "/" not in name}
    return {entry: _structure(members) for entry, members in groups.items()} | ungrouped


def _structure(arrays: Batch) -> Any:
    if arrays.keys() == {"values", "paddings"}:
        return arrays["values"], arrays["paddings"]
    # A submission that uses jraph may ask `isinstance`, or match the batch with a tree of its own.
    graphs_type = getattr(sys.modules.get("jraph"), "GraphsTuple", GraphsTuple)
    return graphs_type(**arrays, globals={})


def holds_graphs(batch: Batch) -> bool:
    return getattr(batch.get("inputs"), "_fields", None) == GraphsTuple._fields


def in_parts(batch: Batch, parts: int, tree_map: Callable[..., Batch]) -> Batch:
    """Contiguous parts on a new first axis. Each is a batch, so its nodes are numbered from 0."""
    batch = tree_map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
    if not holds_graphs(batch):
        return batch
    graphs, nodes = batch["inputs"], batch["inputs"].nodes.shape[1]
    local = graphs._replace(senders=graphs.senders % nodes, receivers=graphs.receivers % nodes)
    return batch | {"inputs": local}


def micro_batches(batch: Batch, parts: int, tree_map: Callable[..., Batch]) -> Batch:
    """On a new first axis. Each has every n-th row, so that it lies on all of the batch's devices.

    Graphs have no rows in common, and are cut between their shards.
    """
    if holds_graphs(batch):
        return in_parts(batch, parts, tree_map)
    return tree_map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
