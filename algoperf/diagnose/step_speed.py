"""Times real training steps on fake data and on real data, to find the bottleneck."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from algoperf.backends.base import STEPS_AHEAD
from algoperf.diagnose import input_speed
from algoperf.errors import UsageError
from algoperf.records.summary import Summary
from algoperf.runner import clock
from algoperf.runner.inputs import input_options
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.settings import Settings
from algoperf.runner.study import Study
from algoperf.runner.telemetry import input_bound
from algoperf.runner.trial import Trial
from algoperf.storage import client

_NOISE = 0.15  # Two short runs can differ by this share of a step for no reason.


@dataclass(frozen=True, kw_only=True)
class StepSpeed:
    """Holds the mean time of a training step, and how much of it was a wait for input."""

    batch_size: int
    step_ms: float
    input_wait_ms: float
    images_per_sec: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Holds the speeds on fake and on real data, and what limits the speed on real data."""

    fake: StepSpeed
    real: StepSpeed
    bottleneck: str  # "input", "cpu" or "model".
    verdict: str


class _Observer:
    """Watches a trial in place of a display, and notes how long each phase of each step took."""

    def __init__(self) -> None:
        self.spans: dict[str, list[float]] = {clock.SELECT.title: [], clock.UPDATE.title: []}

    @contextlib.contextmanager
    def showing(self, trial: Trial) -> Iterator[None]:
        self.batch_size, self.advice = trial.context.batch_size, input_bound.advice(trial.context)
        trial.clock.on_span = lambda title, seconds: self.spans.get(title, []).append(seconds)
        yield

    def evaluated(self, row: dict[str, float]) -> None:
        """Does nothing, since these trials have no evals."""

    def ended(self, trial: Trial, summary: Summary) -> None:
        if summary.error:
            raise UsageError(f"The submission failed: {summary.error}")


def _measure(settings: Settings, steps: int) -> tuple[StepSpeed, str]:
    """Times so many steps after a warm-up. Returns their speed, and advice on faster input."""
    # What was prefetched while the model compiled would flatter the first steps.
    warm_up, observer = max(input_options(settings).prefetch_batches, STEPS_AHEAD) + 2, _Observer()
    # One more is not timed, since the last waits for all the steps that the device has queued.
    result = Study(replace(settings, max_global_steps=warm_up + steps + 1)).run(observer)
    if result.interrupted:
        raise KeyboardInterrupt
    waits, updates = (spans[warm_up:-1] for spans in observer.spans.values())
    if not updates:
        raise UsageError(
            "The trial ended while warming up. Give it a larger max_allowed_runtime_sec."
        )
    wait, update = statistics.fmean(waits), statistics.fmean(updates)
    speed = StepSpeed(
        batch_size=observer.batch_size,
        step_ms=1000 * (wait + update),
        input_wait_ms=1000 * wait,
        images_per_sec=observer.batch_size / (wait + update),
    )
    return speed, observer.advice


def compare(settings: Settings, steps: int) -> Comparison:
    """Times so many steps on real data and on fake data, and names the bottleneck."""
    real, advice = _measure(replace(settings, experiment_name="real"), steps)
    fake, _ = _measure(replace(settings, experiment_name="fake", fake_data=True), steps)

    lost_share = 1 - fake.step_ms / real.step_ms
    wait_share = (real.input_wait_ms - fake.input_wait_ms) / real.step_ms
    if wait_share <= input_bound.MAX_WAIT_SHARE and client.is_url(settings.data_dir):
        # These few steps were fed from what had been read ahead, and so say nothing of the bucket.
        choice = WorkloadChoice(settings)
        supply = input_speed.measure(choice.dataset(), choice.inputs, real.batch_size, seconds=0)
        wait_share = 1 - supply.images_per_sec / fake.images_per_sec
        lost_share = max(lost_share, wait_share)
    bottleneck, verdict = _judge(lost_share, wait_share, advice)
    return Comparison(fake=fake, real=real, bottleneck=bottleneck, verdict=verdict)


def _judge(lost_share: float, wait_share: float, advice: str) -> tuple[str, str]:
    """Returns the bottleneck, and a sentence about it.

    `lost_share` is the share of a step that fake data saves, and `wait_share` is the share that
    real data adds as a wait for input.
    """
    if min(lost_share, wait_share) > input_bound.MAX_WAIT_SHARE:
        return "input", f"Input is the bottleneck, and costs {lost_share:.0%}. {advice}"
    if lost_share < _NOISE:
        return "model", "The model is the bottleneck: faster input would gain little."
    return "cpu", (
        "Batches come in time, but making them takes cores from the step, which costs "
        f"{lost_share:.0%}. Try fewer --input_workers, or more cores."
    )
