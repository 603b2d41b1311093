"""Builds the `hyperparameters` object that carries one point of a search to a submission."""

import collections
import copy
import functools
import keyword
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from algoperf import spec
from algoperf.errors import did_you_mean

# The reference's harness used to read these itself, so older submissions never do.
DROPOUT_NAMES = ("dropout_rate", "aux_dropout_rate")
DROPOUT_ADVICE = (
    "Until early 2025, the reference's harness gave the model the point's dropout rates, but now "
    "the model keeps its default unless the submission passes dropout_rate= to workload.model_fn. "
    "To have the harness apply them, pass --rules=0.5, which also selects that version's targets "
    "and budgets."
)


def is_valid_name(name: str) -> bool:
    """Returns whether a name can be a field of a namedtuple, as a hyperparameter must be."""
    return name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("_")


def make_hyperparameters(values: Mapping[str, Any]) -> spec.Hyperparameters:
    """Returns a namedtuple of the values that also records which of its fields are read.

    Submissions read optional hyperparameters with `getattr` and a default, so a misspelt name in a
    search space raises no error. The only sign of the mistake is that the field is never read.
    """
    names = tuple(values)
    unread = set(names)

    def tracked_property(index: int) -> property:
        def read(self: tuple[Any, ...]) -> Any:
            unread.discard(names[index])
            return tuple.__getitem__(self, index)

        return property(read)

    @functools.cache
    def missing_message(name: str) -> str:
        hint = did_you_mean(name, names) or f" It has: {', '.join(names)}."
        return f"The search space has no hyperparameter {name!r}.{hint}"

    def raise_missing(self: tuple[Any, ...], name: str) -> Any:
        raise AttributeError(missing_message(name))

    def read_all(self: tuple[Any, ...]) -> Iterator[Any]:
        unread.clear()
        return tuple.__iter__(self)

    members = {
        "__slots__": (),
        "__getattr__": raise_missing,
        "__iter__": read_all,  # `_asdict` and `_replace` iterate, so they read every field.
        "__reduce__": lambda self: (make_hyperparameters, (as_dict(self),)),
        "__copy__": lambda self: self,
        "__deepcopy__": lambda self, memo: type(self)(*copy.deepcopy(self[:], memo)),
        "_unread": unread,
        **{name: tracked_property(index) for index, name in enumerate(names)},
    }
    base = collections.namedtuple("Hyperparameters", names)  # type: ignore[misc]
    return type("Hyperparameters", (base,), members)(*values.values())


def as_dict(hyperparameters: spec.Hyperparameters) -> dict[str, Any]:
    """Returns the values by name, without marking any of them as read."""
    return dict(zip(hyperparameters._fields, tuple.__iter__(hyperparameters), strict=True))


def unread_names(hyperparameters: spec.Hyperparameters) -> list[str]:
    """Returns the names of the hyperparameters that the submission has never read."""
    return [name for name in hyperparameters._fields if name in hyperparameters._unread]


def unread_warning(names: Sequence[str]) -> str:
    """Returns the warning that a submission has not read these names, with the likely causes."""
    sentences = [f"The submission has not read these hyperparameters so far: {', '.join(names)}."]
    if any(name not in DROPOUT_NAMES for name in names):
        sentences.append("A misspelt name has no effect.")
    if any(name in DROPOUT_NAMES for name in names):
        sentences.append(DROPOUT_ADVICE)
    return " ".join(sentences)
