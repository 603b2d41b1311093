"""Defines the handlers for NumPy's arrays, scalars and random generators."""

from typing import Any

import numpy as np

from algoperf.backends.serialization.handlers import (
    ArrayData,
    Parts,
    TypeHandler,
    generator_handler,
    is_instance_of,
    text_handler,
)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _reuse_array(array: np.ndarray, init_args: Parts) -> np.ndarray | None:
    if (array.shape, array.dtype) != (init_args[""].shape, init_args[""].dtype):
        return None
    if array.flags.writeable:
        array[...] = init_args[""]
    return array


def _is_view(value: Any) -> bool:
    """Returns whether the value is an array that can write to another array or to a tensor."""
    if not (_is_array(value) and value.flags.writeable and value.size):
        return False
    is_of_array = _is_array(value.base) and value.base.flags.forc
    return is_of_array or hasattr(type(value.base), "data_ptr")


def _view_init_args(view: np.ndarray) -> Parts:
    layout = {"shape": view.shape, "strides": view.strides, "dtype": view.dtype}
    return {"": view.base, "offset": view.ctypes.data - np.asarray(view.base).ctypes.data, **layout}


def _make_view(_: Any, init_args: Parts) -> np.ndarray:
    base = init_args.pop("")
    if not isinstance(base, np.ndarray):  # A tensor is the base only of an array just like it.
        return base.numpy()
    return np.ndarray(buffer=base, **init_args)


def _bit_generator(init_args: Parts) -> np.random.BitGenerator:
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    return classes[init_args["state"]["bit_generator"]]()


# A view that the fresh state has is filled in place. This handler is for those made later.
LATE_VIEW = TypeHandler(
    name="array view", covers=_is_view, init_args=_view_init_args, make=_make_view
)

HANDLERS = (
    TypeHandler(
        name="array",
        covers=_is_array,
        init_args=lambda array: {"": ArrayData(lambda: array)},
        make=lambda _, init_args: init_args[""],
        reuse=_reuse_array,
    ),
    TypeHandler(
        name="scalar",
        covers=is_instance_of(np.number, np.bool_, np.str_),
        init_args=lambda value: {"": ArrayData(lambda: np.asarray(value))},
        make=lambda _, init_args: init_args[""][()],
    ),
    text_handler("dtype", np.dtype, np.dtype),
    generator_handler(
        "RandomState",
        np.random.RandomState,
        lambda generator: generator.get_state(legacy=False),
        np.random.RandomState.set_state,
        lambda init_args: np.random.RandomState(_bit_generator(init_args)),
    ),
    generator_handler(
        "Generator",
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
        lambda init_args: np.random.Generator(_bit_generator(init_args)),
    ),
)
