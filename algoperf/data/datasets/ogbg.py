"""Reads OGB's molecules in their prepared form, and pads packs of them into shards.

Here a shard is not a file. It is a group of graphs that is padded to a fixed size, and a batch is
several shards, one after another.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from algoperf.data.formats.ragged import ranges, starts
from algoperf.data.formats.tables import MemoryPart, Part, Table, open_prepared
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import PADDING
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Splits

ATOM_FEATURES, BOND_FEATURES, TASKS = 9, 3, 128
NODES_PER_GRAPH, EDGES_PER_GRAPH = 26, 56
MISSING = -1  # The label of a task for which a molecule was not measured.
SPLITS = ("train", "validation", "test")

_ARRAYS = {"counts", "labels", "atoms", "bonds", "bond_ends"}
_FAKE_GRAPHS = 64


class Shard(NamedTuple):
    """The capacity of a shard, not counting the extra node and graph that hold its padding."""

    graphs: int
    nodes: int
    edges: int

    @classmethod
    def of(cls, graphs: int) -> Self:
        """Returns the capacity that the benchmark allows for this many graphs."""
        return cls(graphs, NODES_PER_GRAPH * graphs, EDGES_PER_GRAPH * graphs)


def shard_count(nodes: int, edges: int, graphs: int) -> int:
    """Returns how many shards lie one after another in a batch of these sizes.

    Each shard has one node and one graph for its padding, so the sizes tell. Graphs that were
    batched in any other way count as one shard.
    """
    shards = graphs - edges // EDGES_PER_GRAPH
    if not 0 < shards < graphs or graphs % shards:
        return 1
    shard = Shard.of(graphs // shards - 1)
    return shards if (nodes, edges) == (shards * (shard.nodes + 1), shards * shard.edges) else 1


class OgbgSource(Table):
    """The molecules of one split, which is a single part that is read whole.

    `counts` has each graph's numbers of atoms and bonds. The arrays of atoms and of bonds hold one
    graph after another. Only the source that `in_shards` returns can be loaded.
    """

    def __init__(self, parts: Sequence[Part], tasks: int = TASKS) -> None:
        super().__init__(parts)
        (part,) = parts
        self.examples_ahead = 0  # The part is fetched here, so there is nothing to read ahead.
        self._tasks = tasks
        self._arrays = part.request().result()
        self._counts = self._arrays["counts"].astype(np.int64)
        self._firsts = starts(self._counts)

    def sizes(self) -> np.ndarray:
        """Returns the numbers of nodes and of directed edges in each graph."""
        return self._counts[self.locate(np.arange(len(self)))[1]] * (1, 2)

    def in_shards(self, shard: Shard) -> Self:
        """Returns a source that loads each pack of graphs as one shard of this capacity."""
        source, index, number = copy.copy(self), np.dtype(np.int32), np.dtype(np.float32)
        source.fields = {
            "inputs/nodes": ((shard.nodes + 1, ATOM_FEATURES), number),
            "inputs/edges": ((shard.edges, BOND_FEATURES), number),
            **dict.fromkeys(("inputs/senders", "inputs/receivers"), ((shard.edges,), index)),
            **dict.fromkeys(("inputs/n_node", "inputs/n_edge"), ((shard.graphs + 1,), index)),
            "targets": ((shard.graphs + 1, self._tasks), number),
            "weights": ((shard.graphs + 1, self._tasks), np.dtype(bool)),
        }
        return source

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        return _OgbgLoad(self, indices)

    def collate(self, block: Arrays, first_row: int) -> Arrays:
        """Joins the shards of each batch into one list of graphs, and renumbers their nodes."""
        _, shards, nodes, _ = block["inputs/nodes"].shape
        offsets = nodes * np.arange(first_row, first_row + shards, dtype=np.int32)[:, None]
        ends = {name: block[name] + offsets for name in ("inputs/senders", "inputs/receivers")}
        return {
            name: array.reshape(len(array), -1, *array.shape[3:])
            for name, array in (block | ends).items()
        }

    def load_shard(self, graphs: np.ndarray, out: Arrays) -> None:
        """Fills one shard's arrays with these graphs. An extra graph takes up the unused room."""
        (atoms, bonds), (first_atoms, first_bonds) = self._counts[graphs].T, self._firsts[graphs].T
        for name, sizes, padded in (("n_node", atoms, "nodes"), ("n_edge", 2 * bonds, "edges")):
            padding = len(out[f"inputs/{padded}"]) - sizes.sum()
            out[f"inputs/{name}"][: len(graphs) + 1] = np.append(sizes, padding)
        nodes = self._arrays["atoms"].take(ranges(first_atoms, atoms), axis=0)
        out["inputs/nodes"][: len(nodes)] = nodes

        # A graph's edges are all its bonds as they are stored, and then all of them reversed.
        halves = bonds.repeat(2)
        edge_bonds = ranges(first_bonds.repeat(2), halves)
        is_reversed = np.tile([0, 1], len(graphs)).repeat(halves)
        first_node = starts(atoms).repeat(2 * bonds)
        out["inputs/edges"][: len(edge_bonds)] = self._arrays["bonds"].take(edge_bonds, axis=0)
        for name, end in (("inputs/senders", is_reversed), ("inputs/receivers", 1 - is_reversed)):
            out[name][: len(edge_bonds)] = first_node + self._arrays["bond_ends"][edge_bonds, end]
            out[name][len(edge_bonds) :] = len(nodes)

        labels = self._arrays["labels"][graphs]
        out["targets"][: len(graphs), : labels.shape[1]] = labels == 1
        out["weights"][: len(graphs), : labels.shape[1]] = labels != MISSING


@dataclass
class _OgbgLoad(Load):
    """Loads each pack of graphs as one shard, into one row of the arrays."""

    source: OgbgSource
    packs: np.ndarray

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        for row, pack in enumerate(self.packs):
            graphs = self.source.locate(pack[pack != PADDING])[1]
            self.source.load_shard(graphs, {name: array[row] for name, array in out.items()})


def reordered(arrays: Arrays, graphs: np.ndarray) -> Arrays:
    """Returns the arrays of a part with only these graphs, in this order."""
    counts = arrays["counts"].astype(np.int64)
    atoms, bonds = map(ranges, starts(counts)[graphs].T, counts[graphs].T)
    rows = {"counts": graphs, "labels": graphs, "atoms": atoms, "bonds": bonds, "bond_ends": bonds}
    return {name: arrays[name][indices] for name, indices in rows.items()}


def open_ogbg(data: DataOptions) -> Splits:
    """Opens the train, validation and test splits."""
    prepared = open_prepared(data, "ogbg", dict.fromkeys(SPLITS, _ARRAYS))
    train, validation, test = (OgbgSource(prepared.splits[split]) for split in SPLITS)
    tasks = train.parts[0].shapes["labels"][1]
    remarks = [f"there are labels for {tasks} of the {TASKS} tasks"] if tasks != TASKS else []
    return prepared.as_splits(train, validation, test, *remarks)


def fake_ogbg(split: str, count: int) -> OgbgSource:
    """Returns `count` random rings of atoms for --fake_data. Each fits the smallest shard."""
    integers = functools.partial(rng.fake_integers, split)
    sizes = NODES_PER_GRAPH - integers("sizes", 0, 8, _FAKE_GRAPHS)
    atom = ranges(np.zeros_like(sizes), sizes)
    arrays = {
        "counts": np.stack([sizes, sizes], axis=1),
        "labels": integers("labels", MISSING, 2, _FAKE_GRAPHS, TASKS),
        "atoms": integers("atoms", 0, 8, len(atom), ATOM_FEATURES),
        "bonds": integers("bonds", 0, 4, len(atom), BOND_FEATURES),
        "bond_ends": np.stack([atom, (atom + 1) % sizes.repeat(sizes)], axis=1),
    }
    return OgbgSource([MemoryPart(_FAKE_GRAPHS, arrays)]).repeated_to(count)
