"""Finds the optional C kernel, which turns JPEGs into crops without holding the GIL.

`library.py` calls the C code, which starts in `load.c`. For each image, `record.c` checks its
record, `decode.c` chooses the crop and drives libjpeg-turbo, `resize.c` scales the rows, and
`augment.c` applies RandAugment. `scan.h` explains the part of libjpeg that the kernel replaces.
"""

import functools
import importlib.util

from algoperf.data.images.kernel.library import Kernel
from algoperf.data.images.kernel.self_check import agrees_with_pillow

HOW_TO_BUILD = (
    "Install a C compiler and libjpeg-turbo (`apt install gcc libjpeg-dev`, `brew install "
    "jpeg-turbo` or `conda install libjpeg-turbo`), then install algoperf again with pip's "
    "--force-reinstall --no-deps"
)


@functools.cache
def find() -> Kernel | str:
    """Returns the kernel, or a phrase that says why it cannot be used."""
    module_spec = importlib.util.find_spec(f"{__name__}._native")
    if module_spec is None or module_spec.origin is None:
        return "it was not built"
    try:
        kernel = Kernel(module_spec.origin)
    except (OSError, AttributeError) as error:
        return f"it does not load ({error})"
    return kernel if agrees_with_pillow(kernel) else "its pixels differ from this Pillow's"
