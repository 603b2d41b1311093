"""Puts names that a library has removed back into it, for the length of a launch."""

import contextlib
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

NUMPY = {"numpy.Inf": np.inf, "numpy.NaN": np.nan, "numpy.product": np.prod}


def patch(owner: Any, name: str, value: Any, undo: contextlib.ExitStack) -> None:
    """Sets an attribute, and has `undo` restore what was there before."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def restore_removed_names(names: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    """Sets each dotted name that no longer exists to its value, until `undo` is closed."""
    for dotted, value in names.items():
        module, _, name = dotted.rpartition(".")
        if name not in vars(owner := _module(module, undo)):
            patch(owner, name, value, undo)


def _module(dotted: str, undo: contextlib.ExitStack) -> ModuleType:
    """Imports a module, or creates an empty one if the library has removed it."""
    try:
        return importlib.import_module(dotted)
    except ImportError:
        module = sys.modules[dotted] = ModuleType(dotted)
        undo.callback(sys.modules.pop, dotted, None)
        restore_removed_names({dotted: module}, undo)
        return module
