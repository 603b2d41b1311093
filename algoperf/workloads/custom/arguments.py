"""Decides how a user's model is called with the inputs of a batch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# Among several entries that the model does not name, one of these is its first argument.
_MAIN_KEYS = ("inputs", "input", "x", "input_ids", "pixel_values", "image", "features")


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """Returns the names by which a function or a class can be given arguments."""
    if isinstance(function, type):  # The signature of an NNX module's class is its metaclass's.
        return parameters_of(function.__init__)[1:]  # type: ignore[misc]
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


@dataclass(frozen=True)
class ModelArguments:
    """Maps a batch's inputs to the arguments of a model whose parameters have these names."""

    names: list[str]

    def for_inputs(self, inputs: Any, **options: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the positional and the keyword arguments, with those `options` that it names.

        A dict's entries are passed by name, and those that the model does not name are left out.
        """
        keywords = {name: value for name, value in options.items() if name in self.names}
        if not isinstance(inputs, Mapping):
            return inputs if isinstance(inputs, tuple) else (inputs,), keywords
        if not self.names:  # The model takes *args or **kwargs.
            return (tuple(inputs.values()), {}) if len(inputs) == 1 else ((), dict(inputs))
        if self.names[0] == "batch":
            return (dict(inputs),), keywords
        keywords |= {name: value for name, value in inputs.items() if name in self.names}
        others = {name: value for name, value in inputs.items() if name not in self.names}
        if self.names[0] in inputs or not others:
            return (), keywords
        main_key = next((key for key in _MAIN_KEYS if key in others), None)
        if main_key is None and len(others) > 1:
            return (others,), keywords
        return (others[main_key or next(iter(others))],), keywords
