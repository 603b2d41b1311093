"""Prices trials before they run: the time that they are expected to take, and the worst case."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from algoperf import rules
from algoperf.rules import baseline_costs
from algoperf.runner.loading.workload import name_of
from algoperf.runner.settings import Settings

# A step limit bounds no time by itself. So the worst case takes this long to start and compile,
# and then has steps that are this many times slower than the budget allows for.
_START_SEC, _SLOWDOWN = 120, 2


@dataclass(frozen=True, kw_only=True)
class Price:
    """What one or more trials cost, in hours of a machine or a device. None means unknown."""

    training_hours: float | None  # The worst case without evals.
    worst_hours: float | None = None  # This and the next include evals.
    expected_hours: float | None = None

    def times(self, factor: float) -> "Price":
        return Price(**{name: hours and factor * hours for name, hours in vars(self).items()})

    def capped(self, limit_hours: float) -> "Price":
        """Returns the price of a trial that is stopped after this much wall time."""
        return Price(
            **{name: hours and min(hours, limit_hours) for name, hours in vars(self).items()}
        )

    def as_sentence(self, subject: str) -> str:
        """Returns the expected cost beside the worst case, or as much of that as is known."""
        if self.training_hours is None:
            return f"{subject} is unknown, since some trials have no known budget."
        if self.worst_hours is None:
            return f"{subject}, without evals: {_format_hours(self.training_hours)} at worst."
        figures = f"{_format_hours(self.worst_hours)} at worst"
        if self.expected_hours is not None:
            figures = f"{_format_hours(self.expected_hours)} expected, and {figures}"
        return f"{subject}, with evals: {figures}."


@dataclass(frozen=True, kw_only=True)
class PlannedTrial:
    """A trial that has not run, with all that its price depends on."""

    settings: Settings
    budget_sec: float | None  # None if it has no known budget.
    on_rules_hardware: bool
    # The workload's budget divided by its step hint. It is needed only under a step limit.
    step_sec: float | None = None

    @property
    def price(self) -> Price:
        settings, worst_sec = self.settings, self._training_sec(_SLOWDOWN)
        if math.isinf(worst_sec):
            return Price(training_hours=None)
        price = Price(training_hours=worst_sec / 3600)
        if not self._is_like_published or not (cost := self.baseline_cost):
            return price
        expected_sec = self._training_sec(1)
        can_hit = not (settings.fake_data or settings.skip_evals)
        if self.budget_sec and settings.stop_at_target and can_hit:
            expected_sec = min(expected_sec, cost.budget_share * self.budget_sec)
        worst_hours, expected_hours = (
            (seconds + self._eval_count(seconds) * cost.eval_sec) / 3600
            for seconds in (worst_sec, expected_sec)
        )
        return replace(
            price,
            worst_hours=worst_hours,
            expected_hours=None if settings.self_tuning else expected_hours,
        )

    def remarks(self) -> Iterable[str]:
        """Yields a sentence for each thing that the price assumes, or that is missing from it."""
        settings, cost = self.settings, self.baseline_cost
        hardware = rules.load(settings.rules).hardware
        if self._training_sec(_SLOWDOWN) < (self.budget_sec or math.inf):
            yield (
                f"Under a step limit, the worst case allows {_START_SEC} s to start, and steps "
                f"that take {_SLOWDOWN} times the budget divided by the step hint. Slower steps "
                "cost more."
            )
        if settings.stop_beaten_trials and settings.num_tuning_trials > 1:
            yield "The price allows for no trial being stopped as beaten, which would lower it."
        if not cost:
            return
        if not self.on_rules_hardware:
            yield (
                "There is no basis for an expected cost, or for the time of evals, on hardware "
                f"other than the rules' {hardware}."
            )
        elif not self._is_like_published:
            yield "There is no basis for an expected cost of workloads that are reconfigured."
        elif settings.self_tuning:
            yield "There is no basis for an expected cost under self-tuning, only external tuning."
        else:
            yield "The expected cost is that of the NAdamW baseline, from its published runs."
        if not self._is_like_published:
            return
        if (measured_on := rules.load(cost.version).hardware) != hardware:
            yield (
                f"The published runs are from {measured_on} and earlier rules, and none is from "
                f"{hardware}. Their share of the budget and their seconds for an eval are carried "
                "over, so the figures with evals are only a rough guide."
            )
        if settings.eval_every_steps and self._training_sec(1) == self.budget_sec:
            yield (
                "With --eval_every_steps, the price has the evals of as many steps as the step "
                "hint. Faster steps bring more evals, even than the worst case has."
            )
        if settings.validation_only:
            yield "The published runs evaluated all three splits, so these trials should cost less."

    @property
    def baseline_cost(self) -> baseline_costs.BaselineCost | None:
        return baseline_costs.load(self.settings.rules, self.settings.workload)

    @property
    def _is_like_published(self) -> bool:
        return self.on_rules_hardware and not self.settings.workload_config

    def _training_sec(self, slowdown: float) -> float:
        """Returns the time until the budget or the step limit, which is infinite if unknown."""
        budget_sec, steps = self.budget_sec or math.inf, self.settings.max_global_steps
        if not (steps and self.step_sec):
            return budget_sec
        return min(budget_sec, _START_SEC + slowdown * steps * self.step_sec)

    def _eval_count(self, training_sec: float) -> float:
        """Returns the number of evals: one after step 1, one in each period, and one at a limit."""
        settings = self.settings
        if settings.skip_evals:
            return 0
        workload = rules.load(settings.rules).workloads[settings.workload]
        periods: float = training_sec / workload["eval_period_time_sec"]
        if settings.eval_every_steps and self.step_sec:
            steps = min(settings.max_global_steps or math.inf, training_sec / self.step_sec)
            periods = steps / settings.eval_every_steps
        return 1 + (math.ceil(periods) if settings.max_global_steps else math.floor(periods))


def total(prices: Sequence[Price]) -> Price:
    """Adds up prices. If only some have a figure with evals, the rest count with their training."""
    if any(price.training_hours is None for price in prices):
        return Price(training_hours=None)

    def summed(name: str) -> float | None:
        if prices and all(getattr(price, name) is None for price in prices):
            return None
        return sum(getattr(price, name) or price.training_hours or 0.0 for price in prices)

    return Price(**{field.name: summed(field.name) for field in fields(Price)})


def remarks_on(trials: Sequence[PlannedTrial]) -> list[str]:
    """Returns the distinct remarks on these trials' prices, and how their total treats a gap."""
    remarks = list(dict.fromkeys(remark for trial in trials for remark in trial.remarks()))
    unpublished = (name_of(trial.settings.workload) for trial in trials if not trial.baseline_cost)
    if names := ", ".join(dict.fromkeys(unpublished)):
        remarks.append(f"There is no published run of {names} to base an expected cost on.")
    if len({trial.price.worst_hours is None for trial in trials}) > 1:
        remarks.append("A trial with no published figures counts at its worst, without evals.")
    return remarks


def _format_hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.2f}"
