"""Calls a user's function with the values that the names of its arguments ask for."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from algoperf import spec
from algoperf.training.harness import UsageError

# This maps each name that a function may ask for to a function that computes the value.
Offers: TypeAlias = Mapping[str, Callable[[], Any]]


def trial_offers(workload: spec.Workload, h: spec.Hyperparameters) -> dict[str, Callable[[], Any]]:
    """Returns what every function that is given to `wrap` may ask for."""
    return {
        "h": lambda: h,
        "hyperparameters": lambda: h,
        "workload": lambda: workload,
        "step_hint": lambda: workload.step_hint,
    }


def required_arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Returns the arguments that a function cannot do without."""
    return [
        argument
        for argument in inspect.signature(function).parameters.values()
        if argument.default is argument.empty
        and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    ]


def call_by_name(
    function: Callable[..., Any], offers: Offers, by_position: Sequence[str], at_least: int = 0
) -> Any:
    """Calls a function with the offered value of each argument that has no default.

    Args:
        function: The user's function.
        offers: The values that it may ask for.
        by_position: What its first arguments get if their names are not on offer.
        at_least: How many of those it gets even if they have defaults, unless it asks for others.
    """
    names: list[str] = []
    keywords: list[str] = []
    for position, argument in enumerate(required_arguments(function)):
        is_positional = argument.kind is not argument.KEYWORD_ONLY
        if argument.name in offers:
            (names if is_positional else keywords).append(argument.name)
        elif is_positional and position < len(by_position):
            names.append(by_position[position])
        else:
            raise UsageError(
                f"A function given to wrap() has the argument {argument.name!r}, which wrap cannot "
                f"supply. Give it a default, or name it one of these: {', '.join(offers)}."
            )
    if not keywords and names == list(by_position[: len(names)]):
        names += by_position[len(names) : min(at_least, _positions(function))]
    return function(*(offers[name]() for name in names), **{key: offers[key]() for key in keywords})


def _positions(function: Callable[..., Any]) -> int:
    """Returns how many arguments a function can take by position."""
    kinds = [argument.kind for argument in inspect.signature(function).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return sys.maxsize
    return sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)


def build_schedule(schedule: Callable[..., Any], offers: Offers) -> Any:
    """Returns a function of the step alone, or whatever else the option `schedule` builds.

    If its first argument is on offer, the option builds a schedule. Otherwise it is one.
    """
    if not callable(schedule):
        raise UsageError(f"wrap's schedule is {schedule!r}. Pass a function of the step instead.")
    names = [argument.name for argument in required_arguments(schedule)]
    if names[:1] and names[0] in offers:
        return call_by_name(schedule, offers, by_position=())
    keywords = {name: offers[name]() for name in names[1:] if name in offers}
    return functools.partial(schedule, **keywords)


def check_schedule(schedule: Callable[[int], Any], offers: Iterable[str]) -> None:
    """Raises a UsageError unless the schedule turns a step into a number."""
    try:
        float(schedule(0))
    except (TypeError, AttributeError) as error:
        raise UsageError(
            f"wrap's schedule gave no learning rate for step 0: {error}. Its first argument is "
            f"taken for the step, unless it is named one of these: {', '.join(offers)}."
        ) from error
