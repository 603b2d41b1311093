"""Defines the task, the model's config and the variants of `criteo1tb`."""

import functools
from dataclasses import dataclass
from typing import Any

from algoperf import spec
from algoperf.data.datasets import criteo
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import Epochs, epoch_length
from algoperf.data.pipeline.shuffling import EpochSampler, ShuffledFiles
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Source, Splits
from algoperf.workloads.task import Task, require_metric, require_positive, variants

LAYER_NORM_EPS = 1e-6
TABLE_CHUNKS = 4  # The PyTorch model stores its embedding table as this many parameters.


@dataclass(frozen=True, kw_only=True)
class DlrmConfig:
    """Holds the sizes and switches of DLRM. The defaults are those of `criteo1tb`."""

    vocab_size: int = 4_194_304
    embed_dim: int = 128
    mlp_bottom_dims: tuple[int, ...] = (512, 256, 128)
    mlp_top_dims: tuple[int, ...] = (1024, 1024, 512, 256, 1)
    use_layer_norm: bool = False
    use_resnet: bool = False
    embedding_init_multiplier: float | None = None  # None means 1 / sqrt(vocab_size).

    def __post_init__(self) -> None:
        require_positive(self, "vocab_size", "embed_dim", "mlp_bottom_dims", "mlp_top_dims")
        bottom, (*top, outputs) = self.mlp_bottom_dims, self.mlp_top_dims
        if self.vocab_size % TABLE_CHUNKS:
            raise ValueError(
                f"vocab_size is {self.vocab_size}, but must be a multiple of {TABLE_CHUNKS}"
            )
        if not top or outputs != 1:
            raise ValueError(
                f"mlp_top_dims is {self.mlp_top_dims}, but must have a hidden width, and end in 1"
            )
        if not self.use_resnet and bottom[-1] != self.embed_dim:
            raise ValueError(
                f"mlp_bottom_dims is {bottom}, but must end in embed_dim ({self.embed_dim})"
            )
        if self.use_resnet and (self.use_layer_norm or len({*bottom}) > 1 or len({*top}) > 1):
            raise ValueError(
                "with use_resnet, all hidden layers of an MLP must have the same width, and "
                "use_layer_norm must be false"
            )

    @property
    def table_scale(self) -> float:
        """Returns the upper end of the uniform distribution that initialises the embeddings."""
        multiplier = self.embedding_init_multiplier
        return self.vocab_size**-0.5 if multiplier is None else multiplier


@dataclass(frozen=True, kw_only=True)
class CriteoTask(Task):
    """Reads the Criteo click logs, and measures the loss."""

    higher_is_better: bool = False
    loss_type: spec.LossType = spec.LossType.SIGMOID_CROSS_ENTROPY
    num_train_examples: int = criteo.TRAIN_ROWS
    num_validation_examples: int = criteo.VALIDATION_ROWS
    num_test_examples: int | None = criteo.TEST_ROWS
    eval_batch_size: int = 131_072

    def __post_init__(self) -> None:
        super().__post_init__()
        require_metric(self, "loss")

    def open_splits(self, data: DataOptions) -> Splits:
        return criteo.open_criteo(data)

    def fake_splits(self) -> Splits:
        return self.splits_from(criteo.fake_criteo)

    def eval_train(self, train: Source, count: int) -> Source:
        """Returns `count` rows of the training files, taken in one fixed random order of files."""
        assert isinstance(train, criteo.CriteoSource)
        files = rng.permutation(rng.derive_seed("eval_train"), len(train.span_ends))
        return train.with_spans_in(files).at_most(count)

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        """Returns the training batches, with the files shuffled but not the rows within them.

        That is the benchmark's order. Shuffling the rows would make it another optimisation
        problem.
        """
        assert isinstance(train, criteo.CriteoSource)
        files = functools.partial(ShuffledFiles, train.span_ends)
        epochs = Epochs(files, epoch_length(len(train), batch_size), seed)
        return Stream(source=train, sampler=EpochSampler(epochs, batch_size))


_TINY = {"vocab_size": 1024, "embed_dim": 8, "mlp_bottom_dims": (8, 8), "mlp_top_dims": (16, 16, 1)}
_VARIANTS: dict[str, dict[str, Any]] = {
    "criteo1tb": {},
    "criteo1tb_test": {"vocab_size": 65_536},
    "criteo1tb_layernorm": {"use_layer_norm": True},
    "criteo1tb_embed_init": {"embedding_init_multiplier": 1.0},
    "criteo1tb_resnet": {
        "use_resnet": True,
        "mlp_bottom_dims": (256, 256, 256),
        "mlp_top_dims": (256, 256, 256, 256, 1),
    },
}

TASKS = variants(CriteoTask, DlrmConfig(), _VARIANTS, step_hint_batch_size=262_144, tiny=_TINY)
