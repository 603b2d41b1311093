"""Puts the checks in order, the most telling first, and runs them until the time is up."""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from algoperf import rules
from algoperf.diagnose import worker
from algoperf.diagnose.selftest import targets
from algoperf.diagnose.selftest.context import CheckContext, CheckOutcome, Mode
from algoperf.diagnose.selftest.run_checks import RunChecks
from algoperf.diagnose.selftest.targets import DeviceTarget
from algoperf.diagnose.selftest.workload_checks import WorkloadChecks
from algoperf.errors import UsageError
from algoperf.records import accelerators

TIME_WAS_UP, CUT_OFF = "The time was up.", "It was cut off when the time was up"

_IMAGENET = "imagenet_resnet", "imagenet_vit"
_SHORTEST_CHECK_SEC = 3
# A check that takes longer is taken to hang: if it has a tiny model, a whole one, or compiles one
# with torch.compile. A CPU, which other work may share, gets several times as long.
_TINY_SEC, _WHOLE_SEC, _COMPILING_SEC, _CPU_FACTOR = 100, 200, 900, 3


@dataclass(frozen=True)
class Check:
    name: str
    context: CheckContext
    run: Callable[[], CheckOutcome]
    needs: str | None = None  # The name of an earlier check, whose run this one looks at.

    @property
    def timeout_sec(self) -> float:
        if "compiled" in self.name or "timm" in self.name:
            return _COMPILING_SEC
        is_tiny = any(word in self.name for word in ("kernels", "a run", "several"))
        factor = (
            _CPU_FACTOR if hasattr(self.context, "devices") and self.context.is_on_the_cpu else 1
        )
        return factor * (_TINY_SEC if is_tiny else _WHOLE_SEC)


@dataclass(frozen=True)
class CheckReport:
    name: str
    status: str
    detail: str
    seconds: float


def run_checks(
    chosen: Sequence[DeviceTarget], seconds: float, only: Sequence[str]
) -> Iterator[CheckReport]:
    """Yields a result for each check as it ends. `only` has words, of which a name needs one."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        contexts = [CheckContext(target, Path(scratch)) for target in chosen]
        try:
            for check in _selected(_in_order(contexts), only):
                for context in contexts:
                    if context is not check.context:
                        context.release_devices()
                began = time.monotonic()
                outcome = _run_check(check, deadline)
                yield CheckReport(
                    check.name, outcome.status, outcome.detail, time.monotonic() - began
                )
        finally:
            for context in contexts:
                context.worker.close()


def _run_check(check: Check, deadline: float) -> CheckOutcome:
    context, now = check.context, time.monotonic()
    if deadline - now < _SHORTEST_CHECK_SEC:
        return CheckOutcome("skipped", TIME_WAS_UP)
    if not (hasattr(context, "devices") or check.name.endswith("kernels")):
        return CheckOutcome("skipped", f"{context.target.name} cannot run a kernel.")
    context.deadline = min(deadline, now + check.timeout_sec)
    try:
        return check.run()
    except TimeoutError:
        if context.deadline < deadline:
            return CheckOutcome("failed", f"It did not end within {check.timeout_sec:.0f} s.")
        return CheckOutcome("skipped", f"{CUT_OFF}, after {deadline - now:.0f} s.")
    except (worker.CallError, UsageError) as error:
        return CheckOutcome("failed", str(error))
    except Exception as error:  # One failure must not hide the rest.
        return CheckOutcome("failed", worker.describe(error))


def _selected(checks: list[Check], only: Sequence[str]) -> list[Check]:
    for word in only:
        if not any(word in check.name for check in checks):
            raise UsageError(
                f"--only={word} is in no check's name. The names are like {checks[-1].name!r}."
            )
    words, wanted = [*only, "kernels"] if only else [""], set[str | None]()
    for check in reversed(checks):
        if check.name in wanted or any(word in check.name for word in words):
            wanted |= {check.name, check.needs}
    return [check for check in checks if check.name in wanted]


def _in_order(contexts: Sequence[CheckContext]) -> list[Check]:
    """The frameworks take turns by stages, so that each has had its say when the time is up."""
    stages = itertools.zip_longest(*map(_stages, contexts), fillvalue=[])
    return [check for stage in stages for of_a_rig in stage for check in of_a_rig]


def _stages(context: CheckContext) -> list[list[Check]]:
    workloads = WorkloadChecks(context)
    others = [name for name in rules.load().base_workloads if name not in _IMAGENET]
    is_plain_pytorch = context.target.name == "pytorch"  # The others always compile.

    def check(name: str, function: Callable[..., CheckOutcome], *arguments: object) -> Check:
        return Check(
            f"{context.target.name}: {name}", context, functools.partial(function, *arguments)
        )

    def after(earlier: Check, later: Check) -> Check:
        return replace(later, needs=earlier.name)

    def steps(names: Sequence[str], precision: str, compiled: bool = False) -> list[Check]:
        if compiled and not is_plain_pytorch:
            return []
        mode = Mode(precision, compiled)
        return [check(f"{name}, {mode}", workloads.steps_and_eval, name, mode) for name in names]

    def of_the_run(name: str, function: Callable[[str], CheckOutcome]) -> Check:
        later = check(f"{name}, float32, {function.__name__}", function, name)
        return after(steps([name], "float32")[0], later)

    def forecasts(names: Sequence[str]) -> list[Check]:
        return [of_the_run(name, workloads.forecast) for name in names]

    def whole_runs(compiled: bool) -> list[Check]:
        runs, subject = (
            RunChecks(context, Mode(compiled=compiled)),
            "a compiled run" if compiled else "a run",
        )
        verbs = runs.learns, runs.repeats, runs.resumes
        checks = [check(f"{subject} {verb.__name__}", verb) for verb in verbs]
        return [checks[0], *itertools.starmap(after, itertools.pairwise(checks))]

    resnet, vit = _IMAGENET
    timm = [check(f"{name} against timm", workloads.against_timm, name) for name in _IMAGENET]
    return [
        [check("kernels", _kernels, context)],
        [*steps([resnet], "float32"), of_the_run(resnet, workloads.clock)],
        whole_runs(compiled=False),
        [check("input", workloads.input), *steps([vit], "float32")],
        [check("several devices", RunChecks(context, Mode()).scales)],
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


def _kernels(context: CheckContext) -> CheckOutcome:
    target, present = context.target, accelerators.find()
    try:
        context.devices = context.call(targets.launch_kernels, target)
    except worker.CallError as error:
        advice = f" {present.how_to_use(target.framework)}" if present else ""
        return CheckOutcome("failed", f"{target.versions} cannot run a kernel: {error}{advice}")
    detail = f"{target.versions} ran a matrix product and a convolution on {context.devices}."
    if present and context.is_on_the_cpu and target.could_use(present):
        advice = present.how_to_use(target.framework)
        return CheckOutcome("failed", f"{detail} It does not see the {present}. {advice}")
    return CheckOutcome("passed", detail)
