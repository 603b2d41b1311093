"""The MLP workloads. docs/workloads.md says how the targets of our own two were set."""

from dataclasses import dataclass

from algoperf import rules
from algoperf.workloads.classification.small import DigitsTask, FashionMnistTask, MnistTask
from algoperf.workloads.task import require_positive


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    hidden_widths: tuple[int, ...]
    use_relu: bool  # Or else the sigmoid.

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
        model=MlpConfig(hidden_widths=(256, 128), use_relu=True),
        validation_target_value=0.89,
        test_target_value=0.88,
        step_hint=25_000,
        step_hint_batch_size=16,
        max_allowed_runtime_sec=180,
        eval_period_time_sec=2,
        tiny=_TINY,
    ),
    "digits": DigitsTask(
        model=MlpConfig(hidden_widths=(128, 64), use_relu=True),
        validation_target_value=0.97,
        test_target_value=0.96,
        step_hint=2000,
        step_hint_batch_size=16,
        max_allowed_runtime_sec=15,
        eval_period_time_sec=0.05,
        tiny=_TINY,
    ),
}
