"""Runs the trials of a check: `python -m algoperf.diagnose.check.probe PLAN REPORT`.

The plan is a JSON list of runs. A line is added to the report as each ends, so that a crash or a
hang loses only the runs after it.
"""

import contextlib
import dataclasses
import json
import logging as python_logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from absl import flags, logging

from algoperf.diagnose.check import static_checks
from algoperf.diagnose.check.observations import StepObservations
from algoperf.distributed.env import read_launch
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError
from algoperf.records.summary import Summary
from algoperf.runner.settings import Settings
from algoperf.runner.study import Study
from algoperf.runner.trial import Trial


class _Observer(python_logging.Handler):
    """Watches a trial in place of a display, and collects what `algoperf check` reports.

    It wraps `update_params`, to see which steps compile or wait for the device. As a logging
    handler, it also keeps the run's warnings.
    """

    def __init__(self, watchers: ModuleType, purpose: str) -> None:
        super().__init__(python_logging.WARNING)
        self._watchers, self._purpose = watchers, purpose
        self.report: dict[str, Any] = {"log": [], "trials": [], "findings": []}

    def emit(self, record: python_logging.LogRecord) -> None:
        self.report["log"].append(record.getMessage())

    @contextlib.contextmanager
    def showing(self, trial: Trial) -> Iterator[None]:
        context, self._readings = trial.context, StepObservations()
        if self._purpose == "watch":
            findings = [*static_checks.signatures(context.submission)]
            findings += static_checks.batch_sizes(context.submission, context.settings.rules)
            self.report["findings"] += map(dataclasses.asdict, findings)
        if self._purpose == "export":
            self.report["functions"] = static_checks.functions_of(context.sources.submission)
        watcher = self._watchers.Watcher(self._readings) if self._purpose == "watch" else None

        def update_params(**arguments: Any) -> Any:
            self._readings.step = arguments["global_step"]
            compiles_before = self._watchers.compile_count()
            with contextlib.ExitStack() as stack:
                stack.callback(setattr, self._readings, "step", -1)
                if watcher is not None:
                    params, batch = arguments["current_param_container"], arguments["batch"]
                    stack.enter_context(watcher.watching(params, batch))
                result = context.submission.update_params(**arguments)
            if self._watchers.compile_count() > compiles_before:
                self._readings.compiling_steps.add(arguments["global_step"])
            return result

        submission = dataclasses.replace(context.submission, update_params=update_params)
        trial.context = dataclasses.replace(context, submission=submission)
        yield

    def evaluated(self, row: dict[str, float]) -> None:
        """Does nothing, since the summary has all that a check needs of the evals."""

    def ended(self, trial: Trial, summary: Summary) -> None:
        trial_report = dataclasses.asdict(summary) | {
            "compiling_steps": sorted(self._readings.compiling_steps),
            "syncs": {place: sorted(steps) for place, steps in self._readings.syncs.items()},
        }
        if not summary.error:
            trial_report["replicas_differ"] = self._watchers.replicas_differ(trial.state)
        self.report["trials"].append(trial_report)


def _watchers_for(framework: str) -> ModuleType:
    """Imports and returns the module that watches a step in this framework."""
    if framework == "jax":
        from algoperf.diagnose.check import jax

        return jax
    from algoperf.diagnose.check import pytorch

    return pytorch


def main(plan: Path, report: Path) -> None:
    """Carries out each run of the plan, and adds a line of JSON about it to the report."""
    flags.FLAGS.mark_as_parsed()
    (launch := read_launch()).export()
    runs = json.loads(plan.read_text())
    watchers = _watchers_for(runs[0]["flags"]["framework"])
    watchers.prepare_process()
    with contextlib.closing(ControlGroup(launch)) as group:
        group.failure_hooks.append(
            lambda failure: print(f"Rank {failure.rank}: {failure.headline}")
        )
        for run in runs:
            space = run["flags"].pop("tuning_search_space")
            settings = Settings(**run["flags"], tuning_search_space=space and Path(space))
            logging.get_absl_logger().addHandler(observer := _Observer(watchers, run["purpose"]))
            try:
                Study(settings, group).run(observer)
            except UsageError as error:
                observer.report["refusal"] = str(error)
            logging.get_absl_logger().removeHandler(observer)
            if group.is_rank_zero:
                with report.open("a") as file:
                    print(json.dumps(observer.report), file=file)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
