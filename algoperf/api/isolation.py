"""Undoes all that a launch does to its process, so that a notebook can run one after another."""

import contextlib
import logging as python_logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

from absl import flags, logging
from absl.testing import flagsaver

from algoperf.data.pipeline import global_generators
from algoperf.errors import UsageError
from algoperf.runner.loading import user_code

_LOCK = threading.Lock()
_THIS_THREAD = threading.local()


@contextlib.contextmanager
def process_restored() -> Iterator[None]:
    """Puts back the environment, the import path, the logging and the global random generators.

    It also forgets the user's modules that were imported within the block. Otherwise the next
    launch would run an edited submission's old code, and record the hash of its new code.
    """
    logger = logging.get_absl_logger()
    with _one_at_a_time(), contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ))
        undo.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        undo.enter_context(global_generators.untouched())
        undo.enter_context(warnings.catch_warnings())
        undo.callback(logger.setLevel, logger.level)
        undo.callback(python_logging.root.setLevel, python_logging.root.level)
        undo.enter_context(mock.patch.multiple(logger, handlers=[], propagate=False))
        undo.callback(_restore_flags, flagsaver.save_flag_values())
        undo.callback(user_code.forget_modules, set(sys.modules))
        if not flags.FLAGS.is_parsed():
            undo.callback(flags.FLAGS.unparse_flags)
        yield


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Waits for any other thread's launch, since launches share the clock's cores and globals."""
    if getattr(_THIS_THREAD, "is_in_a_launch", False):
        raise UsageError("A run cannot start within another. Start it when that one has returned.")
    with _LOCK:
        _THIS_THREAD.is_in_a_launch = True
        try:
            yield
        finally:
            _THIS_THREAD.is_in_a_launch = False


def _restore_flags(saved_values: dict[str, dict[str, Any]]) -> None:
    """Puts absl's flags back, but keeps the new ones of modules that stay imported, as Grain."""
    kept_values = {
        name: values
        for name, values in flagsaver.save_flag_values().items()
        if name not in saved_values and flags.FLAGS.find_module_defining_flag(name) in sys.modules
    }
    flagsaver.restore_flag_values(saved_values | kept_values)
