"""Decides what the train step logs and when, in both frameworks."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from algoperf.training import harness

_KEPT_FOR_DIVERGENCE = ("loss", "grad_norm", "learning_rate")


def is_logged(step: int, by_default: bool) -> bool:
    """Returns whether a step gets a row. `by_default` is the answer without --log_every_steps."""
    period = harness.options().log_every_steps
    return step % period == 0 if period else by_default


def log(logger: Any, scalars: Mapping[str, Any], step: int, is_due: bool) -> None:
    """Writes a step's row if it is due.

    A scalar that is costly to compute may be a function, which is called only if it is needed.
    """
    if is_due:
        logger.append_scalar_metrics(_computed(scalars), step)
    # The main scalars of every step are kept for a while, in case the trial diverges.
    main_scalars = {name: scalars[name] for name in _KEPT_FOR_DIVERGENCE if name in scalars}
    harness.note_step(logger, functools.partial(_computed, main_scalars), step, is_due)


def norms(
    name: str, arrays: Iterable[tuple[str, Any]], norm_of: Callable[[list[Any]], Any]
) -> dict[str, Any]:
    """Returns the norm of the arrays of each group of layers, under keys such as "name/group".

    A group is a numbered block, such as `encoder.layers.3`, or else a top-level layer. `arrays` has
    the dotted name of each parameter, with its values, its gradient or its update.
    """
    groups = collections.defaultdict(list)
    for path, array in arrays:
        path = re.sub(r"^(_orig_mod\.)?(module\.)?", "", path)
        numbered_block = re.match(r".*?\d(?=\.)", path)
        groups[numbered_block[0] if numbered_block else path.partition(".")[0]].append(array)
    return {f"{name}/{group}": norm_of(members) for group, members in groups.items()}


def _computed(scalars: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: scalar() if callable(scalar) else scalar for name, scalar in scalars.items()}
    return {name: value for name, value in values.items() if value is not None}
