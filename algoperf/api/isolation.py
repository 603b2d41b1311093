"""Undoes all that a launch does to its process, so that a notebook can run one after another."""

import contextlib
import logging as python_logging
import os
import sys
import warnings
from collections.abc import Iterator
from unittest import mock

from absl import flags, logging
from absl.testing import flagsaver

from algoperf.data.pipeline import global_generators
from algoperf.runner.loading import user_code


@contextlib.contextmanager
def process_restored() -> Iterator[None]:
    """Puts back the environment, the import path, the logging and the global random generators.

    It also forgets the user's modules that were imported within the block. Otherwise the next
    launch would run an edited submission's old code, and record the hash of its new code.
    """
    logger, earlier_modules = logging.get_absl_logger(), set(sys.modules)
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ))
        undo.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        undo.callback(user_code.forget_modules, earlier_modules)
        undo.enter_context(global_generators.untouched())
        undo.enter_context(warnings.catch_warnings())
        undo.callback(logger.setLevel, logger.level)
        undo.callback(python_logging.root.setLevel, python_logging.root.level)
        undo.enter_context(mock.patch.multiple(logger, handlers=[], propagate=False))
        undo.enter_context(flagsaver.flagsaver())
        if not flags.FLAGS.is_parsed():
            undo.callback(flags.FLAGS.unparse_flags)
        yield
