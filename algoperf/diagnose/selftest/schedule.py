"""Orders the self-test's checks, most informative first, and runs them until the time is up."""

import functools
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from algoperf import rules
from algoperf.diagnose import worker
from algoperf.diagnose.selftest import devices
from algoperf.diagnose.selftest.context import CheckContext, CheckOutcome, Mode
from algoperf.diagnose.selftest.devices import DeviceTarget
from algoperf.diagnose.selftest.run_checks import RunChecks
from algoperf.diagnose.selftest.workload_checks import WorkloadChecks
from algoperf.errors import UsageError
from algoperf.records import accelerators

TIME_WAS_UP = "The time limit of --minutes was reached before this check could start."
CUT_OFF = "The time limit of --minutes was reached during this check"

_IMAGENET = "imagenet_resnet", "imagenet_vit"
_SHORTEST_CHECK_SEC = 3
# A check counts as hung after these times: with a tiny model, with a full-size one, and with
# torch.compile. The first two are several times as long on a CPU, which other work may share.
_TINY_SEC, _FULL_SIZE_SEC, _COMPILING_SEC, _CPU_FACTOR = 100, 200, 900, 3


@dataclass(frozen=True)
class Check:
    """Holds a check that has not run yet, under the name that the user sees."""

    name: str
    context: CheckContext
    run: Callable[[], CheckOutcome]
    needs: str | None = None  # This names an earlier check whose results this one uses.

    @property
    def timeout_sec(self) -> float:
        if "compiled" in self.name or "timm" in self.name:
            return _COMPILING_SEC
        is_tiny = any(word in self.name for word in ("kernels", "a run", "several"))
        is_on_the_cpu = hasattr(self.context, "devices") and self.context.is_on_the_cpu
        factor = _CPU_FACTOR if is_on_the_cpu else 1
        return factor * (_TINY_SEC if is_tiny else _FULL_SIZE_SEC)


@dataclass(frozen=True)
class CheckReport:
    """Holds the result of one check, as it appears in the JSON output."""

    name: str
    status: str
    detail: str
    seconds: float


def run_checks(
    device_targets: Sequence[DeviceTarget], seconds: float, only: Sequence[str]
) -> Iterator[CheckReport]:
    """Runs the checks for at most `seconds` in all, and yields each result as it arrives.

    If `only` has any words, a check runs only if its name contains one, or if such a check needs
    it.
    """
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as scratch:
        contexts = [CheckContext(target, Path(scratch)) for target in device_targets]
        try:
            for check in _selected(_in_order(contexts), only):
                for context in contexts:
                    if context is not check.context:
                        context.release_devices()
                start = time.monotonic()
                outcome = _run_check(check, deadline)
                yield CheckReport(
                    check.name, outcome.status, outcome.detail, time.monotonic() - start
                )
        finally:
            for context in contexts:
                context.worker.close()


def _run_check(check: Check, deadline: float) -> CheckOutcome:
    """Runs a check, and turns any error, hang or lack of time into an outcome."""
    context, now = check.context, time.monotonic()
    if deadline - now < _SHORTEST_CHECK_SEC:
        return CheckOutcome("skipped", TIME_WAS_UP)
    if not (hasattr(context, "devices") or check.name.endswith("kernels")):
        return CheckOutcome(
            "skipped", f"This check needs '{context.target.name}: kernels', which did not pass."
        )
    context.deadline = min(deadline, now + check.timeout_sec)
    try:
        return check.run()
    except TimeoutError:
        if context.deadline < deadline:
            return CheckOutcome(
                "failed",
                f"The check did not finish within {check.timeout_sec:.0f} s, so it probably hangs.",
            )
        return CheckOutcome("skipped", f"{CUT_OFF}, after {deadline - now:.0f} s.")
    except (worker.CallError, UsageError) as error:
        return CheckOutcome("failed", str(error))
    except Exception as error:  # One failure must not hide the rest.
        return CheckOutcome("failed", worker.describe(error))


def _selected(checks: list[Check], only: Sequence[str]) -> list[Check]:
    """Returns the checks that --only selects, with the checks that those need."""
    for word in only:
        if not any(word in check.name for check in checks):
            raise UsageError(
                f"--only={word} is in no check's name. Give part of a name such as "
                f"{checks[-1].name!r}."
            )
    words, names = [*only, "kernels"] if only else [""], set[str | None]()
    for check in reversed(checks):
        if check.name in names or any(word in check.name for word in words):
            names |= {check.name, check.needs}
    return [check for check in checks if check.name in names]


def _in_order(contexts: Sequence[CheckContext]) -> list[Check]:
    """Returns all checks, with the frameworks taking turns stage by stage.

    That way, each framework has had its most informative checks when the time is up.
    """
    stages = itertools.zip_longest(*map(_stages, contexts), fillvalue=[])
    return [check for stage in stages for framework_checks in stage for check in framework_checks]


def _stages(context: CheckContext) -> list[list[Check]]:
    """Returns one framework's checks in groups, with the most informative group first."""
    workloads = WorkloadChecks(context)
    other_workloads = [name for name in rules.load().base_workloads if name not in _IMAGENET]
    is_plain_pytorch = context.target.name == "pytorch"  # JAX and torch_xla always compile.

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

    def follow_up(name: str, function: Callable[[str], CheckOutcome]) -> Check:
        """Returns a check that examines the results of the workload's float32 check."""
        later = check(f"{name}, float32, {function.__name__}", function, name)
        return after(steps([name], "float32")[0], later)

    def forecasts(names: Sequence[str]) -> list[Check]:
        return [follow_up(name, workloads.forecast) for name in names]

    def whole_runs(compiled: bool) -> list[Check]:
        runs = RunChecks(context, Mode(compiled=compiled))
        subject = "a compiled run" if compiled else "a run"
        methods = runs.learns, runs.repeats, runs.resumes
        checks = [check(f"{subject} {method.__name__}", method) for method in methods]
        return [checks[0], *itertools.starmap(after, itertools.pairwise(checks))]

    resnet, vit = _IMAGENET
    timm = [check(f"{name} against timm", workloads.against_timm, name) for name in _IMAGENET]
    return [
        [check("kernels", _kernels, context)],
        [*steps([resnet], "float32"), follow_up(resnet, workloads.clock)],
        whole_runs(compiled=False),
        [check("input", workloads.input), *steps([vit], "float32")],
        [check("several devices", RunChecks(context, Mode()).scales)],
        steps(other_workloads, "float32"),
        [*steps(_IMAGENET, "bfloat16"), *forecasts([resnet])],
        steps([resnet], "float32", compiled=True),
        timm if is_plain_pytorch else [],
        steps(other_workloads, "bfloat16"),
        forecasts([vit, *other_workloads]),
        whole_runs(compiled=True) if is_plain_pytorch else [],
        steps([vit, *other_workloads], "float32", compiled=True),
        steps([*_IMAGENET, *other_workloads], "bfloat16", compiled=True),
    ]


def _kernels(context: CheckContext) -> CheckOutcome:
    """Checks that the framework can run kernels, and that it uses the machine's accelerator."""
    target, accelerator = context.target, accelerators.find()
    try:
        context.devices = context.call(devices.launch_kernels, target)
    except worker.CallError as error:
        advice = f" {accelerator.how_to_use(target.framework)}" if accelerator else ""
        return CheckOutcome("failed", f"{target.versions} cannot run a kernel: {error}{advice}")
    detail = f"{target.versions} ran a matrix product and a convolution on {context.devices}."
    if accelerator and context.is_on_the_cpu and target.could_use(accelerator):
        advice = accelerator.how_to_use(target.framework)
        return CheckOutcome("failed", f"{detail} It does not see the {accelerator}. {advice}")
    return CheckOutcome("passed", detail)
