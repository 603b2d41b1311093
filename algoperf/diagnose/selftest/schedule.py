"""Puts the checks in order, the most telling first, and runs them until the time is up."""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from algoperf import rules
from algoperf.diagnose import worker
from algoperf.diagnose.selftest import targets
from algoperf.diagnose.selftest.rig import Mode, Outcome, Rig
from algoperf.diagnose.selftest.run_checks import RunChecks
from algoperf.diagnose.selftest.targets import Target
from algoperf.diagnose.selftest.workload_checks import WorkloadChecks
from algoperf.errors import UsageError
from algoperf.records import accelerators

TIME_WAS_UP = "The time was up."

_IMAGENET = "imagenet_resnet", "imagenet_vit"
_SHORTEST_CHECK_SEC = 3
# A check that takes longer than this, and than half of all the time, is taken to hang.
_HANGS_AFTER_SEC = 300


@dataclass(frozen=True)
class Check:
    name: str
    rig: Rig
    run: Callable[[], Outcome]


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    detail: str
    seconds: float


def run_checks(chosen: Sequence[Target], seconds: float, only: Sequence[str]) -> Iterator[Result]:
    """Yields a result for each check as it ends. `only` has words, of which a name needs one."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        rigs = [Rig(target, Path(scratch)) for target in chosen]
        try:
            for check in _selected(_in_order(rigs), only):
                for rig in rigs:
                    if rig is not check.rig:
                        rig.release_devices()
                began = time.monotonic()
                outcome = _outcome(check, deadline, max(_HANGS_AFTER_SEC, seconds / 2))
                yield Result(check.name, outcome.status, outcome.detail, time.monotonic() - began)
        finally:
            for rig in rigs:
                rig.worker.close()


def _outcome(check: Check, deadline: float, patience_sec: float) -> Outcome:
    rig, now = check.rig, time.monotonic()
    if deadline - now < _SHORTEST_CHECK_SEC:
        return Outcome("skipped", TIME_WAS_UP)
    if not (hasattr(rig, "devices") or check.name.endswith("kernels")):
        return Outcome("skipped", f"{rig.target.name} cannot run a kernel.")
    rig.deadline = min(deadline, now + patience_sec)
    try:
        return check.run()
    except TimeoutError:
        if rig.deadline < deadline:
            return Outcome("failed", f"It did not end within {patience_sec:.0f} s.")
        return Outcome("skipped", f"The time was up after it had run for {deadline - now:.0f} s.")
    except (worker.CallError, UsageError) as error:
        return Outcome("failed", str(error))
    except Exception as error:  # One failure must not hide the rest.
        return Outcome("failed", worker.describe(error))


def _selected(checks: list[Check], only: Sequence[str]) -> list[Check]:
    for word in only:
        if not any(word in check.name for check in checks):
            raise UsageError(
                f"--only={word} is in no check's name. The names are like {checks[-1].name!r}."
            )
    words = [*only, "kernels"] if only else [""]
    return [check for check in checks if any(word in check.name for word in words)]


def _in_order(rigs: Sequence[Rig]) -> list[Check]:
    """The frameworks take turns by stages, so that each has had its say when the time is up."""
    stages = itertools.zip_longest(*map(_stages, rigs), fillvalue=[])
    return [check for stage in stages for of_a_rig in stage for check in of_a_rig]


def _stages(rig: Rig) -> list[list[Check]]:
    workloads = WorkloadChecks(rig)
    others = [name for name in rules.load().base_workloads if name not in _IMAGENET]
    is_plain_pytorch = rig.target.name == "pytorch"  # The others always compile.

    def check(name: str, function: Callable[..., Outcome], *arguments: object) -> Check:
        return Check(f"{rig.target.name}: {name}", rig, functools.partial(function, *arguments))

    def steps(names: Sequence[str], precision: str, compiled: bool = False) -> list[Check]:
        if compiled and not is_plain_pytorch:
            return []
        mode = Mode(precision, compiled)
        return [check(f"{name}, {mode}", workloads.steps_and_eval, name, mode) for name in names]

    def forecasts(names: Sequence[str]) -> list[Check]:
        return [check(f"{name}, float32, forecast", workloads.forecast, name) for name in names]

    def whole_runs(compiled: bool) -> list[Check]:
        runs, subject = (
            RunChecks(rig, Mode(compiled=compiled)),
            "a compiled run" if compiled else "a run",
        )
        verbs = runs.learns, runs.repeats, runs.resumes
        return [check(f"{subject} {verb.__name__}", verb) for verb in verbs]

    resnet, vit = _IMAGENET
    timm = [check(f"{name} against timm", workloads.against_timm, name) for name in _IMAGENET]
    return [
        [check("kernels", _kernels, rig)],
        [*steps([resnet], "float32"), check(f"{resnet}, float32, clock", workloads.clock, resnet)],
        whole_runs(compiled=False),
        [check("input", workloads.input), *steps([vit], "float32")],
        [check("several devices", RunChecks(rig, Mode()).scales)],
        steps(others, "float32"),
        [*steps(_IMAGENET, "bfloat16"), *forecasts([resnet])],
        steps([resnet], "float32", compiled=True),
        timm if is_plain_pytorch else [],
        steps(others, "bfloat16"),
        forecasts([vit, *others]),
        whole_runs(compiled=True) if is_plain_pytorch else [],
        steps([vit, *others], "float32", compiled=True),
        steps([*_IMAGENET, *others], "bfloat16", compiled=True),
    ]


def _kernels(rig: Rig) -> Outcome:
    target, present = rig.target, accelerators.find()
    try:
        rig.devices = rig.call(targets.launch_kernels, target)
    except worker.CallError as error:
        advice = f" {present.how_to_use(target.framework)}" if present else ""
        return Outcome("failed", f"{target.versions} cannot run a kernel: {error}{advice}")
    detail = f"{target.versions} ran a matrix product and a convolution on {rig.devices}."
    if present and rig.is_on_the_cpu and target.could_use(present):
        advice = present.how_to_use(target.framework)
        return Outcome("failed", f"{detail} It does not see the {present}. {advice}")
    return Outcome("passed", detail)
