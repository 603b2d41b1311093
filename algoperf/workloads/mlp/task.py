"""Defines the model's config, and the tasks that train an MLP."""

from dataclasses import dataclass

from algoperf import rules
from algoperf.workloads.common.classification.small import DigitsTask, FashionMnistTask, MnistTask
from algoperf.workloads.task import require_positive


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    """Holds the hidden widths and the activation of an MLP."""

    hidden_widths: tuple[int, ...]
    use_relu: bool  # If false, the activation is the sigmoid.

    def __post_init__(self) -> None:
        require_positive(self, "hidden_widths")


_TINY = {"hidden_widths": (16,)}

TASKS = {
    "mnist": MnistTask(
        **rules.load().workloads["mnist"],
        model=MlpConfig(hidden_widths=(128,), use_relu=False),
        tiny=_TINY,
    ),
    "fashion_mnist": FashionMnistTask(
        **rules.load().workloads["fashion_mnist"],
        model=MlpConfig(hidden_widths=(256, 128), use_relu=True),
        step_hint_batch_size=16,
        tiny=_TINY,
    ),
    "digits": DigitsTask(
        **rules.load().workloads["digits"],
        model=MlpConfig(hidden_widths=(128, 64), use_relu=True),
        step_hint_batch_size=16,
        tiny=_TINY,
    ),
}
