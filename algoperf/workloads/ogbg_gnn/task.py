"""Defines the task, the model's config and the variants of `ogbg`.

Graphs differ in size, so they are packed into shards of a fixed size, and a batch is several
shards. "The shards of ogbg" in docs/workloads.md gives the rules for that.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf import rules, spec
from algoperf.data.datasets import ogbg
from algoperf.data.datasets.ogbg import OgbgSource, Shard
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.batches import ArrayOps, DevicePreprocess
from algoperf.data.pipeline.packing import PackSampler, greedy_packs
from algoperf.data.pipeline.samplers import Epochs
from algoperf.data.pipeline.shuffling import interleaved, shuffle_buffer
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Arrays, Source, Splits
from algoperf.errors import UsageError
from algoperf.workloads.ogbg_gnn.precision import mean_average_precision
from algoperf.workloads.task import Task, require_metric, require_positive, variants

LAYER_NORM_EPS = 1e-6

# The benchmark reads 8 files side by side, in tensorflow-datasets' blocks, into a shuffle buffer.
_FILES, _BLOCK, _SHUFFLE_BUFFER_SIZE = 8, 16, 32_768


@dataclass(frozen=True, kw_only=True)
class GnnConfig:
    """Holds the sizes and the activation of the graph network. The defaults are those of `ogbg`."""

    latent_dim: int = 256
    hidden_dims: tuple[int, ...] = (256,)
    num_message_passing_steps: int = 5
    activation_fn_name: str = "relu"

    def __post_init__(self) -> None:
        require_positive(self, "latent_dim", "hidden_dims", "num_message_passing_steps")
        if self.activation_fn_name not in ("relu", "gelu", "silu"):
            raise ValueError(
                f"activation_fn_name is {self.activation_fn_name!r}, but must be relu, gelu or silu"
            )


@dataclass(frozen=True, kw_only=True)
class OgbgTask(Task):
    """Packs ogbg-molpcba's graphs into shards, and measures the mean average precision."""

    default_dropout_rate = 0.1
    collected = ("scores", "labels")

    higher_is_better: bool = True
    loss_type: spec.LossType = spec.LossType.SOFTMAX_CROSS_ENTROPY  # As the benchmark declares it.
    num_train_examples: int = 350_343
    num_validation_examples: int = 43_793
    num_test_examples: int | None = 43_793
    num_eval_train_examples: int | None = 43_793
    eval_batch_size: int = 32_768

    num_shards: int  # A training batch has this many, whatever the number of devices.
    # Evals score the graphs that fit in one batch of this shape, unless `score_whole_splits`.
    num_scored_shards: int
    scored_batch_size: int = 32_768
    score_whole_splits: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_metric(self, "mean_average_precision", "accuracy", "loss")
        require_positive(self, "num_shards", "num_scored_shards")
        if self.scored_batch_size < self.num_scored_shards:
            raise ValueError(
                f"scored_batch_size is {self.scored_batch_size}, but must be at least "
                f"num_scored_shards ({self.num_scored_shards})"
            )

    def open_splits(self, data: DataOptions) -> Splits:
        return ogbg.open_ogbg(data)

    def fake_splits(self) -> Splits:
        return self.splits_from(ogbg.fake_ogbg)

    def scored(self, held_out: Source) -> Source:
        """Returns only as many graphs as fill the first batch, as the published results do."""
        assert isinstance(held_out, OgbgSource)
        if self.score_whole_splits:
            return held_out
        shard, sizes = self._scored_shard, held_out.sizes()
        _require_room(sizes, shard, self.num_scored_shards, "scored_batch_size")
        packs = _packs(np.arange(len(sizes)), sizes, shard)
        return held_out.at_most(sum(map(len, itertools.islice(packs, self.num_scored_shards))))

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        assert isinstance(train, OgbgSource)
        self._require_whole_shards(batch_size, devices)
        shard, sizes = Shard.of(batch_size // self.num_shards), train.sizes()
        _require_room(sizes, shard, self.num_shards, "batch size")

        def epoch(seed: int) -> np.ndarray:
            read_order = interleaved(len(sizes), _FILES, _BLOCK, rng.derive_seed(seed, "files"))
            return shuffle_buffer(read_order, _SHUFFLE_BUFFER_SIZE, seed)

        epochs = Epochs(epoch, len(sizes), seed)

        def packs(first: int) -> Iterator[np.ndarray]:
            return itertools.islice(_packs(epochs, sizes, shard), first, None)

        sampler = PackSampler(packs, self.num_shards, shard.graphs)
        return Stream(source=train.in_shards(shard), sampler=sampler)

    def eval_stream(self, source: Source, batch_size: int, devices: int = 1) -> Stream:
        """Returns eval batches with one shard for each device.

        A shard is no larger than a scored one, unless a graph needs more room. The metrics do not
        depend on how the graphs are batched.
        """
        assert isinstance(source, OgbgSource)
        # A shard can run out of nodes or edges before it has all its graphs. So a batch that is
        # meant to hold the whole split gets twice the room.
        shard_graphs = batch_size // devices * (2 if batch_size >= len(source) else 1)
        sizes = source.sizes()
        shard = Shard.of(max(min(shard_graphs, self._scored_shard.graphs), _smallest_shard(sizes)))
        packs = list(_packs(np.arange(len(sizes)), sizes, shard))
        packs += [np.arange(0)] * (-len(packs) % devices)
        sampler = PackSampler(
            lambda first: itertools.islice(itertools.cycle(packs), first, None),
            devices,
            shard.graphs,
        )
        return Stream(source=source.in_shards(shard), sampler=sampler, stop=len(packs) // devices)

    def split_metrics(self, rows: Arrays, source: Source) -> dict[str, float]:
        return {"mean_average_precision": mean_average_precision(rows["scores"], rows["labels"])}

    @property
    def finish(self) -> DevicePreprocess:
        return _preprocess_on_device

    @property
    def smallest_batch_size(self) -> int:
        return self.num_shards

    @property
    def _scored_shard(self) -> Shard:
        return Shard.of(self.scored_batch_size // self.num_scored_shards)

    def _require_whole_shards(self, batch_size: int, devices: int) -> None:
        """Raises UsageError unless the batch divides into shards, and those among the devices."""
        shards = self.num_shards
        if shards % devices:
            by_version = {v: rules.load(v).workloads["ogbg"]["num_shards"] for v in rules.VERSIONS}
            usable_versions = [
                version for version, count in by_version.items() if count % devices == 0
            ]
            other_rules = f", pass --rules={usable_versions[-1]}" if usable_versions else ""
            raise UsageError(
                f"A batch of ogbg has {shards} shards, which do not divide among {devices} "
                f"devices. Use a number that divides {shards}{other_rules}, or depart from the "
                f"""rules with --workload_config='{{"num_shards": {devices}}}'."""
            )
        if batch_size % shards:
            raise UsageError(
                f"Batch size {batch_size} does not divide among the {shards} shards of ogbg; use "
                f"{-(-batch_size // shards) * shards}."
            )


def _packs(order: np.ndarray | Epochs, sizes: np.ndarray, shard: Shard) -> Iterator[np.ndarray]:
    """Yields the indices of the graphs in each shard, filling the shards in the given order."""
    return greedy_packs(order, sizes, (shard.nodes, shard.edges), shard.graphs)


def _smallest_shard(sizes: np.ndarray) -> int:
    """Returns the size, in graphs, of the smallest shard that the largest graph fits in."""
    nodes, edges = sizes.max(axis=0).tolist()
    return max(-(-nodes // ogbg.NODES_PER_GRAPH), -(-edges // ogbg.EDGES_PER_GRAPH))


def _require_room(sizes: np.ndarray, shard: Shard, shards: int, setting: str) -> None:
    """Raises UsageError if the largest graph does not fit in a shard."""
    if (needed := _smallest_shard(sizes)) > shard.graphs:
        nodes, edges = sizes.max(axis=0).tolist()
        raise UsageError(
            f"There are graphs of up to {nodes} nodes and {edges} edges, but each of {shards} "
            f"shards holds {shard.nodes} nodes and {shard.edges} edges. Use a {setting} of at "
            f"least {needed * shards}."
        )


def _preprocess_on_device(ops: ArrayOps, block: spec.Batch) -> spec.Batch:
    """Makes the mask of known labels, and points each edge at its nodes' rows in the whole batch.

    Those rows depend on where the edge's shard lies in the batch. A host cannot know that, because
    a TPU pod need not list its devices host by host.
    """
    nodes, edges = (block[f"inputs/{name}"].shape[-2] for name in ("nodes", "edges"))
    shards = ogbg.shard_count(nodes, edges, block["inputs/n_node"].shape[-1])
    first_node_E = ops.positions(block["inputs/senders"]) // (edges // shards) * (nodes // shards)
    ends = ("inputs/senders", "inputs/receivers")
    renumbered_ends = {name: block[name] % (nodes // shards) + first_node_E for name in ends}
    return block | renumbered_ends | {"weights": ops.mask(block["weights"])}


def require_label_shapes(labels: spec.Tensor, logits: spec.Tensor, mask: spec.Tensor) -> None:
    shapes = [None if array is None else tuple(array.shape) for array in (labels, logits, mask)]
    if len(set(shapes)) > 1 or logits.ndim != 2:
        raise ValueError(
            f"The labels, logits and mask must all be [graphs, tasks], but are {shapes}. The mask "
            "is batch['weights']."
        )


_VARIANTS: dict[str, dict[str, Any]] = {
    "ogbg": {},
    "ogbg_gelu": {"activation_fn_name": "gelu"},
    "ogbg_silu": {"activation_fn_name": "silu"},
    "ogbg_model_size": {
        "latent_dim": 128,
        "hidden_dims": (256, 256),
        "num_message_passing_steps": 3,
    },
}

TASKS = variants(
    OgbgTask,
    GnnConfig(),
    _VARIANTS,
    step_hint_batch_size=512,
    tiny={"latent_dim": 16, "hidden_dims": (16,), "num_message_passing_steps": 1},
)
