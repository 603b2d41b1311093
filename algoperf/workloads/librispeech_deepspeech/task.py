"""Defines the model's config and the variants of `librispeech_deepspeech`."""

from dataclasses import dataclass, replace
from typing import Any

from algoperf.workloads.common.speech.task import TINY, SpeechConfig, SpeechTask
from algoperf.workloads.task import require_positive, variants


@dataclass(frozen=True, kw_only=True)
class DeepSpeechConfig(SpeechConfig):
    """Holds the sizes and switches of DeepSpeech. The defaults are the base workload's."""

    num_lstm_layers: int = 6
    num_ffn_layers: int = 3
    use_tanh: bool = False
    enable_residual_connections: bool = True
    enable_decoder_layer_norm: bool = True
    layernorm_everywhere: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_lstm_layers", "num_ffn_layers")


_NORM_AND_SPEC_AUG = "librispeech_deepspeech_norm_and_spec_aug"
_VARIANTS: dict[str, dict[str, Any]] = {
    "librispeech_deepspeech": {},
    "librispeech_deepspeech_tanh": {"use_tanh": True},
    "librispeech_deepspeech_no_resnet": {"enable_residual_connections": False},
    _NORM_AND_SPEC_AUG: {
        "layernorm_everywhere": True,
        "enable_decoder_layer_norm": False,
        "freq_mask_count": 4,
        "time_mask_count": 15,
    },
}

TASKS = variants(
    SpeechTask,
    DeepSpeechConfig(),
    _VARIANTS,
    tiny=TINY | {"num_lstm_layers": 1, "num_ffn_layers": 1},
)
TASKS[_NORM_AND_SPEC_AUG] = replace(TASKS[_NORM_AND_SPEC_AUG], eval_batch_size=128)
