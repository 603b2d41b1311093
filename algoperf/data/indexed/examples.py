"""Finds the inputs and the targets in the examples of a user's data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from absl import logging

from algoperf.data.indexed.data_sets import as_numpy
from algoperf.data.source import Arrays, Fields
from algoperf.errors import UsageError

IGNORED = -100  # A label that does not count, as in PyTorch and Hugging Face.
TARGET_KEYS = ("targets", "target", "labels", "label", "y")

_TOKENS, _TOKEN_MASK = "inputs.input_ids", "inputs.attention_mask"


@dataclass(frozen=True, kw_only=True)
class ExampleFormat:
    """Turns an example into the named arrays of a batch's row.

    The names are `inputs` and `targets`. If the inputs or the targets are several arrays, each has
    its key or position added, as in `inputs.attention_mask`.
    """

    fields: Fields
    copied_target: str | None = None  # The input that is also the target, if there is no other.
    predicts_next_token: bool = False

    @classmethod
    def of(cls, examples: Sequence[Any], loss: str | None) -> "ExampleFormat":
        """Returns the format of some training examples. `loss` is None for a user's function."""
        rows = [_named_arrays(example) for example in examples]
        inputs = [name for name in rows[0] if name.startswith("inputs")]
        if not inputs:
            raise UsageError(
                "It holds no numbers for the model's input. Tokenize text, and load files into "
                "arrays, before you pass the data set or in its __getitem__."
            )
        fields = {name: (array.shape, _batch_dtype(name, array)) for name, array in rows[0].items()}
        tokens = _TOKENS if _TOKENS in inputs else inputs[0] if len(inputs) == 1 else None
        if len(inputs) < len(fields):
            # Hugging Face's labels for a causal model are its inputs, which the model then shifts.
            shifts = loss == "cross_entropy" and all(map(_labels_repeat_tokens, rows))
            shifts = shifts and any((row["targets"] != IGNORED).any() for row in rows)
            if loss == "cross_entropy" and all(map(_is_copying_task, rows)):
                logging.warning(
                    "Each example's target is its input, so the model will learn to copy it. To "
                    "predict the next token, give the tokens alone, with no target."
                )
            return cls(fields=fields, predicts_next_token=shifts)
        if tokens is not None:
            shape, dtype = fields[tokens]
            unlabelled = cls(fields=fields | {"targets": (shape, dtype)}, copied_target=tokens)
            if loss is None:
                return unlabelled
            if loss == "cross_entropy" and dtype == np.int64 and len(shape) == 1:
                return replace(unlabelled, predicts_next_token=True)
        raise UsageError(
            "It has no target. An example must be a pair (input, target), or a dict with one "
            f"of the keys {', '.join(TARGET_KEYS)}."
        )

    def arrays(self, example: Any, batch_shape: tuple[int, ...] = ()) -> Arrays:
        """Returns an example's arrays, or raises UsageError if they do not fit the fields.

        With a `batch_shape`, the example holds that many rows in each of its arrays.
        """
        arrays = _named_arrays(example)
        if self.copied_target in arrays:
            arrays["targets"] = arrays[self.copied_target]
        if arrays.keys() != self.fields.keys():
            raise UsageError(
                f"It has {', '.join(arrays)}, but the first training example has "
                f"{', '.join(self.fields)}."
            )
        for name, (shape, dtype) in self.fields.items():
            array = arrays[name]
            if array.shape != batch_shape + shape:
                raise UsageError(
                    f"Its {name} have the shape {array.shape[len(batch_shape) :]}, but those of "
                    f"the first training example have {shape}. Pad, crop or resize all examples "
                    f"to one shape. A label of {IGNORED} does not count in the loss."
                )
            if array.dtype != dtype and not np.can_cast(array.dtype, dtype, "same_kind"):
                raise UsageError(
                    f"Its {name} are {array.dtype}, but those of the first training example are "
                    f"{dtype}. Give all examples the same type."
                )
        if self.predicts_next_token:
            arrays["targets"] = _next_tokens(arrays["targets"], arrays.get(_TOKEN_MASK))
        return arrays


def _named_arrays(example: Any) -> Arrays:
    """Returns the numeric arrays of an example. Entries such as text or file names are left out."""
    inputs, target = _inputs_and_target(example)
    arrays = {}
    for role, value in (("inputs", inputs), ("targets", target)):
        for name, member in _members(role, value).items():
            try:
                array = as_numpy(member)
            except ValueError:
                raise UsageError(f"Its {name} are lists of different lengths. Pad them.") from None
            if array.dtype.kind in "biuf":
                arrays[name] = array
            elif role == "targets" and member is not None:
                raise UsageError(f"Its {name} are {member!r:.40}, but must be numbers.")
    return arrays


def _inputs_and_target(example: Any) -> tuple[Any, Any]:
    """Splits an example into its inputs and its target, which is None if it has none."""
    if isinstance(example, Mapping):
        target_key = next((key for key in TARGET_KEYS if key in example), None)
        inputs = {key: value for key, value in example.items() if key != target_key}
        return inputs, example.get(target_key)
    if not _is_sequence_of_arrays(example):
        return example, None
    if len(example) == 1:
        return example[0], None
    return example[0] if len(example) == 2 else tuple(example[:-1]), example[-1]


def _is_sequence_of_arrays(value: Any) -> bool:
    """Tells a tuple or list of several parts from a list of numbers, which is one array."""
    return isinstance(value, tuple) or (
        isinstance(value, list) and len(value) == 2 and not np.isscalar(value[0])
    )


def _members(role: str, value: Any) -> dict[str, Any]:
    """Returns the parts of the inputs or of the targets, under their names in a batch."""
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {role: value}
    if value.keys() == {role}:  # A dict of `inputs` and `targets` is a batch's row as it is.
        return _members(role, value[role])
    return {f"{role}.{key}": member for key, member in value.items()}


def _batch_dtype(name: str, array: np.ndarray) -> np.dtype:
    """Returns the type of an array in a batch. Images of bytes and masks of inputs keep theirs."""
    if array.dtype.kind == "f":
        return np.dtype(np.float32)
    is_compact = array.dtype == bool or (array.dtype == np.uint8 and array.ndim > 1)
    return array.dtype if is_compact and name.startswith("inputs") else np.dtype(np.int64)


def _labels_repeat_tokens(row: Arrays) -> bool:
    tokens, labels = row.get(_TOKENS), row.get("targets")
    if tokens is None or labels is None or labels.shape != tokens.shape:
        return False
    return bool(((labels == tokens) | (labels == IGNORED)).all())


def _is_copying_task(row: Arrays) -> bool:
    return "inputs" in row and np.array_equal(row["inputs"], row.get("targets", ()))


def _next_tokens(tokens: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Returns the token after each position. The last position and any padding do not count."""
    targets = np.full(tokens.shape, IGNORED, np.int64)
    targets[..., :-1] = tokens[..., 1:]
    if mask is not None:
        targets[..., :-1][(mask[..., :-1] == 0) | (mask[..., 1:] == 0)] = IGNORED
    return targets
