"""Reads the outputs of a user's model, which may be an array, a tuple, a dict or an object."""

import collections
import functools
from collections.abc import Mapping
from typing import Any


def logits_of(outputs: Any) -> Any:
    """Returns a model's main output: its `logits`, the first of a tuple, or all that there is."""
    if isinstance(outputs, Mapping):
        only_value = next(iter(outputs.values())) if len(outputs) == 1 else outputs
        return outputs.get("logits", only_value)
    if hasattr(outputs, "logits"):
        return outputs.logits
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def as_tree(outputs: Any) -> Any:
    """Turns an object with `logits` into a named tuple, in which a framework can find the arrays.

    A mapping, such as a Hugging Face output, and a probability distribution stay as they are.
    """
    attributes = getattr(outputs, "__dict__", {})
    if "logits" not in attributes or isinstance(outputs, Mapping) or hasattr(outputs, "log_prob"):
        return outputs
    public = {name: value for name, value in attributes.items() if not name.startswith("_")}
    return _tuple_type(tuple(public))(**public)


@functools.cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Outputs", names)
