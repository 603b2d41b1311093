"""Defines the task, the model's config and the variants of `librispeech_conformer`."""

from dataclasses import dataclass
from typing import Any

from algoperf.workloads.common.speech.task import TINY, SpeechConfig, SpeechTask
from algoperf.workloads.task import require_positive, variants

EXPANSION = 4  # An MLP's hidden layer is this many times as wide as the model.
KERNEL_FRAMES = 5  # The depthwise convolution spans this many frames.


@dataclass(frozen=True, kw_only=True)
class ConformerConfig(SpeechConfig):
    """Holds the sizes and switches of the Conformer. The defaults are the base workload's."""

    num_encoder_layers: int = 4
    num_attention_heads: int = 8
    attention_temperature: float = 1.0  # Despite its name, it scales the weighted values.
    use_post_layer_norm: bool = True
    use_gelu: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_encoder_layers", "num_attention_heads")
        if self.encoder_dim % self.num_attention_heads:
            raise ValueError(
                f"encoder_dim is {self.encoder_dim}, but must be a multiple of "
                f"num_attention_heads ({self.num_attention_heads})"
            )


@dataclass(frozen=True, kw_only=True)
class ConformerTask(SpeechTask):
    """Extends the speech task, to turn on expandable segments in PyTorch's CUDA allocator."""

    expands_cuda_segments = True


_VARIANTS: dict[str, dict[str, Any]] = {
    "librispeech_conformer": {},
    "librispeech_conformer_attention_temperature": {"attention_temperature": 1.6},
    "librispeech_conformer_layernorm": {"use_post_layer_norm": False},
    "librispeech_conformer_gelu": {"use_gelu": True},
}

TASKS = variants(
    ConformerTask,
    ConformerConfig(),
    _VARIANTS,
    tiny=TINY | {"num_encoder_layers": 1, "num_attention_heads": 2},
)
