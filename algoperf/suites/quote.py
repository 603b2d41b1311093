"""Adds up the price of a suite's jobs, in machine hours and in accelerator hours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from algoperf.rules import hardware
from algoperf.runner import price
from algoperf.runner.price import Price
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import Job


@dataclass(frozen=True, kw_only=True)
class Quote:
    """The price of some jobs, with what it assumes."""

    machine_price: Price
    time_limit_hours: float | None  # The machine hours that the jobs' time limits add up to.
    accelerators: int | None  # How many one machine has, if the suite says so.
    remarks: list[str]

    def as_json(self) -> dict[str, Any]:
        in_accelerator_hours = (
            self.machine_price.times(self.accelerators)
            if self.accelerators
            else Price(training_hours=None)
        )
        return {
            "budget_hours": self.machine_price.training_hours,
            "time_limit_hours": self.time_limit_hours,
            "worst_hours": self.machine_price.worst_hours,
            "expected_hours": self.machine_price.expected_hours,
            "worst_accelerator_hours": in_accelerator_hours.worst_hours,
            "expected_accelerator_hours": in_accelerator_hours.expected_hours,
            "budget_accelerator_hours": in_accelerator_hours.training_hours,
            "price_notes": self.remarks,
        }

    def lines(self) -> list[str]:
        """Returns the remarks and then the price, so that the price is what stays on the screen."""
        if (training_hours := self.machine_price.training_hours) is None:
            bound = "Some jobs have no known budget, so their training time has no known bound."
        else:
            bound = f"Worst case in machine hours: {training_hours:,.2f} for training."
        if self.time_limit_hours:
            bound += f" With evals, the time limit allows up to {self.time_limit_hours:,.2f}."
        elif self.machine_price.worst_hours is None:
            bound += " Evals take extra time."
        if not (self.accelerators and training_hours):
            return [*self.remarks, bound]
        accelerator_price = self.machine_price.times(self.accelerators)
        return [*self.remarks, bound, accelerator_price.as_sentence("Price in accelerator hours")]


def quote_for(jobs: Sequence[Job], options: SuiteOptions) -> Quote:
    """Returns the price of running these jobs from their start."""
    machines, accelerators = options.nodes * options.num_slices, _accelerators(options)
    trials = [
        job.as_planned_trial(
            on_rules_hardware=hardware.is_the_rules_own(
                job.settings.rules, options.hardware, accelerators and machines * accelerators
            )
        )
        for job in jobs
    ]
    limit_hours = options.time_limit_sec and options.time_limit_sec / 3600
    prices = [trial.price.capped(limit_hours or math.inf) for trial in trials]
    return Quote(
        machine_price=price.total(prices).times(machines),
        time_limit_hours=limit_hours and machines * limit_hours * len(jobs),
        accelerators=accelerators,
        remarks=price.remarks_on(trials),
    )


def _accelerators(options: SuiteOptions) -> int | None:
    """Returns the GPUs of a node or the chips of a TPU slice, if the options say how many."""
    if not options.tpu_type:
        return options.gpus
    devices = options.tpu_type in hardware.presets() and hardware.devices_of(options.tpu_type)
    return devices.count if devices else None
