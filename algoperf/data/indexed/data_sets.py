"""Brings the forms that a user's data can have to one: an object with a length and an index."""

import sys
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from algoperf.errors import UsageError

_FORMS = (
    "Give a data set that has len() and [index], such as a torch Dataset, or a tuple of arrays "
    "(inputs, targets)."
)
_MAX_COLUMNS_IN_A_TUPLE = 8


class DataSet(Protocol):
    """Gives the example at any index below its length."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class Columns:
    """Presents arrays with a row for each example as a data set of tuples or of dicts."""

    def __init__(self, columns: Mapping[Any, Any], *, gives_dicts: bool) -> None:
        self.columns = {name: _as_column(column) for name, column in columns.items()}
        self._gives_dicts = gives_dicts
        # NumPy's arrays take an array of indices, and so give a whole batch in one call.
        self.takes_batches = all(
            isinstance(column, np.ndarray) and column.dtype != object
            for column in self.columns.values()
        )
        self.is_mapped = any(isinstance(column, np.memmap) for column in self.columns.values())

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int | np.ndarray) -> Any:
        example = {name: column[index] for name, column in self.columns.items()}
        return example if self._gives_dicts else tuple(example.values())


def as_data_set(data: Any, split: str) -> DataSet:
    """Returns the data of a split as a data set, or raises UsageError. It reads no example."""
    if _class_name(data) == "TensorDataset":
        data = data.tensors
    elif isinstance(data, np.ndarray) or _class_name(data) == "Tensor":
        data = (data,)
    elif hasattr(data, "iloc"):  # An index would pick a column of a DataFrame, and not a row.
        data = dict(data.items())
    if isinstance(data, Mapping) or _is_tuple_of_columns(data):
        data = _columns(data, split)
    if any(cls.__name__ == "DataLoader" for cls in type(data).__mro__):
        raise UsageError(
            f"{split} is a DataLoader, but algoperf makes the batches. Pass its .dataset."
        )
    is_stream = any(cls.__name__ == "IterableDataset" for cls in type(data).__mro__)
    if is_stream or not _is_indexable(data):
        raise UsageError(
            f"{split} is a {_class_name(data)}, whose examples cannot be read by index, as "
            f"shuffling and exact resume need. {_FORMS}"
        )
    if not 0 < len(data) < sys.maxsize:
        problem = "repeats without end" if len(data) else "is empty"
        raise UsageError(f"{split} {problem}. Give a data set that has each example once.")
    return data


def as_numpy(value: Any) -> np.ndarray:
    """Returns a tensor, an image, a list or a number as an array, without a copy if possible."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
        return value.numpy()
    return np.asarray(value)


def _as_column(column: Any) -> Any:
    """Returns a column that is in memory as a NumPy array, and one that is read lazily as it is."""
    is_in_memory = any(hasattr(column, name) for name in ("detach", "iloc", "block_until_ready"))
    return as_numpy(column) if is_in_memory else column


def _class_name(value: Any) -> str:
    return type(value).__name__


def _is_indexable(value: Any) -> bool:
    is_text = isinstance(value, str | bytes)
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and not is_text


def _is_tuple_of_columns(data: Any) -> bool:
    """Tells `(inputs, targets)` from a sequence of examples."""
    if isinstance(data, tuple) and 0 < len(data) <= _MAX_COLUMNS_IN_A_TUPLE:
        return not any(isinstance(item, tuple | Mapping) for item in data)
    is_list_of_two = isinstance(data, list) and len(data) == 2
    return is_list_of_two and len({getattr(item, "ndim", None) for item in data}) == 2


def _columns(data: Any, split: str) -> Columns:
    columns = data if isinstance(data, Mapping) else dict(enumerate(data))
    if split in columns or "train" in columns:
        raise UsageError(f"{split} holds the splits {list(columns)}. Pass one of them.")
    if not columns or not all(map(_is_indexable, columns.values())):
        raise UsageError(f"{split} is a {_class_name(data)} that does not hold arrays. {_FORMS}")
    lengths = [len(column) for column in columns.values()]
    if len(set(lengths)) > 1:
        raise UsageError(
            f"The arrays of {split} have the lengths {lengths}. Each needs one row per example."
        )
    return Columns(columns, gives_dicts=isinstance(data, Mapping))
