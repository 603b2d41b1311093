"""Saves the numbers that are really addresses, as in `table[tensor.data_ptr()]` or `table[id(x)]`.

Such a number means nothing in another process. So a checkpoint holds the object in its place, and
a restore takes the restored object's address.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.backends.serialization.handlers import TypeHandler


@dataclass(frozen=True)
class Address:
    """Stands for the `id()` of an object or, with `is_of_data`, for its `data_ptr()`."""

    owner: Any
    is_of_data: bool


def find_addresses(numbers: Set[int], owners: Iterable[Any]) -> dict[int, Address]:
    """Returns those of the numbers that are the address of one of the owners, or of its data."""
    addresses = {}
    for owner in owners if numbers else ():
        if id(owner) in numbers:
            addresses[id(owner)] = Address(owner, is_of_data=False)
        if (pointer := _data_pointer(owner)) and pointer in numbers:
            addresses[pointer] = Address(owner, is_of_data=True)
    return addresses


def tensors_on_arrays(objects: list[Any]) -> Iterator[tuple[np.ndarray, Any]]:
    """Yields each NumPy array among the objects, with each tensor that uses the array's memory."""
    tensors = [(pointer, value) for value in objects if (pointer := _data_pointer(value))]
    for array in (value for value in objects if type(value) is np.ndarray and value.flags.owndata):
        memory = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        yield from ((array, tensor) for pointer, tensor in tensors if pointer in memory)


def _data_pointer(owner: Any) -> int:
    """Returns where a tensor's values start, or 0 if it has no memory of its own."""
    try:
        return owner.data_ptr() if hasattr(type(owner), "data_ptr") else 0
    except RuntimeError:  # A sparse tensor has none.
        return 0


HANDLER = TypeHandler(
    name="address",
    covers=lambda value: type(value) is Address,
    init_args=lambda address: {"": address.owner, "is_of_data": address.is_of_data},
    make=lambda _, init_args: (_data_pointer if init_args["is_of_data"] else id)(init_args[""]),
)
