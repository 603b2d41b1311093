"""Works on batches that are already on the device, in any framework."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

from algoperf.spec import Batch, Tensor


class ArrayOps(Protocol):
    """The array operations that preprocessing on the device needs. Each back end has its own."""

    def float_images(self, pixels: Tensor) -> Tensor:
        """Returns the pixels as a float32 copy, with the channels on the framework's usual axis."""

    def per_channel(self, values: tuple[float, ...]) -> Tensor:
        """Returns a float32 constant that broadcasts against the result of `float_images`."""

    def previous_row(self, array: Tensor) -> Tensor:
        """Replaces each row with the one before it in its batch. The first row gets the last."""

    def one_hot(self, labels: Tensor, num_classes: int) -> Tensor:
        """Returns the labels as one-hot rows of float32."""

    def mask(self, flags: Tensor) -> Tensor:
        """Converts booleans to the type that the framework's submissions expect of a mask."""

    def floats(self, array: Tensor) -> Tensor:
        """Converts an array to float32."""

    def positions(self, array: Tensor) -> Tensor:
        """Returns 0, 1, 2, ... for the positions along the array's last axis."""


# The last stage of input, which runs on the device. Normalising images is an example.
DevicePreprocess: TypeAlias = Callable[[ArrayOps, Batch], Batch]


class GraphsTuple(NamedTuple):
    """A batch of graphs, concatenated in each array, with the fields of `jraph.GraphsTuple`."""

    nodes: Tensor
    edges: Tensor
    receivers: Tensor
    senders: Tensor
    globals: Any
    n_node: Tensor
    n_edge: Tensor


def nested(batch: Batch) -> Batch:
    """Turns a stream's flat names into the nested batch that a submission sees.

    `inputs/nodes` and the like become one `GraphsTuple` under `inputs`. `x/values` and `x/paddings`
    become a pair under `x`. `x.a` and `x.b` become a dict under `x`, and `x.0` and `x.1` a tuple.
    """
    if "inputs" not in batch or "targets" not in batch:
        batch = _grouped_by_dots(batch)
    if not any(name in batch for name in ("inputs/nodes", "inputs/values")):
        return batch
    groups: dict[str, Batch] = {}
    for name in (name for name in batch if "/" in name):
        entry, _, member = name.partition("/")
        groups.setdefault(entry, {})[member] = batch[name]
    ungrouped = {name: value for name, value in batch.items() if "/" not in name}
    return {entry: _structure(members) for entry, members in groups.items()} | ungrouped


def _grouped_by_dots(batch: Batch) -> Batch:
    """Gathers the arrays of a user's examples whose inputs or targets have several parts."""
    groups: dict[str, Any] = {}
    for name in (name for name in batch if "." in name):
        entry, _, key = name.partition(".")
        groups.setdefault(entry, {})[key] = batch[name]
    for entry, members in groups.items():
        if all(map(str.isdecimal, members)):
            groups[entry] = tuple(members[key] for key in sorted(members, key=int))
    return {name: value for name, value in batch.items() if "." not in name} | groups


def _structure(arrays: Batch) -> Any:
    """Returns one entry's arrays as a pair of values and paddings, or else as graphs."""
    if arrays.keys() == {"values", "paddings"}:
        return arrays["values"], arrays["paddings"]
    # If the submission has imported jraph, it gets jraph's own class. It may test for that class
    # with `isinstance`, or map over the batch together with a jraph tree of its own.
    graphs_type = getattr(sys.modules.get("jraph"), "GraphsTuple", GraphsTuple)
    return graphs_type(**arrays, globals={})


def holds_graphs(batch: Batch) -> bool:
    return getattr(batch.get("inputs"), "_fields", None) == GraphsTuple._fields


def in_parts(batch: Batch, parts: int, tree_map: Callable[..., Batch]) -> Batch:
    """Splits a batch into contiguous parts, which are stacked on a new first axis.

    Each part is a batch in its own right, so the nodes of its graphs are numbered from 0.
    """
    batch = tree_map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
    if not holds_graphs(batch):
        return batch
    graphs, nodes = batch["inputs"], batch["inputs"].nodes.shape[1]
    local = graphs._replace(senders=graphs.senders % nodes, receivers=graphs.receivers % nodes)
    return batch | {"inputs": local}


def micro_batches(batch: Batch, parts: int, tree_map: Callable[..., Batch]) -> Batch:
    """Splits a batch into micro-batches, which are stacked on a new first axis.

    Each takes every n-th row, so that it is spread over all the devices that hold the batch. Graphs
    cannot be split by row, so they are split between their shards.
    """
    if holds_graphs(batch):
        return in_parts(batch, parts, tree_map)
    return tree_map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
