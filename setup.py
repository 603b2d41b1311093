"""The optional C kernel. If it does not build, the install goes on, and Pillow does its work."""

import sys
from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "algoperf.data.kernel._native",
    sources=sorted(glob("algoperf/data/kernel/*.c")),
    depends=["algoperf/data/kernel/kernel.h"],
    libraries=["jpeg", "m"],
    # A fused multiply-add would round differently from Pillow.
    extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-wrapv"],
    extra_link_args=["-Wl,-Bsymbolic"] if sys.platform == "linux" else [],
    optional=True,
)
setup(ext_modules=[kernel])
